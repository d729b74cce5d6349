"""Writing to standard output, and the formats in which messages are written there."""

from __future__ import annotations

import argparse
import errno
import json
import os
import select
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter

from simplensq import Message
from simplensq._cli import terminal
from simplensq._cli.failures import Exit, Failure
from simplensq._runtime.clock import monotonic

if sys.platform != "win32":
    import fcntl
    import termios

# No event tells that a pipe has become empty. Looking again adds at most this share to the wait.
_POLL_SHARE = 0.1
_LONGEST_POLL = 0.02  # Seconds.
_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


class Output:
    """Standard output with no buffer, so that it is known exactly how far each byte has got.

    Call ``load`` with some lines, and then ``write`` or ``deliver`` until it returns True.
    """

    def __init__(self) -> None:
        if sys.stdout is None:
            raise Failure(Exit.WRITE_FAILED, "standard output is closed")
        self._fd = sys.stdout.fileno()
        mode = os.fstat(self._fd).st_mode
        self.is_file = stat.S_ISREG(mode)
        self._is_pipe = stat.S_ISFIFO(mode)
        self.is_terminal = os.isatty(self._fd)
        self.encoding = sys.stdout.encoding
        self.load(b"")

    def load(self, data: bytes) -> None:
        self._data = data
        self._loaded_at = monotonic()
        self.written = 0

    def end_at(self, size: int) -> None:
        """Write no more than this much of what is loaded."""
        self._data = self._data[:size]

    def write(self, timeout: float) -> bool:
        """Write for up to ``timeout`` seconds, and tell whether that was enough."""
        deadline = monotonic() + timeout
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

    def deliver(self, timeout: float) -> bool:
        """Do the same, and also wait for the reader of a pipe to take it all."""
        deadline = monotonic() + timeout
        if not self.write(timeout):
            return False
        while self._count_unread():
            if self._has_lost_reader() and self._count_unread():
                raise Failure(Exit.PIPE_CLOSED)
            if (now := monotonic()) >= deadline:
                return False
            time.sleep(min((now - self._loaded_at) * _POLL_SHARE, _LONGEST_POLL))
        return True

    def secure(self) -> int:
        """Return how many of the loaded bytes are on disk, or have been taken out of the pipe."""
        self.sync()
        return max(self.written - self._count_unread(), 0)

    def print(self, text: str) -> None:
        """Write a text and a newline, however long that takes."""
        self.write_all(f"{text}\n".encode(self.encoding, "backslashreplace"))

    def write_all(self, data: bytes) -> None:
        self.load(data)
        while not self.write(1):
            pass

    def sync(self) -> None:
        """Return once all that was written is on disk, if the output is a file."""
        try:
            if self.is_file:
                os.fsync(self._fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems have nothing to sync.
                self.written = 0  # The data may be gone, and a second sync would not say so.
                raise Failure(Exit.WRITE_FAILED, f"cannot write: {error.strerror}") from None

    def remove_tail(self, size: int) -> None:
        """Remove half a line from the end of a file, or the next run would add to that line."""
        if self.is_file and size:
            with suppress(OSError):
                if os.lseek(self._fd, 0, os.SEEK_CUR) == os.fstat(self._fd).st_size:
                    os.ftruncate(self._fd, os.lseek(self._fd, -size, os.SEEK_CUR))

    def _make_room(self, deadline: float) -> int | None:
        """Return how far a write can go without blocking, or None once the time is up."""
        if self.is_file or sys.platform == "win32":  # Windows can select only on sockets.
            return len(self._data)
        left = deadline - monotonic()
        if left <= 0 or not select.select([], [self._fd], [], left)[1]:
            return None
        # A pipe that is ready takes this many bytes at once. The write ends with a whole line.
        end = self.written + select.PIPE_BUF
        return self._data.rfind(b"\n", self.written, end) + 1 or end

    def _count_unread(self) -> int:
        """Return how many bytes are in the pipe, or 0 if the system does not tell its writer."""
        if sys.platform != "win32" and self._is_pipe:
            with suppress(OSError):
                answer = fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4))
                return int.from_bytes(answer, sys.byteorder)
        return 0

    def _has_lost_reader(self) -> bool:
        if sys.platform == "win32":
            return False
        poll = select.poll()
        poll.register(self._fd, 0)  # Errors are reported without being asked for.
        return bool(poll.poll(0))


def add_format_option(parser: argparse.ArgumentParser) -> None:
    meaning = "write JSON Lines, which lose nothing of any body"
    parser.add_argument("--json", action="store_true", help=meaning)


def choose_format(as_json: bool, output: Output) -> Callable[[Message], bytes]:
    """Return a function that makes a line from a message, without the newline."""
    if as_json:
        from simplensq.dead_letters import as_json_fields

        # The JSON is printable ASCII, so it is safe on a terminal too.
        return lambda message: json.dumps(as_json_fields(message)).encode()
    if output.is_terminal:
        return partial(_escaped, output.encoding)
    return itemgetter(1)


def _escaped(encoding: str, message: Message) -> bytes:
    text = terminal.escape(message.body.decode(errors="backslashreplace"))
    return text.encode(encoding, "backslashreplace")
