"""A TCP relay that adds a round trip and counts the RDY commands that pass through it.

``python -m benchmarks.relay ADDRESS SECONDS`` prints the address that it listens on. When its
standard input closes it prints the count and exits.
"""

import contextlib
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable

from benchmarks.contenders.job import host_and_port

RDY = b"RDY "


class Relay:
    def __init__(self, target: str, round_trip: float) -> None:
        self.rdy_count = 0
        self._target = host_and_port(target)
        self._delay = round_trip / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        _in_background(self._accept)

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(self._target)
            for source, sink in (client, server), (server, client):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                in_transit: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                _in_background(self._read, source, in_transit, source is client)
                _in_background(self._deliver, in_transit, sink)

    def _read(self, source: socket.socket, in_transit: queue.SimpleQueue, counted: bool) -> None:
        overlap = b""  # A command may straddle two reads.
        with contextlib.suppress(ConnectionError):
            while data := source.recv(256 * 1024):
                in_transit.put((time.monotonic() + self._delay, data))
                if counted:
                    seen = overlap + data
                    self.rdy_count += seen.count(RDY)
                    overlap = seen[1 - len(RDY) :]
        in_transit.put(None)

    def _deliver(self, in_transit: queue.SimpleQueue, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(in_transit.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


if __name__ == "__main__":
    relay = Relay(sys.argv[1], float(sys.argv[2]))
    print(relay.address, flush=True)
    sys.stdin.read()
    print(relay.rdy_count)
