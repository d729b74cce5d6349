"""Links with delay, jitter, a limited rate, changes of route and stalls, and sockets on them."""

import math
import random
from collections import deque
from functools import partial

from tests.support.paths import draw_path

SEND_BUFFER = 1 << 20


class Link:
    """The way to one node. Setting `path` changes the route."""

    def __init__(self, world, path, seed):
        self.world = world
        self.path = path
        self.rng = random.Random(seed)
        self.stalled_until = -math.inf
        self.free_at = {"up": -math.inf, "down": -math.inf}

    def change(self, after, path):
        self.world.after(after, partial(setattr, self, "path", path))

    def stall(self, after, seconds):
        until = self.world.now + after + seconds
        self.world.after(after, partial(setattr, self, "stalled_until", until))

    def wander(self, seconds, longest_stall=0):
        """Change the route now and every few seconds, and stall at times."""
        self.path, time = draw_path(self.rng), 0
        while (time := time + self.rng.uniform(0.5, 8)) < seconds:
            self.change(time, draw_path(self.rng))
            if longest_stall and self.rng.random() < 0.3:
                self.stall(time, self.rng.uniform(0, longest_stall))


class Pipe:
    """One direction of a connection. Its bytes stay in order, and an empty write is its end."""

    def __init__(self, link, direction, deliver):
        self._link, self._direction, self._deliver = link, direction, deliver
        self._queue = deque()
        self._arrives_at = -math.inf
        self._is_transmitting = False
        self.in_transit = 0

    def write(self, data):
        self.in_transit += len(data)
        self._queue.append(memoryview(data))
        if not self._is_transmitting:
            self._transmit()

    def _transmit(self):
        """Take a turn on the link for one segment, so that connections share it."""
        link, world = self._link, self._link.world
        self._is_transmitting = True
        if link.stalled_until > world.now:
            return world.at(link.stalled_until, self._transmit)
        while self._queue:
            data, path = self._queue.popleft(), link.path
            if len(data) > path.segment:
                self._queue.appendleft(data[path.segment :])
                data = data[: path.segment]
            starts_at = max(link.free_at[self._direction], world.now)
            sent_at = link.free_at[self._direction] = starts_at + len(data) / path.rate
            self._arrives_at = max(self._arrives_at, sent_at + path.one_way(link.rng))
            world.at(self._arrives_at, partial(self._arrive, bytes(data)))
            if sent_at > world.now:
                return world.at(sent_at, self._transmit)
        self._is_transmitting = False
        return None

    def _arrive(self, data):
        self.in_transit -= len(data)
        self._deliver(data)


class Socket:
    """The client's end of a connection. A call that blocks runs the world meanwhile."""

    def __init__(self, node):
        self._world = node.world
        self._received = bytearray()
        self._has_ended = False
        self._timeout = 0
        self.on_readable = None
        self.is_closed = False
        self._up = Pipe(node.link, "up", node.accept(Pipe(node.link, "down", self._arrive)).read)

    def setblocking(self, is_blocking):
        self._timeout = 0

    def settimeout(self, seconds):
        self._timeout = seconds

    def unacknowledged(self):
        return self._up.in_transit

    def recv(self, most):
        self._wait_until(lambda: self._received or self._has_ended)
        data = bytes(self._received[:most])
        del self._received[:most]
        if self._received or self._has_ended:
            self._notify()
        return data

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def send(self, data):
        # Linux, too, waits until a third of the buffer is free.
        self._wait_until(lambda: self._up.in_transit < SEND_BUFFER * 2 / 3)
        data = bytes(data[: SEND_BUFFER - self._up.in_transit])
        self._up.write(data)
        return len(data)

    sendall = send

    def shutdown(self, how):
        self._up.write(b"")

    def close(self):
        self.on_readable = None
        if not self.is_closed:
            self.is_closed = True
            self._up.write(b"")

    def _wait_until(self, is_ready):
        if not is_ready():
            if not self._timeout:
                raise BlockingIOError
            if not self._world.run(self._timeout, is_ready):
                raise TimeoutError

    def _arrive(self, data):
        self._received += data
        self._has_ended |= not data
        self._notify()

    def _notify(self):
        if self.on_readable:
            self.on_readable()
