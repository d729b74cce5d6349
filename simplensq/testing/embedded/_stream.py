"""One TCP connection: asyncio's streams, with a deadline and with NSQ's TLS and compression.

asyncio's own TLS is not used, because it does not tell a client why its handshake was refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from simplensq._net.addresses import Address
from simplensq._wire.codecs import Layer
from simplensq._wire.tls import TLS
from simplensq.errors import ProtocolError, TLSError

CONNECTION_ERRORS = (OSError, EOFError, ProtocolError, asyncio.TimeoutError)
"""What a stream raises when its peer has left, has missed the deadline or has sent bad data."""

_MAX_LINE = 16 * 1024
_MAX_UNSENT = 256 * 1024
_READ_SIZE = 256 * 1024

_T = TypeVar("_T")


class Session(TLS):
    """A TLS session, with the details that a server reports."""

    def alert(self) -> bytes:
        """Return the record that tells the peer why the handshake failed."""
        return self._outgoing.read()

    @property
    def common_name(self) -> str:
        certificate = self._session.getpeercert() or {}
        names = (name for part in certificate.get("subject", ()) for name in part)
        return next((name[1] for name in names if name[0] == "commonName"), "")

    @property
    def version(self) -> str:
        return (self._session.version() or "").replace("v", "")

    @property
    def cipher(self) -> str:
        cipher = self._session.cipher()
        return cipher[0] if cipher else ""


class Stream(contextlib.AbstractAsyncContextManager["Stream"]):
    """One task reads, and any code may write. Writes in one turn of the loop are sent together."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: Address
    ) -> None:
        self.peer = peer
        self.tls: Session | None = None
        self.codec: Layer | None = None
        self.on_drained: Callable[[], None] = lambda: None
        """This is called when a congested stream can take more data."""
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._deadline = math.inf
        self._pieces: Iterator[bytes] = iter(())  # Received data, which is decoded on demand.
        self._input = bytearray()
        self._output = bytearray()
        self._sender: asyncio.Task[None] | None = None
        writer.transport.set_write_buffer_limits(0)

    @classmethod
    async def connect(cls, peer: Address, timeout: float) -> Stream:
        """Connect to ``peer``, by IPv4 if it has both kinds of address, and set the deadline."""
        found = socket.getaddrinfo(*peer, type=socket.SOCK_STREAM)
        host = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
        reader, writer = await asyncio.wait_for(asyncio.open_connection(host, peer.port), timeout)
        stream = cls(reader, writer, peer)
        stream.set_deadline(timeout)
        return stream

    def set_deadline(self, seconds: float) -> None:
        """Close the stream if it has to wait for the peer after this many seconds from now."""
        self._deadline = self._loop.time() + seconds

    async def read_line(self) -> str:
        """Return the next line without its LF or CRLF. Each byte becomes one character."""
        while (end := self._input.find(b"\n", 0, _MAX_LINE)) < 0:
            if len(self._input) >= _MAX_LINE:
                raise ProtocolError("a line is too long")
            self._input += await self.receive()
        line = self._input[:end].decode("latin-1")
        del self._input[: end + 1]
        return line.removesuffix("\r")

    async def read(self, size: int) -> bytes:
        while len(self._input) < size:
            self._input += await self.receive()
        data = bytes(self._input[:size])
        del self._input[:size]
        return data

    async def receive(self) -> bytes:
        """Return some new data, decoded. The end of the stream raises ``EOFError``."""
        while not (piece := next(filter(None, self._pieces), b"")):
            self._pieces = self._decode(await self._receive_raw())
        return piece

    def write(self, data: bytes | bytearray) -> None:
        self._output += data
        if self._sender is None:
            self._sender = self._loop.create_task(self._send_output())

    @property
    def congested(self) -> bool:
        """Whether so much data is waiting to be sent that no more should be written."""
        return len(self._output) > _MAX_UNSENT

    async def drain(self) -> None:
        """Wait until the operating system has taken everything that was written."""
        if self._sender:
            await self._until_deadline(self._sender)

    async def prepare_upgrade(self) -> None:
        """Call this before TLS or a codec starts. Like nsqd, it drops data that came too early."""
        self._input.clear()
        await self.drain()

    async def start_tls(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """Do the handshake as the server or, with a ``hostname``, as the client."""
        session, data = Session(context, hostname), b""
        while True:
            try:
                done, reply = session.handshake(data)
            except TLSError:
                self._writer.write(session.alert())
                raise
            self._writer.write(reply)
            if done:
                break
            data = await self._receive_raw()
        self.tls = session
        self._pieces = self._decode(b"")  # Data may have arrived with the end of the handshake.

    def close(self) -> None:
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):  # Otherwise a forked child would keep it open.
                self._writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
            self._writer.transport.abort()

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        with contextlib.suppress(OSError):  # asyncio would log a reset that nobody has waited for.
            await self._writer.wait_closed()

    def _decode(self, data: bytes) -> Iterator[bytes]:
        for piece in self.tls.decode(data) if self.tls else [data]:
            yield from self.codec.decode(piece) if self.codec and piece else [piece]

    async def _receive_raw(self) -> bytes:
        if data := await self._until_deadline(self._reader.read(_READ_SIZE)):
            return data
        raise EOFError

    async def _send_output(self) -> None:
        try:
            while self._output and not self._writer.is_closing():
                was_congested, data = self.congested, bytes(self._output)
                self._output.clear()
                for layer in filter(None, (self.codec, self.tls)):
                    data = layer.encode(data)
                self._writer.write(data)
                if was_congested:
                    self.on_drained()
                await self._writer.drain()
        except CONNECTION_ERRORS:
            self.close()
        finally:
            self._sender = None

    async def _until_deadline(self, operation: Awaitable[_T]) -> _T:
        timer = self._loop.call_at(self._deadline, self.close)
        try:
            return await operation
        finally:
            timer.cancel()
