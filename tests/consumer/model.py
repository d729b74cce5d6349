"""Whole consumers against a model of nsqd, on one thread and a made-up clock.

The consumers are the real ones, from the generator down to the bytes on the connection. The model
stands in for the clock, the select loop, the connecting threads, the network and nsqd.
"""

import heapq
import itertools
import math
import random
import struct
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from simplensq import Client, ConnectError, NSQError, backoff, events, logs
from simplensq.consumer import subscription
from simplensq.consumer.acks import Held
from simplensq.consumer.consumer import Consumer
from simplensq.consumer.options import Options
from simplensq.consumer.poller import LookupdPoller
from simplensq.net.connection import Connection
from simplensq.wire.handshake import Terms
from tests.support.stubs import frame

WAKE_UP = 0.00005  # Seconds for one thread to wake another.
HEARTBEAT = 30


class World:
    def __init__(self, monkeypatch, seed=0, nodes=1, round_trip=0.0002, **flags):
        self.now = 1000.0
        self.rng = random.Random(seed)
        self.one_way = round_trip / 2
        self._events, self._order = [], itertools.count()
        self.nodes = [Nsqd(self, f"127.0.0.1:{1 + index}", **flags) for index in range(nodes)]
        self.tries = Counter()
        """How often each body has reached a handler."""
        self.calls = []
        """The time, the body and the attempts of each call of a handler."""
        self.done = {}
        """When each body was handled with success."""
        self.dead_letters = []
        self.published = {}
        for module in subscription, logs, events:
            monkeypatch.setattr(module, "monotonic", lambda: self.now)
        monkeypatch.setattr(backoff, "chance", self.rng.random)

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
            # Commands that reach two nodes at one moment have no order.
            is_moment_over = not self._events or self._events[0][0] > self.now
            if is_moment_over and until():
                return True
        self.now = end
        return False

    def publish(self, count, node=0):
        for _ in range(count):
            body = b"%d" % len(self.published)
            self.published[body] = self.now
            self.nodes[node].put(Stored(b"%016x" % len(self.published), body))

    def is_all_done(self):
        return len(self.done) + len(self.dead_letters) >= len(self.published)

    def latencies(self):
        return sorted(when - self.published[body] for body, when in self.done.items())


@dataclass
class Stored:
    id: bytes
    body: bytes
    attempts: int = 0
    owner: object = None
    sent_at: float = 0
    deadline: float = math.inf
    excuses: int = 0
    """How often its connection ended while it was in flight."""


@dataclass
class Nsqd:
    """One channel. Like nsqd, it checks its timers only now and then."""

    world: World
    address: str
    max_rdy: int = 2500
    msg_timeout: float = 60
    scan_interval: float = 0.1
    is_up: bool = True
    is_disk_full: bool = False
    queue: deque = field(default_factory=deque)
    in_flight: dict = field(default_factory=dict)
    deferred: list = field(default_factory=list)
    clients: list = field(default_factory=list)
    stored: dict = field(default_factory=dict)
    commands: Counter = field(default_factory=Counter)
    flushes: int = 0
    lost: int = 0
    _is_scanning: bool = False

    def put(self, message):
        self.stored[message.body] = message
        self.queue.append(message)
        self.world.after(0, self.deliver)

    def deliver(self):
        while self.queue and (ready := [each for each in self.clients if each.is_ready]):
            client = min(ready, key=lambda each: each.served)
            message = self.queue.popleft()
            message.attempts += 1
            if message.id not in self.in_flight:  # nsqd counts a second copy, and then forgets it.
                message.owner, message.sent_at = client, self.world.now
                message.deadline = self.world.now + self.msg_timeout
                self.in_flight[message.id] = message
            client.send_message(message)
        self._start_scanning()

    def replay(self, count):
        """Queue copies of waiting messages, as a disk queue does after a crash."""
        originals = [self.queue.popleft() for _ in range(min(count, len(self.queue)))]
        for message in reversed(originals):
            self.queue.extendleft([Stored(message.id, message.body, message.attempts), message])

    def stop(self):
        self.is_up = False
        for client in list(self.clients):
            client.hang_up()
        self.queue.extend([*self.in_flight.values(), *(each for _, each in self.deferred)])
        self.in_flight.clear()
        self.deferred.clear()

    def execute(self, client, verb, message_id=None, delay=0):
        message = self.in_flight.get(message_id)
        if message is None or message.owner is not client:
            return b"ID not in flight"
        if verb == b"TOUCH":
            message.deadline = min(self.world.now + self.msg_timeout, message.sent_at + 900)
            return None
        del self.in_flight[message_id]
        if verb == b"REQ" and int(delay):
            self.deferred.append((self.world.now + int(delay) / 1000, message))
        elif verb == b"REQ" and self.is_disk_full:
            self.lost += 1
            return b"write: no space left on device"
        elif verb == b"REQ":
            self.queue.append(message)
        client.in_flight -= 1
        return None

    def _start_scanning(self):
        if (self.in_flight or self.deferred) and not self._is_scanning:
            self._is_scanning = True
            self.world.after(self.scan_interval * self.world.rng.uniform(0.5, 1), self._scan)

    def _scan(self):
        now, self._is_scanning = self.world.now, False
        expired = [each for each in self.in_flight.values() if each.deadline <= now]
        for message in sorted(expired, key=lambda each: each.deadline):
            del self.in_flight[message.id]
            message.owner.in_flight -= 1
            self.commands["timeout"] += 1
            self.queue.append(message)
        self.queue.extend(message for due, message in self.deferred if due <= now)
        self.deferred = [pair for pair in self.deferred if pair[0] > now]
        self.deliver()


class Socket:
    """Both ends of a connection: the consumer's socket, and nsqd's state for it."""

    def __init__(self, node):
        self.node, self.world = node, node.world
        self.rdy = self.in_flight = self.sent = 0
        self.served = -1
        self.on_readable = None
        self._buffered, self._received = [], bytearray()
        self.timer_began_at = self._timer_used_at = self.world.now - 1
        self._is_timer_set = self._has_ended = False
        node.clients.append(self)
        self.world.after(HEARTBEAT, self._beat)

    def setblocking(self, is_blocking):
        pass

    def recv_into(self, buffer):
        count = min(len(self._received), len(buffer))
        if not count and not self._has_ended:
            raise BlockingIOError
        buffer[:count] = self._received[:count]
        del self._received[:count]
        if self._received or self._has_ended:
            self._notify()
        return count

    def send(self, data):
        self.world.after(self.world.one_way, partial(self._execute, bytes(data)))
        return len(data)

    def shutdown(self, how):
        self.world.after(self.world.one_way, self.hang_up)

    def close(self):
        self.on_readable = None
        self.world.after(self.world.one_way, self.hang_up)

    @property
    def is_ready(self):
        return self.in_flight < self.rdy

    def hang_up(self):
        if self in self.node.clients:
            self.node.clients.remove(self)
            for message in self.node.in_flight.values():
                message.excuses += message.owner is self
            self.world.after(self.world.one_way, partial(self._arrive, b""))

    def send_message(self, message):
        self.in_flight += 1
        self.sent += 1
        self.served = next(self.world._order)
        head = struct.pack(">qH", 0, message.attempts) + message.id
        self._buffered.append(frame(head + message.body, 2))
        if not self.is_ready or len(self._buffered) >= 280:
            self._flush()
        elif not self._is_timer_set:  # The timer keeps one tick that it has missed.
            self._is_timer_set = True
            tick = 0.025 - (self._timer_used_at - self.timer_began_at) % 0.025 + 1e-9
            self.world.after(max(self._timer_used_at + tick - self.world.now, 0), self._tick)

    def _tick(self):
        self._is_timer_set, self._timer_used_at = False, self.world.now
        self._flush()

    def _beat(self):
        if self in self.node.clients:
            self._flush(frame(b"_heartbeat_"))
            self.world.after(HEARTBEAT, self._beat)

    def _flush(self, reply=b""):
        if (data := b"".join(self._buffered) + reply) and self in self.node.clients:
            self.node.flushes += 1
            self.world.after(self.world.one_way, partial(self._arrive, data))
        self._buffered = []

    def _execute(self, data):
        for line in data.splitlines() if self in self.node.clients else ():
            verb, *arguments = line.split()
            self.node.commands[verb.decode()] += 1
            if verb == b"RDY":
                self.rdy = int(arguments[0])
                assert 0 <= self.rdy <= self.node.max_rdy
            elif verb == b"CLS":
                self.rdy = 0
                self._flush(frame(b"CLOSE_WAIT"))
            elif verb != b"NOP" and (reason := self.node.execute(self, verb, *arguments)):
                error = b"E_%b_FAILED %b %b failed %b" % (verb, verb, arguments[0], reason)
                self._flush(frame(error, 1))
            if not self.is_ready:
                self._flush()
        self.node.deliver()

    def _arrive(self, data):
        self._received += data
        self._has_ended |= not data
        self._notify()

    def _notify(self):
        if self.on_readable:
            self.on_readable()


class IOLoop:
    """It runs one consumer, and gives it turns as the real loop would."""

    read_buffer = memoryview(bytearray(1 << 20))

    def __init__(self, world):
        self.lock = threading.RLock()
        self.consumer = None
        self.lag = SimpleNamespace(mean=0.00005)
        self.turns = 0
        self._world = world
        self._ready = {}
        self._turn_at = math.inf
        self._paused_until = -math.inf

    def __contains__(self, consumer):
        return consumer is self.consumer

    def add(self, consumer):
        self.consumer = consumer
        self.wake(consumer)

    def remove(self, consumer):
        self.consumer = None

    def call_locked(self, function, *args):
        return function(*args)

    def is_current(self):
        return True

    def wake(self, handler=None):
        self._turn_in(max(self._paused_until - self._world.now, WAKE_UP))

    def watch(self, sock, handler, data, write):
        sock.on_readable = lambda: (self._ready.setdefault(data), self.wake())

    def unwatch(self, sock):
        sock.on_readable = None

    def _turn_in(self, seconds):
        if (time := self._world.now + seconds) < self._turn_at:
            self._turn_at = time
            self._world.after(seconds, partial(self._turn, time))

    def _turn(self, time):
        if time == self._turn_at and self.consumer:
            ready, self._ready, self._turn_at = list(self._ready), {}, math.inf
            self.turns += 1
            consumer = self.consumer
            due = consumer.turn(self._world.now, ready)
            self._paused_until = min(consumer.next_read_at, due)
            self._turn_in(max(due - self._world.now, WAKE_UP))


class Killed(Exception):
    """A job that raises this ends its process at once."""


class Process:
    """A consumer with `workers` loops.

    `job(body)` returns the seconds that the work takes, and whether it succeeds. If that is None,
    the message is neither finished nor requeued.
    """

    def __init__(self, world, job=lambda body: (0, True), workers=1, channel="c", **options):
        self.world, self._job = world, job
        self.ioloop = IOLoop(world)
        self.outcomes = []
        """How each loop has ended: None, or an error."""
        self.left_at_end = 0
        self.is_alive = True
        self._sockets = []
        if "max_attempts" in options:
            options["dead_letter"] = lambda message: world.dead_letters.append(message.body)
        dialer = Client([node.address for node in world.nodes])._dialer
        dialer.subscriber = self._connect
        shared = SimpleNamespace(
            dialer=dialer,
            ioloop=self.ioloop,
            held=Held(self.ioloop),
            poller=LookupdPoller(dialer, self.ioloop),
            connector=SimpleNamespace(submit=self._submit),
        )
        defaults = Client.subscribe.__kwdefaults__
        given = SimpleNamespace(topic="t", channel=channel, **defaults | options)
        self.consumer = Consumer(Options(given), shared, publish=None)
        self.consumer.buffer.quorum = workers
        self.subscription = subscription.Subscription(self.consumer)
        for _ in range(workers):
            self._start_loop()

    def kill(self):
        self.is_alive = False
        self.ioloop.consumer = None
        for sock in self._sockets:
            sock.close()

    def _start_loop(self):
        def resume():
            while self.is_alive:
                try:
                    message = next(loop)
                except (StopIteration, NSQError) as end:
                    self.outcomes.append(end if isinstance(end, NSQError) else None)
                    for node in self.world.nodes:
                        stranded = {each.body for each in node.in_flight.values() if each.excuses}
                        self.left_at_end += len(node.queue) + len(stranded - self.world.done.keys())
                    return None
                if message is None:
                    return None
                self.world.tries[message.body] += 1
                self.world.calls.append((self.world.now, message.body, message.attempts))
                try:
                    seconds, succeeds = self._job(message.body)
                except Killed:
                    return self.kill()
                if seconds:
                    return self.world.after(seconds, partial(go_on, message, succeeds))
                self._acknowledge(message, succeeds)
            return None

        def go_on(message, succeeds):
            if self.is_alive:
                self._acknowledge(message, succeeds)
                resume()

        loop = self.subscription.poll(lambda: self.world.after(WAKE_UP, resume))
        resume()

    def _acknowledge(self, message, succeeds):
        if succeeds:
            self.world.done.setdefault(message.body, self.world.now)
            message.finish()
        elif succeeds is not None:
            message.requeue()

    def _submit(self, address, attempt):
        def run():
            try:
                attempt.report(attempt.connect())
            except NSQError as error:
                attempt.report(error)

        self.world.after(6 * self.world.one_way, lambda: self.is_alive and run())

    def _connect(self, address, *details):
        node = self.world.nodes[address.port - 1]
        if not node.is_up:
            raise ConnectError(f"nsqd {address}: connection refused") from ConnectionRefusedError()
        self._sockets.append(Socket(node))
        connection = Connection(address, self._sockets[-1], 1 << 20)
        connection.terms = Terms(node.max_rdy, node.msg_timeout)
        connection.round_trip = 2 * self.world.one_way
        return connection
