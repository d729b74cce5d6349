"""A bad network between a client and one loopback server."""

import random
import socket
import threading
import time
from contextlib import suppress

from tests.support.server import Server


class Relay(Server):
    """Forwards to `target`, which is "127.0.0.1:port".

    `delay` holds up each read. With a `seed`, reads are split, joined and delayed at random.
    With `record`, all that clients send is kept in `sent`.
    """

    def __init__(self, target, *, delay=0, seed=None, record=False, **listening):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.delay = delay
        self._seed = seed
        self.sent = bytearray() if record else None
        self._flowing = threading.Event()
        self._flowing.set()
        self._forgotten = set()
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
        with socket.create_connection(self._target) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._forward, args=[server, client, None], daemon=True)
            back.start()
            self._forward(client, server, self.sent)
            back.join(2)
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            back.join()

    def _forward(self, source, sink, log):
        rng = None if self._seed is None else random.Random(self._seed)
        with suppress(OSError):
            while data := source.recv(rng.choice([1, 3, 9, 40, 999, 65536]) if rng else 65536):
                self._flowing.wait()
                if source in self._forgotten:
                    continue
                if log is not None:
                    log += data
                if pause := self.delay or (rng and rng.random() < 0.05 and 0.002):
                    time.sleep(pause)
                sink.sendall(data)
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
