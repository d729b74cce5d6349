"""Standard output with no buffer, so that what has been written is known to the byte."""

from __future__ import annotations

import errno
import os
import select
import stat
import sys
from contextlib import suppress

from simplensq.cli.failures import Exit, Failure
from simplensq.clock import monotonic

_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


class Sink:
    """``load`` some lines, and ``write`` until it says that they are out."""

    def __init__(self) -> None:
        if sys.stdout is None:
            raise Failure(Exit.WRITE_FAILED, "standard output is closed")
        self._fd = sys.stdout.fileno()
        self._is_file = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self.is_terminal = os.isatty(self._fd)
        self.encoding = sys.stdout.encoding
        self.load(b"")

    def load(self, data: bytes) -> None:
        self._data = data
        self.written = 0

    def write(self, patience: float) -> bool:
        """Write for up to ``patience`` seconds, and tell whether that was enough."""
        deadline = monotonic() + patience
        while self.written < len(self._data):
            try:
                if (end := self._make_room(deadline)) is None:
                    return False
                self.written += os.write(self._fd, memoryview(self._data)[self.written : end])
            except OSError as error:
                if error.errno in _PIPE_CLOSED:
                    raise Failure(Exit.PIPE_CLOSED) from None
                raise Failure(Exit.WRITE_FAILED, f"cannot write: {error.strerror}") from None
        return True

    def print(self, text: str) -> None:
        """Write a text and a newline, however long that takes."""
        self.write_all(f"{text}\n".encode(self.encoding, "backslashreplace"))

    def write_all(self, data: bytes) -> None:
        self.load(data)
        while not self.write(1):
            pass

    def retract(self, size: int) -> None:
        """Take half a line off the end of a file, where the next run would add to it."""
        if self._is_file and size:
            with suppress(OSError):
                if os.lseek(self._fd, 0, os.SEEK_CUR) == os.fstat(self._fd).st_size:
                    os.ftruncate(self._fd, os.lseek(self._fd, -size, os.SEEK_CUR))

    def _make_room(self, deadline: float) -> int | None:
        """Return how far a write can go without blocking, or None once the time is up."""
        if self._is_file or sys.platform == "win32":  # Windows can select only on sockets.
            return len(self._data)
        left = deadline - monotonic()
        if left <= 0 or not select.select([], [self._fd], [], left)[1]:
            return None
        # A ready pipe takes this much whole. Ending on a newline leaves no half line in it.
        end = self.written + select.PIPE_BUF
        return self._data.rfind(b"\n", self.written, end) + 1 or end
