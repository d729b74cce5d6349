"""What nsqd says to a client: frames, cut from a stream that may be split anywhere."""

from __future__ import annotations

import io
import struct
from typing import NamedTuple

from simplensq._hints import Hint, Text
from simplensq.errors import ProtocolError

RESPONSE, ERROR, MESSAGE = range(3)

OK = b"OK"
HEARTBEAT = b"_heartbeat_"
CLOSE_WAIT = b"CLOSE_WAIT"

MAX_REPLY = 65_536
"""No response or error is nearly this long."""

_HEADER = struct.Struct(">ii")  # Size, which counts the type; type.
_STAMP = struct.Struct(">qH")  # Nanoseconds since 1970; attempts.
_MESSAGE_OVERHEAD = 4 + _STAMP.size + 16
_MAX_KNOWN_HEADERS = 4096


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


class Parser:
    """Holds bytes until they make whole frames. It cannot be used after it has raised an error."""

    def __init__(self, max_message_size: int) -> None:
        self._max_message_size = max_message_size
        self._body_sizes: dict[bytes, int] = {}  # It maps each header that has been checked.
        self._pieces: list[bytes] = []  # Joined once, when there is enough for a frame.
        self._needed = _HEADER.size
        self.buffered = 0

    def feed(self, data: bytes) -> None:
        if data:
            self._pieces.append(data)
            self.buffered += len(data)

    def take_rest(self) -> bytes:
        """Remove and return every byte that has not been parsed."""
        data = b"".join(self._pieces)
        self._pieces, self.buffered, self._needed = [], 0, _HEADER.size
        return data

    def reply(self) -> Reply | None:
        """Parse one reply and no further, since what follows it may be in a new encoding."""
        if self.buffered < self._needed:
            return None
        data = self.take_rest()
        kind, end = self._measure(data, 0)
        if kind == MESSAGE:
            raise ProtocolError("it sent a message that was not asked for")
        if end > len(data):
            self._needed = end
            self.feed(data)
            return None
        self.feed(data[end:])
        return Reply(kind == ERROR, data[_HEADER.size : end])

    def frames(self) -> Frames:
        """Parse every whole frame."""
        frames = Frames([], [], [], [], self.buffered)
        if self.buffered < self._needed:
            return frames
        data, start = self.take_rest(), 0
        while start + _HEADER.size <= len(data):
            kind, end = self._measure(data, start)
            if end > len(data):
                self._needed = end - start
                break
            if kind == MESSAGE:
                start = self._messages(data, start, frames)
            else:
                frames.replies.append(Reply(kind == ERROR, data[start + _HEADER.size : end]))
                start = end
        self.feed(data[start:])
        # Ids go back out in commands, where a space or a newline would be syntax.
        if frames.ids and not b"".join(frames.ids).isalnum():
            raise ProtocolError("it sent a message with a malformed id")
        return frames

    def _messages(self, data: bytes, start: int, frames: Frames) -> int:
        """Read the run of whole messages at ``start``; return where it ends.

        This is the hot loop. Looking a header up in a dict is twice as quick as unpacking it.
        """
        source = io.BytesIO(data)
        source.seek(start)
        read, known = source.read, self._body_sizes.get
        _, ids, stamps, bodies, _ = frames
        while (size := known(header := read(8)) or self._learn(header)) >= 0:
            stamps.append(read(10))
            ids.append(read(16))
            bodies.append(read(last_size := size))
        end = source.tell() - len(header)
        if len(ids[-1]) + len(bodies[-1]) < 16 + last_size:  # The last one was cut short.
            end -= _HEADER.size + len(stamps.pop()) + len(ids.pop()) + len(bodies.pop())
        return end

    def _learn(self, header: bytes) -> int:
        """Return the size of the body that a message header announces; for any other, -1."""
        if len(header) < _HEADER.size:
            return -1
        kind, end = self._measure(header, 0)
        if kind != MESSAGE:
            return -1
        if len(self._body_sizes) >= _MAX_KNOWN_HEADERS:
            self._body_sizes.clear()
        self._body_sizes[header] = size = end - 4 - _MESSAGE_OVERHEAD
        return size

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
