"""What nsqd says to a client: frames, cut from a stream that may be split anywhere."""

from __future__ import annotations

import io
import struct
from functools import cache
from typing import NamedTuple

from simplensq._hints import Hint, Text
from simplensq.errors import ProtocolError

RESPONSE, ERROR, MESSAGE = range(3)

OK = b"OK"
HEARTBEAT = b"_heartbeat_"
CLOSE_WAIT = b"CLOSE_WAIT"

MAX_REPLY = 65_536
"""No response or error is nearly this long."""

MOST_ATTEMPTS = 65_535
"""nsqd counts a message's attempts in 16 bits."""

_HEADER = struct.Struct(">ii")  # Size, which counts the type; type.
_STAMP = struct.Struct(">qH")  # Nanoseconds since 1970; attempts.
_MESSAGE_OVERHEAD = 4 + _STAMP.size + 16
_MAX_KNOWN_HEADERS = 4096
_LARGE_BODY = 128 << 10  # Bytes. From this size on, glibc takes new pages for a block.
_REUSED_MEMORY = 16 << 20  # Bytes. That is room for the large bodies of several reads.


class Reply(NamedTuple):
    """A frame that is not a message."""

    is_error: bool
    text: bytes


class Frames(NamedTuple):
    """The frames of one read. Messages come as columns, so that they can be used in bulk."""

    replies: list[Reply]
    ids: list[bytes]
    stamps: list[bytes]
    bodies: list[bytes]
    size: int
    """The bytes that these frames took, or a little more."""


def read_stamp(stamp: bytes) -> tuple[int, int]:
    """Return a message's creation time in nanoseconds, and its count of attempts."""
    return _STAMP.unpack(stamp)


def newest(stamps: list[bytes]) -> float:
    """Return when the newest of the last few messages was made, in seconds by nsqd's clock."""
    created: int = _STAMP.unpack(max(stamps[-8:]))[0]
    return created / 1e9


def has_redeliveries(stamps: list[bytes]) -> bool:
    """Tell whether any of these messages is past its first attempt."""
    joined, count = b"".join(stamps), len(stamps)
    return joined[9::10].count(1) < count or joined[8::10].count(0) < count


@cache
def _reuse_freed_memory() -> None:
    """Have glibc keep the memory of one large body for the next, as new pages are slow.

    It gives back what is free beyond twice the largest block that it has freed, as mallopt(3) says.
    So this frees one block, whose pages are never touched. Other allocators are not affected.
    """
    bytes(_REUSED_MEMORY // 2)


class _PartMessage(NamedTuple):
    """A message whose body has yet to come whole. It is gathered where it will stay."""

    id: bytes
    stamp: bytes
    body: io.BytesIO
    size: int


class Parser:
    """Holds bytes until they make whole frames. It cannot be used after it has raised an error."""

    def __init__(self, max_message_size: int) -> None:
        self._max_message_size = max_message_size
        self._body_sizes: dict[bytes, int] = {}  # It maps each header that has been checked.
        self._part: _PartMessage | None = None
        self._rest = b""

    @property
    def is_in_frame(self) -> bool:
        """Tell whether the start of a frame is waiting for its end."""
        return bool(self._rest or self._part)

    def feed(self, data: bytes) -> None:
        """Take bytes for ``reply``."""
        self._rest += data
        if len(self._rest) > 4 * MAX_REPLY:
            raise ProtocolError("it sent far more than was asked for")

    def take_rest(self) -> bytes:
        """Remove and return every byte that ``reply`` has not parsed."""
        data, self._rest = self._rest, b""
        return data

    def reply(self) -> Reply | None:
        """Parse one reply and no further, since what follows it may be in a new encoding."""
        if len(data := self._rest) < _HEADER.size:
            return None
        kind, end = self._measure(data, 0)
        if kind == MESSAGE:
            raise ProtocolError("it sent a message that was not asked for")
        if end > len(data):
            return None
        self._rest = data[end:]
        return Reply(kind == ERROR, data[_HEADER.size : end])

    def frames(self, data: bytes | memoryview) -> Frames:
        """Take bytes, and parse every whole frame. No reference to ``data`` is kept."""
        part, frames = self._part, Frames([], [], [], [], len(data) + len(self._rest))
        if part:
            earlier = part.body.tell()
            data = data[part.body.write(data[: part.size - earlier]) :]
            if part.body.tell() < part.size:
                return frames
            self._part = None
            frames = Frames(
                [], [part.id], [part.stamp], [part.body.getvalue()], frames.size + earlier
            )
        self._rest = self._parse(self._rest + data, frames)
        # Ids go back out in commands, where a space or a newline would be syntax.
        if frames.ids and not b"".join(frames.ids).isalnum():
            raise ProtocolError("it sent a message with a malformed id")
        return frames

    def _parse(self, data: bytes, frames: Frames) -> bytes:
        """Add the whole frames to ``frames``, and return what must be parsed again."""
        source = io.BytesIO(data)
        read, known, body_size = source.read, self._body_sizes.get, 0
        replies, ids, stamps, bodies, _ = frames
        while True:
            # This is the hot loop. Looking a header up in a dict is twice as quick as unpacking it.
            while (size := known(header := read(8))) is not None:
                stamps.append(read(10))
                ids.append(read(16))
                bodies.append(read(body_size := size))
            if len(header) < _HEADER.size:
                break
            kind, end = self._measure(data, start := source.tell() - _HEADER.size)
            if kind == MESSAGE:
                if len(self._body_sizes) >= _MAX_KNOWN_HEADERS:
                    self._body_sizes.clear()
                self._body_sizes[header] = end - start - 4 - _MESSAGE_OVERHEAD
                source.seek(start)
            elif end > len(data):
                return data[start:]
            else:
                replies.append(Reply(kind == ERROR, read(end - start - _HEADER.size)))
        if ids and len(ids[-1]) < 16:  # The last message ends before its body.
            return data[-_HEADER.size - len(stamps.pop()) - len(ids.pop()) - len(bodies.pop()) :]
        if ids and len(bodies[-1]) < body_size:
            if body_size >= _LARGE_BODY:
                _reuse_freed_memory()
            # Growing the body would copy it. The system lends its pages only as they are written.
            self._part = _PartMessage(
                ids.pop(), stamps.pop(), io.BytesIO(bytes(body_size)), body_size
            )
            self._part.body.write(bodies.pop())
        return header

    def _measure(self, data: bytes, start: int) -> tuple[int, int]:
        """Check the header at ``start``; return the frame's type and where it ends."""
        size, kind = _HEADER.unpack_from(data, start)
        if kind == MESSAGE and size - _MESSAGE_OVERHEAD > self._max_message_size:
            raise ProtocolError(
                f"it sent a message of {size - _MESSAGE_OVERHEAD} bytes, "
                f"and max_message_size is {self._max_message_size}"
            )
        if (kind == MESSAGE and size >= _MESSAGE_OVERHEAD) or (
            kind in (RESPONSE, ERROR) and 4 <= size <= MAX_REPLY
        ):
            return kind, start + 4 + size
        if data.startswith(b"HTTP/", start):
            reason = "this looks like nsqd's HTTP port; use its TCP port, usually 4150"
            raise ProtocolError(
                Text(reason, " (or, if it is nsqlookupd, give it ", Hint.AS_LOOKUPD, ")")
            )
        if data.startswith(b"E_", start + 4):
            reason = "this looks like nsqlookupd's TCP port; give its HTTP port, usually 4161, "
            raise ProtocolError(Text(reason, Hint.AS_LOOKUPD))
        sample = data[start : start + 16]
        raise ProtocolError(f"it sent {sample!r}, which is no NSQ frame; is this nsqd's TCP port?")
