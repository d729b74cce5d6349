"""The connection between a worker process and its parent.

``multiprocessing.Pipe`` will not do. Its reads and writes block without end once they have begun,
and under gevent its descriptors are left non-blocking.
"""

from __future__ import annotations

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

_LENGTH = struct.Struct(">Q")
_READ_SIZE = 1 << 16
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have made that signal fatal.


class Pipe:
    """Carries pickled values over one of a pair of sockets.

    :param check: Called each time that the socket's timeout passes. It raises to end the wait.
    """

    def __init__(self, sock: socket.socket, check: Callable[[], None] = lambda: None) -> None:
        self._socket = sock
        self._check = check
        self._received = bytearray()

    def send(self, value: object) -> None:
        data = pickle.dumps(value)
        unsent = memoryview(_LENGTH.pack(len(data)) + data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, _NO_SIGPIPE) :]
                continue
            except TimeoutError:
                pass
            self._check()

    def receive(self) -> Any:
        """Return the next value, or raise ``EOFError`` if the other side has closed."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        while len(self._received) < count:
            try:
                data = self._socket.recv(_READ_SIZE)
            except TimeoutError:
                data = None
            if data is None:
                self._check()
            elif data:
                self._received += data
            else:
                raise EOFError
        taken = self._received[:count]
        del self._received[:count]
        return taken
