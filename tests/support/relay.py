"""A bad network between a client and one loopback server."""

import math
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from tests.support.server import Server

_SMALL_BUFFER = 1 << 15


class Relay(Server):
    """Forwards to `target`, which is "127.0.0.1:port".

    `path` gives it a delay and a rate, and may be replaced at any time if one is given at first.
    `delay` holds up each read. With a `seed`, reads are split, joined and delayed at random.
    With `record`, all that clients send is kept in `sent`.
    """

    def __init__(self, target, *, path=None, delay=0, seed=None, record=False, **listening):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.path = path
        self._free_at = [0, 0]  # When each direction can take more, for all connections together.
        self.delay = delay
        self._seed = seed
        self.sent = bytearray() if record else None
        self._flowing = threading.Event()
        self._flowing.set()
        self._forgotten = set()
        if path and path.rate < math.inf:  # Large buffers would hide a slow link for megabytes.
            listening["buffer_size"] = _SMALL_BUFFER
        self._buffer_size = listening.get("buffer_size")
        super().__init__(self._connect, **listening)

    def stall(self):
        """Stop forwarding, and leave every socket open."""
        self._flowing.clear()

    def forget(self):
        """Drop all that is sent on the present connections, as a balancer that forgot them does."""
        self._forgotten = set(self._open)

    def resume(self):
        self._flowing.set()

    def close(self):
        self.resume()
        super().close()

    def _connect(self, client):
        with socket.socket() as server:
            if self._buffer_size:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer_size)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(self._target)
            back = threading.Thread(target=self._forward, args=[server, client, False], daemon=True)
            back.start()
            self._forward(client, server, True)
            back.join(2)
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            back.join()

    def _forward(self, source, sink, is_upstream):
        rng = None if self._seed is None else random.Random(self._seed)
        with self._carrying(sink, is_upstream) as send, suppress(OSError):
            most = self.path.segment if self.path else 65536
            while data := source.recv(rng.choice([1, 3, 9, 40, 999, most]) if rng else most):
                self._flowing.wait()
                if source in self._forgotten:
                    continue
                if is_upstream and self.sent is not None:
                    self.sent += data
                if pause := self.delay or (rng and rng.random() < 0.05 and 0.002):
                    time.sleep(pause)
                send(data)
                most = self.path.segment if self.path else most
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    @contextmanager
    def _carrying(self, sink, is_upstream):
        """Yield a function that takes bytes at the path's rate, and passes them on late."""
        if not self.path:
            yield sink.sendall
            return
        in_transit, rng = SimpleQueue(), random.Random(self.accepted)

        def send(data):
            if not deliverer.is_alive():
                raise BrokenPipeError
            path, now = self.path, time.monotonic()
            # A sleep overshoots, so the link may catch up by a moment.
            began = max(self._free_at[is_upstream], now - 0.005)
            sent_at = self._free_at[is_upstream] = began + len(data) / path.rate
            in_transit.put((max(sent_at, now) + path.one_way(rng), data))
            _sleep_until(sent_at)

        def deliver():
            with suppress(OSError):
                for due, data in iter(in_transit.get, None):
                    _sleep_until(due)
                    sink.sendall(data)

        deliverer = threading.Thread(target=deliver, daemon=True)
        deliverer.start()
        try:
            yield send
        finally:
            in_transit.put(None)
            deliverer.join()


def _sleep_until(moment):
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)
