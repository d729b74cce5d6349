"""Reading a file or standard input as its bytes arrive."""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Iterator

from simplensq.cli.failures import Exit, Failure

_CHUNK = 1 << 20


class Source:
    """Iterates over chunks: large ones if the input is ahead, and small ones at once if not."""

    def __init__(self, path: str) -> None:
        self._name = "standard input" if path == "-" else path
        if path == "-" and sys.stdin is None:
            raise Failure(Exit.BAD_INPUT, "standard input is closed")
        try:
            self._file = open(0 if path == "-" else path, "rb", 0, closefd=path != "-")  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.position = 0
        # Windows can select only on sockets.
        self._can_poll = self.size is None and sys.platform != "win32" and not self._file.isatty()

    def __iter__(self) -> Iterator[bytes]:
        try:
            while chunk := self._read():
                self.position += len(chunk)
                yield chunk
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._file.close()

    def _read(self) -> bytes:
        """Wait for some bytes, and add any that are ready: a pipe gives only a few at a time."""
        if not self._can_poll:
            return os.read(self._file.fileno(), _CHUNK)
        chunk = bytearray()
        while len(chunk) < _CHUNK and select.select([self._file], [], [], 0 if chunk else None)[0]:
            if not (more := os.read(self._file.fileno(), 1 << 16)):
                break
            chunk += more
        return bytes(chunk)

    def _failure(self, error: OSError) -> Failure:
        return Failure(Exit.BAD_INPUT, f"cannot read {self._name}: {error.strerror}")
