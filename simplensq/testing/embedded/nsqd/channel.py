"""A channel. Each of its messages is in one place: queued, deferred or in flight."""

from __future__ import annotations

import asyncio
import heapq
import math
import random
import time
from collections import deque
from dataclasses import dataclass

from simplensq.testing.embedded.nsqd.client import Client, Message
from simplensq.testing.embedded.nsqd.options import Options
from simplensq.wire.names import EPHEMERAL

_SCAN_GAP = 0.02  # Timers that are due closer together than this share one scan.
_random = random.Random()  # The global generator belongs to the program under test.


class NotHeld(Exception):
    """A client answered a message that is not in flight to it."""


@dataclass(slots=True)
class Delivery:
    message: Message
    client: Client
    sent_at: float
    deadline: float


class Channel:
    def __init__(self, topic: str, name: str, options: Options) -> None:
        self.topic = topic
        self.name = name
        self.ephemeral = name.endswith(EPHEMERAL)
        self.paused = False
        self.clients: deque[Client] = deque()  # The first one has the next turn.
        self.queue: deque[Message] = deque()
        self.deferred: list[tuple[float, Message]] = []  # A heap, by the time when each is due.
        self.in_flight: dict[str, Delivery] = {}
        self.message_count = self.requeue_count = self.timeout_count = 0
        self._options = options
        self._next_dispatch: asyncio.Handle | None = None
        self._next_scan: asyncio.Handle | None = None
        self._scan_at = math.inf

    def put(self, message: Message, delay: float) -> None:
        self.message_count += 1
        self._enqueue(message, delay)

    def finish(self, client: Client, message_id: str) -> None:
        self._recall(self._held_by(client, message_id))
        client.finish_count += 1

    def requeue(self, client: Client, message_id: str, delay: float) -> None:
        self._enqueue(self._recall(self._held_by(client, message_id)), delay)
        client.requeue_count += 1
        self.requeue_count += 1

    def touch(self, client: Client, message_id: str) -> None:
        delivery = self._held_by(client, message_id)
        delivery.deadline = min(
            time.monotonic() + client.settings.msg_timeout / 1000,
            delivery.sent_at + self._options.max_msg_timeout,
        )
        self._scan_by(delivery.deadline)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.wake()

    def empty(self) -> None:
        """Forget every message, those in flight included."""
        self.queue.clear()
        self.deferred.clear()
        for delivery in list(self.in_flight.values()):
            self._recall(delivery)

    def wake(self) -> None:
        """Hand out messages, once the commands that have arrived together have all run."""
        if self._next_dispatch is None:
            self._next_dispatch = asyncio.get_running_loop().call_soon(self._dispatch)

    def shut_down(self) -> None:
        """Disconnect the clients, and keep every message as nsqd's disk would: due at once."""
        for client in self.clients:
            client.ready_count = 0
            client.stream.hang_up()
        self.queue += [delivery.message for delivery in self.in_flight.values()]
        self.queue += [message for _, message in sorted(self.deferred)]
        self.in_flight.clear()
        self.deferred.clear()
        self.message_count = self.requeue_count = self.timeout_count = 0
        for handle in filter(None, (self._next_dispatch, self._next_scan)):
            handle.cancel()
        self._next_dispatch = self._next_scan = None
        self._scan_at = math.inf

    def _enqueue(self, message: Message, delay: float = 0) -> None:
        if delay:
            due = time.monotonic() + delay
            heapq.heappush(self.deferred, (due, message))
            self._scan_by(due)
            return
        self.queue.append(message)
        self.wake()
        if self.ephemeral and len(self.queue) > self._options.mem_queue_size:
            self._hand_out()
            if len(self.queue) > self._options.mem_queue_size:
                self.queue.pop()

    def _held_by(self, client: Client, message_id: str) -> Delivery:
        if (delivery := self.in_flight.get(message_id)) is None:
            raise NotHeld("ID not in flight")
        if delivery.client is not client:
            raise NotHeld("client does not own message")
        return delivery

    def _recall(self, delivery: Delivery) -> Message:
        del self.in_flight[delivery.message.id]
        delivery.client.in_flight_count -= 1
        self.wake()
        return delivery.message

    def _dispatch(self) -> None:
        self._next_dispatch = None
        self._hand_out()

    def _hand_out(self) -> None:
        passed_over = 0
        while self.queue and not self.paused and passed_over < len(self.clients):
            client = self.clients[0]
            self.clients.rotate(-1)
            if client.has_room():
                passed_over = 0
                self._deliver(self.queue.popleft(), client)
            else:
                passed_over += 1

    def _deliver(self, message: Message, client: Client) -> None:
        rate = client.settings.sample_rate
        if rate and _random.randrange(100) > rate:  # nsqd passes one percent more than asked.
            return
        attempts = (message.attempts + 1) & 0xFFFF
        message = Message(message.id, message.timestamp, message.body, attempts)
        now = time.monotonic()
        deadline = now + client.settings.msg_timeout / 1000
        self.in_flight[message.id] = Delivery(message, client, now, deadline)
        self._scan_by(deadline)
        client.in_flight_count += 1
        client.send_message(message)

    def _scan_by(self, when: float) -> None:
        if when < self._scan_at:
            if self._next_scan:
                self._next_scan.cancel()
            self._scan_at = when
            wait = max(when - time.monotonic(), _SCAN_GAP)
            self._next_scan = asyncio.get_running_loop().call_later(wait, self._scan)

    def _scan(self) -> None:
        """Queue what has timed out or has waited long enough."""
        self._next_scan, self._scan_at = None, math.inf
        now = time.monotonic()
        for delivery in [each for each in self.in_flight.values() if each.deadline <= now]:
            self.timeout_count += 1
            self._enqueue(self._recall(delivery))
        while self.deferred and self.deferred[0][0] <= now:
            self._enqueue(heapq.heappop(self.deferred)[1])
        deadlines = [delivery.deadline for delivery in self.in_flight.values()]
        self._scan_by(min(deadlines + [due for due, _ in self.deferred[:1]], default=math.inf))
