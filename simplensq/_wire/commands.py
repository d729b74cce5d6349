"""What a client says to nsqd: one function per command. Names must be checked already."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

MAGIC = b"  V2"
NOP = b"NOP\n"
CLS = b"CLS\n"

PING = b"TOUCH 0000000000000000\n"
"""NSQ has no ping, but nsqd answers this with a harmless ``E_TOUCH_FAILED``."""

MAX_BODY = 2**31 - 1
"""The most that a length field can say."""
LATEST_SCAN = 6.0  # Seconds by which nsqd may be late in ending a timeout or a delay.

_length = struct.Struct(">i").pack


class _Lengths(dict[int, bytes]):
    """Looking a length field up is twice as quick as packing it."""

    def __missing__(self, length: int) -> bytes:
        field = _length(length)
        if length < 4096:
            self[length] = field
        return field


_known_length = _Lengths().__getitem__


def identify(fields: Mapping[str, object]) -> bytes:
    return _with_body(b"IDENTIFY\n", json.dumps(fields).encode())


def auth(secret: bytes) -> bytes:
    return _with_body(b"AUTH\n", secret)


def sub(topic: str, channel: str) -> bytes:
    return f"SUB {topic} {channel}\n".encode()


def pub(topic: str, body: bytes, delay: float = 0) -> bytes:
    if delay:
        return dpubs(topic, [delay], [body])
    return _pub_line(topic) + _known_length(len(body)) + body


@lru_cache(maxsize=1024)
def _pub_line(topic: str) -> bytes:
    return f"PUB {topic}\n".encode()


def dpubs(topic: str, delays: Sequence[float], bodies: Sequence[bytes]) -> bytes:
    template, pairs = b"DPUB %b %%d\n%%b%%b" % topic.encode(), zip(delays, bodies, strict=True)
    return b"".join(
        [template % (round(delay * 1000), _known_length(len(body)), body) for delay, body in pairs]
    )


def mpub(topic: str, bodies: Sequence[bytes]) -> bytes:
    packed = length_prefixed(bodies)
    header = _length(4 + len(packed)) + _length(len(bodies))
    return b"".join((f"MPUB {topic}\n".encode(), header, packed))


def without_bodies(publish: bytes) -> bytes:
    """Cut a PUB, DPUB or MPUB off before its first body. An MPUB announces its largest there."""
    start = publish.index(b"\n") + 5
    if not publish.startswith(b"MPUB"):
        return publish[:start]
    position, largest = start + 4, 0
    while position < len(publish):
        length = int.from_bytes(publish[position : position + 4], "big")
        position, largest = position + 4 + length, max(largest, length)
    return publish[: start + 4] + _length(largest)


def length_prefixed(bodies: Sequence[bytes]) -> bytes:
    """Join the bodies, each behind its length."""
    # Slice assignment interleaves lengths and bodies with no Python code run per message.
    parts = [b""] * (2 * len(bodies))
    parts[::2] = map(_known_length, map(len, bodies))
    parts[1::2] = bodies
    return b"".join(parts)


def mpub_size(bodies: Sequence[bytes]) -> int:
    """Return the size that nsqd compares with its ``--max-body-size``."""
    return 4 + 4 * len(bodies) + sum(map(len, bodies))


def rdy(count: int) -> bytes:
    return b"RDY %d\n" % count


def fin(message_ids: Sequence[str]) -> bytes:
    """Finish several messages. Here and below, an id is cut to its first part, nsqd's own."""
    return ("FIN %.16s\n" * len(message_ids) % tuple(message_ids)).encode()


def req(message_id: str, delay: float) -> bytes:
    return f"REQ {message_id[:16]} {round(delay * 1000)}\n".encode()


def touch(message_id: str) -> bytes:
    return f"TOUCH {message_id[:16]}\n".encode()


def _with_body(line: bytes, body: bytes) -> bytes:
    return b"".join((line, _length(len(body)), body))
