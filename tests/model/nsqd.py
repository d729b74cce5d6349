"""A model of nsqd: one channel, its output buffers and its timers."""

import math
import struct
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial

from tests.support.stubs import frame

HEARTBEAT = 30
FLUSH_TIMER = 0.025

_OUTPUT_BUFFER = 65_536
_WITH_BODY = (b"IDENTIFY", b"PUB", b"DPUB", b"MPUB")


@dataclass
class Stored:
    id: bytes
    body: bytes
    created_at: float
    attempts: int = 0
    owner: object = None
    sent_at: float = 0
    deadline: float = math.inf
    excuses: int = 0
    """How often its connection ended while it was in flight."""


@dataclass
class Nsqd:
    """One channel. Like nsqd, it checks its timers only now and then."""

    world: object
    address: str
    link: object
    clock_error: float = 0
    max_rdy: int = 2500
    msg_timeout: float = 60
    scan_interval: float = 0.1
    seconds_to_store: float = 0
    """How long it takes over each message that is published to it."""
    is_up: bool = True
    is_paused: bool = False
    is_disk_full: bool = False
    queue: deque = field(default_factory=deque)
    in_flight: dict = field(default_factory=dict)
    deferred: list = field(default_factory=list)
    clients: list = field(default_factory=list)
    stored: dict = field(default_factory=dict)
    commands: Counter = field(default_factory=Counter)
    publishes: Counter = field(default_factory=Counter)
    """How often it has stored each body for a producer."""
    connections: int = 0
    lost: int = 0
    _is_scanning: bool = False

    def accept(self, pipe):
        self.connections += 1
        self.clients.append(Client(self, pipe))
        return self.clients[-1]

    def put(self, message):
        self.stored[message.body] = message
        self.queue.append(message)
        self.world.after(0, self.deliver)

    def deliver(self):
        while (
            self.queue
            and not self.is_paused
            and (ready := [each for each in self.clients if each.is_ready])
        ):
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
            self.queue.extendleft([replace(message, owner=None), message])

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


class Client:
    """nsqd's end of a connection."""

    def __init__(self, node, pipe):
        self.node, self.world, self._pipe = node, node.world, pipe
        self.rdy = self.in_flight = self.sent = 0
        self.served = -1
        self.is_frozen = False
        self._input, self._output = bytearray(), bytearray()
        self._timer_began_at = self._timer_used_at = self.world.now - node.link.rng.uniform(1, 2)
        self._is_timer_set = self._is_storing = False
        self._beats = True
        self.world.after(HEARTBEAT, self._beat)

    @property
    def is_ready(self):
        return self.in_flight < self.rdy

    def hang_up(self):
        if self in self.node.clients:
            self.node.clients.remove(self)
            for message in self.node.in_flight.values():
                message.excuses += message.owner is self
            self._pipe.write(b"")

    def send_message(self, message):
        self.in_flight += 1
        self.sent += 1
        self.served = next(self.world.order)
        created_at = 1.8e9 + self.node.clock_error + message.created_at
        head = struct.pack(">qH", int(created_at * 1e9), message.attempts) + message.id
        self._output += frame(head + message.body, 2)
        if not self.is_ready or len(self._output) >= _OUTPUT_BUFFER:
            self._flush()
        elif not self._is_timer_set:  # The timer keeps one tick that it has missed.
            self._is_timer_set = True
            tick = FLUSH_TIMER - (self._timer_used_at - self._timer_began_at) % FLUSH_TIMER + 1e-9
            self.world.after(max(self._timer_used_at + tick - self.world.now, 0), self._tick)

    def read(self, data):
        if not data:
            self.hang_up()
        self._input += data
        self._run_commands()

    def _tick(self):
        self._is_timer_set, self._timer_used_at = False, self.world.now
        self._flush()

    def _beat(self):
        if self in self.node.clients and self._beats:
            self._flush(frame(b"_heartbeat_"))
            self.world.after(HEARTBEAT, self._beat)

    def _flush(self, reply=b""):
        if (data := bytes(self._output) + reply) and self in self.node.clients:
            self._pipe.write(data)
        self._output.clear()

    def _run_commands(self):
        data, start = self._input, 0
        while self in self.node.clients and not (self._is_storing or self.is_frozen):
            if not (end := data.find(b"\n", start) + 1):
                break
            verb, *arguments = bytes(data[start:end]).removeprefix(b"  V2").split()
            if verb in _WITH_BODY:
                begins, end = end + 4, end + 4 + int.from_bytes(data[end : end + 4], "big")
                if end > len(data):
                    break
                arguments = [bytes(data[begins:end])]
            start = end
            self.node.commands[verb.decode()] += 1
            self._execute(verb, arguments)
            if not self.is_ready:
                self._flush()
        del data[:start]
        self.node.deliver()

    def _execute(self, verb, arguments):
        if verb == b"RDY":
            self.rdy = int(arguments[0])
            assert 0 <= self.rdy <= self.node.max_rdy
        elif verb == b"CLS":
            self.rdy = 0
            self._flush(frame(b"CLOSE_WAIT"))
        elif verb == b"IDENTIFY":  # Only a producer goes through the handshake.
            self._beats = False
            self._flush(frame(b"OK"))
        elif verb in _WITH_BODY:
            bodies = unpack_mpub(arguments[0]) if verb == b"MPUB" else arguments
            self._is_storing = True
            self.world.after(len(bodies) * self.node.seconds_to_store, partial(self._store, bodies))
        elif verb != b"NOP" and (reason := self.node.execute(self, verb, *arguments)):
            error = b"E_%b_FAILED %b %b failed %b" % (verb, verb, arguments[0], reason)
            self._flush(frame(error, 1))

    def _store(self, bodies):
        self._is_storing = False
        self.node.publishes.update(bodies)
        self._flush(frame(b"OK"))
        self._run_commands()


def unpack_mpub(mpub):
    bodies, start = [], 4
    while start < len(mpub):
        end = start + 4 + int.from_bytes(mpub[start : start + 4], "big")
        bodies.append(mpub[start + 4 : end])
        start = end
    return bodies
