"""Reading a file or standard input as its bytes arrive, and cutting that into lines of UTF-8."""

from __future__ import annotations

import codecs
import os
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from simplensq._cli.failures import Exit, Failure

_CHUNK = 1 << 20


class Input:
    """Iterates over chunks of bytes. It reads what is ready, and does not wait to fill a chunk."""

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


class Lines(NamedTuple):
    """Consecutive lines without their endings. Empty ones are kept, to keep the count."""

    first: int
    bodies: list[bytes]


def read_lines(chunks: Iterable[bytes], encoding: str, limit: int) -> Iterator[Lines]:
    """Yield the lines that each chunk completes, up to the first bad one; then raise."""
    number = 1
    try:
        for bodies in _split(_without_bom(_decode(chunks, encoding)), limit):
            if max(map(len, bodies)) > limit:
                index = next(i for i, body in enumerate(bodies) if len(body) > limit)
                yield Lines(number, bodies[:index])
                raise too_long(f"line {number + index}", limit)
            yield Lines(number, bodies)
            number += len(bodies)
    except UnicodeError:
        raise Failure(
            Exit.BAD_INPUT,
            f"line {number} is not {encoding} text; name its encoding with --encoding, "
            "or send binary data with --whole",
        ) from None


def too_long(what: str, limit: int) -> Failure:
    advice = "if nsqd's --max-msg-size allows more, raise --max-size"
    return Failure(Exit.BAD_INPUT, f"{what} is over {limit} bytes; {advice}")


def _decode(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    for chunk in chain(chunks, [b""]):
        state = decoder.getstate()
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            # The lines before the fault are good, wherever the chunks happen to be cut.
            decoder.setstate(state)
            yield decoder.decode(chunk[: error.start - len(error.object)])
            raise


def _without_bom(texts: Iterator[str]) -> Iterator[str]:
    yield next(filter(None, texts), "").removeprefix("\ufeff")
    yield from texts


def _split(texts: Iterable[str], limit: int) -> Iterator[list[bytes]]:
    """Yield lists of lines. A line that outgrows ``limit`` comes unfinished, and is the last."""
    pending = bytearray()
    for text in texts:
        lines, newline, rest = text.encode().rpartition(b"\n")
        if newline:
            lines = b"".join((pending, lines, newline))
            if b"\r" in lines:  # Far quicker than a replace that finds nothing.
                lines = lines.replace(b"\r\n", b"\n")
            yield lines.split(b"\n")[:-1]
            pending.clear()
        pending += rest
        if len(pending) > limit + len(b"\r"):
            break
    if pending:
        yield [bytes(pending)]
