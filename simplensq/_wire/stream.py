"""One connection's bytes, from commands down to the socket and back up to frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from simplensq._wire.codecs import Layer
from simplensq._wire.frames import Frames, Parser, Reply

_OK_FRAME = b"\0\0\0\6\0\0\0\0OK"


class Stream:
    """A frame parser on top of a stack of layers: TLS, compression, both or neither."""

    def __init__(self, max_message_size: int) -> None:
        self._parser = Parser(max_message_size)
        self._layers: list[Layer] = []  # The one nearest to the socket comes last.

    def upgrade(self, layer: Layer) -> None:
        """Put ``layer`` on top. Whatever was read past the last frame already belongs to it."""
        self._layers.insert(0, layer)
        self._buffer(layer.decode(self.take_rest()))

    @property
    def is_in_frame(self) -> bool:
        """Tell whether the start of a frame is waiting for its end."""
        return self._parser.is_in_frame

    def take_rest(self) -> bytes:
        """Remove and return whatever was read past the last frame."""
        return self._parser.take_rest()

    def encode(self, commands: bytes) -> bytes:
        """Return what to write to the socket."""
        for layer in self._layers:
            commands = layer.encode(commands)
        return commands

    def frames(self, data: bytes | memoryview) -> Iterator[Frames]:
        """Take bytes from the socket, and give the whole frames in groups of bounded size."""
        return map(self._parser.frames, self._decode(bytes(data)) if self._layers else (data,))

    def count_oks(self, data: bytes) -> int:
        """Return how many OKs these bytes are, without taking them, or 0 if they need parsing."""
        if self._layers or self._parser.is_in_frame:
            return 0
        if data == _OK_FRAME:
            return 1
        count = len(data) // len(_OK_FRAME)
        return count if data == _OK_FRAME * count else 0

    def reply(self, data: bytes = b"") -> Reply | None:
        """Take bytes from a socket on which no message is due; return any whole reply."""
        if data:
            self._buffer(self._decode(data))
        return self._parser.reply()

    def _decode(self, data: bytes) -> Iterable[bytes]:
        pieces: Iterable[bytes] = (data,)
        for layer in reversed(self._layers):
            pieces = chain.from_iterable(map(layer.decode, pieces))
        return pieces

    def _buffer(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._parser.feed(piece)
