"""What nsqd says to a client: frames, cut from a stream that may be split anywhere."""

from __future__ import annotations

import struct
from typing import NamedTuple

from simplensq.errors import ProtocolError

RESPONSE, ERROR, MESSAGE = range(3)

OK = b"OK"
HEARTBEAT = b"_heartbeat_"
CLOSE_WAIT = b"CLOSE_WAIT"

MAX_REPLY = 65_536
"""No response or error is nearly this long."""

_HEADER = struct.Struct(">ii")  # Size, which counts the type; type.
_MESSAGE_HEADER = struct.Struct(">ii10s16s")  # The same; stamp; id.
_STAMP = struct.Struct(">qH")  # Nanoseconds since 1970; attempts.
_MESSAGE_OVERHEAD = _MESSAGE_HEADER.size - 4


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


def read_stamp(stamp: bytes) -> tuple[int, int]:
    """Return a message's creation time in nanoseconds, and its count of attempts."""
    return _STAMP.unpack(stamp)


class Parser:
    """Holds bytes until they make whole frames. Of no more use once it has raised."""

    def __init__(self, max_message_size: int) -> None:
        self._max_size = max_message_size + _MESSAGE_OVERHEAD
        self._pieces: list[bytes] = []  # Joined once, when there is enough for a frame.
        self.buffered = 0
        self._needed = _HEADER.size

    def feed(self, data: bytes) -> None:
        if data:
            self._pieces.append(data)
            self.buffered += len(data)

    def take_rest(self) -> bytes:
        """Give up every byte not yet parsed."""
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
            self._keep(data, needed=end)
            return None
        self._keep(data[end:])
        return Reply(kind == ERROR, data[_HEADER.size : end])

    def frames(self) -> Frames:
        """Parse every whole frame."""
        frames = Frames([], [], [], [])
        if self.buffered < self._needed:
            return frames
        data = self.take_rest()
        start = 0
        while (start := self._messages(data, start, frames)) + _HEADER.size <= len(data):
            kind, end = self._measure(data, start)
            if end > len(data):
                self._keep(data[start:], needed=end - start)
                break
            frames.replies.append(Reply(kind == ERROR, data[start + _HEADER.size : end]))
            start = end
        else:
            self._keep(data[start:])
        # Ids go back out in commands, where a space or a newline would be syntax.
        if frames.ids and not b"".join(frames.ids).isalnum():
            raise ProtocolError("it sent a message with a malformed id")
        return frames

    def _messages(self, data: bytes, start: int, frames: Frames) -> int:
        """Collect a run of whole, valid messages; return where it ends. This is the hot loop."""
        _, ids, stamps, bodies = frames
        unpack, length, max_size = _MESSAGE_HEADER.unpack_from, len(data), self._max_size
        while (body_start := start + 34) <= length:
            size, kind, stamp, nsqd_id = unpack(data, start)
            end = start + 4 + size
            if kind != 2 or size > max_size or not body_start <= end <= length:
                break
            ids.append(nsqd_id)
            stamps.append(stamp)
            bodies.append(data[body_start:end])
            start = end
        return start

    def _measure(self, data: bytes, start: int) -> tuple[int, int]:
        """Check the header at ``start``; return the frame's type and where it ends."""
        size, kind = _HEADER.unpack_from(data, start)
        if kind == MESSAGE and size > self._max_size:
            raise ProtocolError(
                f"it sent a message of {size - _MESSAGE_OVERHEAD} bytes, "
                f"and max_message_size is {self._max_size - _MESSAGE_OVERHEAD}"
            )
        if (kind == MESSAGE and size >= _MESSAGE_OVERHEAD) or (
            kind in (RESPONSE, ERROR) and 4 <= size <= MAX_REPLY
        ):
            return kind, start + 4 + size
        if data.startswith(b"HTTP/", start):
            raise ProtocolError("this looks like nsqd's HTTP port; use its TCP port, usually 4150")
        if data.startswith(b"E_", start + 4):
            raise ProtocolError(
                "this looks like nsqlookupd's TCP port; "
                "give its HTTP port, usually 4161, as lookupd"
            )
        sample = data[start : start + 16]
        raise ProtocolError(f"it sent {sample!r}, which is no NSQ frame; is this nsqd's TCP port?")

    def _keep(self, data: bytes, needed: int = _HEADER.size) -> None:
        self.feed(data)
        self._needed = needed
