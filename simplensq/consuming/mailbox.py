"""Waking the pump from another thread or from a signal handler."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class _Bell:
    """Closed by its last user, so that no thread rings a descriptor that has been reused."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def __del__(self) -> None:
        if sock := vars(self).get("socket"):  # An interrupt can cut __init__ short.
            sock.close()


class Mailbox:
    def __init__(self) -> None:
        self.socket, bell = socket.socketpair()
        self.socket.setblocking(False)
        bell.setblocking(False)
        self._bell: _Bell | None = _Bell(bell)
        self._calls: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object] | None = None) -> bool:
        """Wake the pump, which then makes ``call``. Return False if it may have ended first."""
        if call:
            self._calls.append(call)
        if (bell := self._bell) is None:
            return False
        with suppress(OSError):  # It is full of earlier rings, or has just been closed.
            bell.socket.send(b"\0")
        return True

    def serve(self) -> None:
        """Make the calls posted, once ``socket`` is readable."""
        self.socket.recv(4096)
        self._make_calls()

    def close(self) -> None:
        self.drop()
        self._make_calls()

    def drop(self) -> None:
        self._bell = None
        self.socket.close()

    def _make_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()
