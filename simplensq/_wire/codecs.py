"""Snappy and deflate, as layers that turn bytes into bytes. Client and server use them alike."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Protocol

from simplensq.errors import ProtocolError

_PIECE = 1 << 20  # The most that deflate may expand before its reader sees the result.
_MAX_SNAPPY_CHUNK = 76_494  # 64 KiB that compress as badly as can be, and a checksum.


class Layer(Protocol):
    """One transformation of a connection's bytes, in both directions."""

    def encode(self, data: bytes) -> bytes:
        """Return bytes from which the peer can decode all of ``data`` at once."""

    def decode(self, data: bytes) -> Iterator[bytes]:
        """Yield all that ``data`` completes, in pieces of bounded size. Read it to the end."""


class Deflate:
    """One raw deflate stream in each direction, flushed after every write."""

    def __init__(self, level: int) -> None:
        self._compressor = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
        self._decompressor = zlib.decompressobj(wbits=-zlib.MAX_WBITS)

    def encode(self, data: bytes) -> bytes:
        return self._compressor.compress(data) + self._compressor.flush(zlib.Z_SYNC_FLUSH)

    def decode(self, data: bytes) -> Iterator[bytes]:
        while True:
            try:
                piece = self._decompressor.decompress(data, _PIECE)
            except zlib.error as error:
                raise ProtocolError(f"corrupt deflate stream ({error})") from error
            if self._decompressor.eof:
                raise ProtocolError("corrupt deflate stream (it ended while in use)")
            yield piece
            data = self._decompressor.unconsumed_tail
            if not data and len(piece) < _PIECE:
                return


class Snappy:
    """Snappy's framed format. No chunk expands more than 22 times."""

    def __init__(self) -> None:
        import snappy

        self._compressor = snappy.StreamCompressor()
        self._decompressor = snappy.StreamDecompressor()

    def encode(self, data: bytes) -> bytes:
        chunks: bytes = self._compressor.add_chunk(data)
        return chunks

    def decode(self, data: bytes) -> Iterator[bytes]:
        try:
            piece = self._decompressor.decompress(data)
        except Exception as error:  # It is a bare OSError, which would look like a socket error.
            raise ProtocolError(f"corrupt snappy stream ({error})") from error
        unfinished = self._decompressor.remains or b""
        if int.from_bytes(unfinished[1:4], "little") > _MAX_SNAPPY_CHUNK:
            raise ProtocolError("corrupt snappy stream (a chunk is too long)")
        yield piece
