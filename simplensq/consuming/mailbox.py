"""Waking the pump from another thread or from a signal handler."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Callable


class Mailbox:
    def __init__(self) -> None:
        self.socket, self._bell = socket.socketpair()
        self.socket.setblocking(False)
        self._bell.setblocking(False)
        self._calls: deque[Callable[[], object]] = deque()
        # Keeps a descriptor from being closed, and reused, under a thread that is ringing.
        self._lock = threading.RLock()

    def post(self, call: Callable[[], object] | None = None) -> bool:
        """Wake the pump, which then makes ``call``. Return False if it has ended."""
        with self._lock:
            if self._bell.fileno() < 0:
                return False
            if call:
                self._calls.append(call)
            try:
                self._bell.send(b"\0")
            except OSError:  # It is full of earlier rings, or a signal handler has just closed it.
                return True
        return True

    def serve(self) -> None:
        """Make the calls posted, once ``socket`` is readable."""
        self.socket.recv(4096)
        self._make_calls()

    def close(self) -> None:
        with self._lock:
            self.drop()
        self._make_calls()

    def drop(self) -> None:
        self._bell.close()
        self.socket.close()

    def _make_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()
