"""Input of any length, cut into lines of UTF-8 a chunk at a time."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from simplensq.cli.failures import Exit, Failure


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
    mend = "if nsqd's --max-msg-size allows more, raise --max-size"
    return Failure(Exit.BAD_INPUT, f"{what} is over {limit} bytes; {mend}")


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
