"""Topics and channels, and the way of a message through them."""

from __future__ import annotations

import asyncio
import heapq
import math
import random
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from simplensq._wire.names import EPHEMERAL
from simplensq.testing.embedded._nsqd.client import Client, Message
from simplensq.testing.embedded._nsqd.options import Options

_SCAN_GAP = 0.02  # Timers that are due within this many seconds share one scan.
_random = random.Random()  # The global generator belongs to the program under test.


class NotInFlight(Exception):
    """A client sent FIN, REQ or TOUCH for a message that is not in flight to it."""


@dataclass(slots=True)
class Delivery:
    message: Message
    client: Client
    sent_at: float
    deadline: float


class Channel:
    """Each message of a channel is in one place: queued, deferred or in flight."""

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
        self._pop_in_flight(self._find(client, message_id))
        client.finish_count += 1

    def requeue(self, client: Client, message_id: str, delay: float) -> None:
        self._enqueue(self._pop_in_flight(self._find(client, message_id)), delay)
        client.requeue_count += 1
        self.requeue_count += 1

    def touch(self, client: Client, message_id: str) -> None:
        delivery = self._find(client, message_id)
        delivery.deadline = min(
            time.monotonic() + client.settings.msg_timeout / 1000,
            delivery.sent_at + self._options.max_msg_timeout,
        )
        self._schedule_scan(delivery.deadline)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.wake()

    def empty(self) -> None:
        """Forget every message, those in flight included."""
        self.queue.clear()
        self.deferred.clear()
        for delivery in list(self.in_flight.values()):
            self._pop_in_flight(delivery)

    def wake(self) -> None:
        """Deliver messages soon, after all the commands that have arrived together have run."""
        if self._next_dispatch is None:
            self._next_dispatch = asyncio.get_running_loop().call_soon(self._dispatch)

    def shut_down(self) -> None:
        """Disconnect the clients, and queue every message, as nsqd does when it saves them."""
        for client in self.clients:
            client.ready_count = 0
            client.stream.close()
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
            self._schedule_scan(due)
            return
        self.queue.append(message)
        self.wake()
        if self.ephemeral and len(self.queue) > self._options.mem_queue_size:
            self._deliver_queued()
            if len(self.queue) > self._options.mem_queue_size:
                self.queue.pop()

    def _find(self, client: Client, message_id: str) -> Delivery:
        if (delivery := self.in_flight.get(message_id)) is None:
            raise NotInFlight("ID not in flight")
        if delivery.client is not client:
            raise NotInFlight("client does not own message")
        return delivery

    def _pop_in_flight(self, delivery: Delivery) -> Message:
        del self.in_flight[delivery.message.id]
        delivery.client.in_flight_count -= 1
        self.wake()
        return delivery.message

    def _dispatch(self) -> None:
        self._next_dispatch = None
        self._deliver_queued()
        for client in self.clients:
            if self.paused or not client.is_ready():
                client.flush()

    def _deliver_queued(self) -> None:
        skipped = 0
        while self.queue and not self.paused and skipped < len(self.clients):
            client = self.clients[0]
            self.clients.rotate(-1)
            if client.can_receive():
                skipped = 0
                self._deliver(self.queue.popleft(), client)
            else:
                skipped += 1

    def _deliver(self, message: Message, client: Client) -> None:
        rate = client.settings.sample_rate
        if rate and _random.randrange(100) > rate:  # nsqd passes one percent more than asked.
            return
        attempts = (message.attempts + 1) & 0xFFFF
        message = Message(message.id, message.timestamp, message.body, attempts)
        now = time.monotonic()
        deadline = now + client.settings.msg_timeout / 1000
        self.in_flight[message.id] = Delivery(message, client, now, deadline)
        self._schedule_scan(deadline)
        client.in_flight_count += 1
        client.send_message(message)

    def _schedule_scan(self, when: float) -> None:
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
            self._enqueue(self._pop_in_flight(delivery))
        while self.deferred and self.deferred[0][0] <= now:
            self._enqueue(heapq.heappop(self.deferred)[1])
        deadlines = [delivery.deadline for delivery in self.in_flight.values()]
        deadlines += [due for due, _ in self.deferred[:1]]
        self._schedule_scan(min(deadlines, default=math.inf))


class Topic:
    """A topic gives each message an id, and copies it to all of its channels."""

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.ephemeral = name.endswith(EPHEMERAL)
        self.paused = False
        self.channels: dict[str, Channel] = {}
        self.backlog: deque[tuple[Message, float]] = deque()  # Each message with its delay.
        self.message_count = self.message_bytes = 0
        self._options = options
        self._last_id = 0

    def publish(self, bodies: Iterable[bytes], delay: float = 0) -> None:
        now = time.time_ns()
        # As in nsqd, an id is made of milliseconds, the node id and a sequence number.
        # So two topics or two nodes can use the same id.
        first_id = (now >> 20) << 22 | self._options.node_id << 12
        if len(self.backlog) >= self._options.mem_queue_size and not self.ephemeral:
            delay = 0  # nsqd writes this message to disk, and the disk format has no delay.
        for body in bodies:
            self._last_id = max(self._last_id + 1, first_id)
            self.backlog.append((Message(f"{self._last_id:016x}", now, body), delay))
            self.message_count += 1
            self.message_bytes += len(body)
        self.distribute()
        while self.ephemeral and len(self.backlog) > self._options.mem_queue_size:
            self.backlog.pop()

    def distribute(self) -> None:
        """Move the backlog to the channels, if there are any."""
        while self.backlog and self.channels and not self.paused:
            message, delay = self.backlog.popleft()
            for channel in self.channels.values():
                channel.put(message, delay)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.distribute()

    def empty(self) -> None:
        self.backlog.clear()

    def shut_down(self) -> None:
        """Keep only what nsqd saves to disk."""
        for channel in self.channels.values():
            channel.shut_down()
        self.channels = {name: each for name, each in self.channels.items() if not each.ephemeral}
        self.backlog = deque((message, 0) for message, _ in self.backlog)
        self.message_count = self.message_bytes = 0
