"""One TCP connection: buffered reads with a deadline, batched writes, TLS and compression."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable, Iterator

from simplensq.errors import ProtocolError, TLSError
from simplensq.net.addresses import Address
from simplensq.wire.codecs import Layer
from simplensq.wire.tls import TLS

ENDED = (OSError, EOFError, ProtocolError)
"""What a stream raises when its peer has left, missed the deadline or sent nonsense."""

_MAX_LINE = 16 * 1024
_MAX_BACKLOG = 256 * 1024
_READ_SIZE = 64 * 1024


class Session(TLS):
    """TLS, with what a server needs to know and say about it."""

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


class Stream:
    """One task reads. Anyone may write: what one turn of the loop writes leaves together."""

    def __init__(self, sock: socket.socket, peer: Address) -> None:
        sock.setblocking(False)
        self.peer = peer
        self.tls: Session | None = None
        self.on_room: Callable[[], None] = lambda: None
        """Called when a congested stream has room again."""
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._codec: Layer | None = None
        self._deadline = math.inf
        self._waiter: asyncio.Future[None] | None = None
        self._pieces: Iterator[bytes] = iter(())  # Received, and decoded on demand.
        self._input = bytearray()
        self._output = bytearray()  # Written, and not yet encoded.
        self._unsent = bytearray()  # Encoded, and not yet taken by the kernel.
        self._stalled = False
        with contextlib.suppress(OSError):  # Some systems refuse once the peer has left.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def connect(cls, peer: Address, timeout: float) -> Stream:
        """Dial ``peer``. The stream's deadline is ``timeout`` from now."""
        candidates = socket.getaddrinfo(*peer, type=socket.SOCK_STREAM)
        family, *_, target = min(candidates, key=lambda found: found[0] != socket.AF_INET)
        stream = cls(socket.socket(family), peer)
        stream.allow(timeout)
        try:
            with contextlib.suppress(BlockingIOError):
                stream._socket.connect(target)
            stream._loop.add_writer(stream._socket, stream._wake)
            await stream._wait()
            stream._loop.remove_writer(stream._socket)
            stream._socket.getpeername()  # Raises unless connected.
        except BaseException:
            stream.close()
            raise
        return stream

    def allow(self, seconds: float) -> None:
        """Set the deadline, past which waiting for the peer raises ``TimeoutError``."""
        self._deadline = self._loop.time() + seconds

    async def read_line(self) -> str:
        """Return the next line without its LF or CRLF, one character to a byte."""
        while (end := self._input.find(b"\n", 0, _MAX_LINE)) < 0:
            if len(self._input) >= _MAX_LINE:
                raise ProtocolError("a line is too long")
            await self._fill()
        line = self._input[:end].decode("latin-1")
        del self._input[: end + 1]
        return line.removesuffix("\r")

    async def read(self, size: int) -> bytes:
        while len(self._input) < size:
            await self._fill()
        data = bytes(self._input[:size])
        del self._input[:size]
        return data

    async def read_rest(self) -> bytes:
        with contextlib.suppress(EOFError):
            while True:
                await self._fill()
        return await self.read(len(self._input))

    def write(self, data: bytes) -> None:
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output += data

    @property
    def congested(self) -> bool:
        """Whether so much is waiting to leave that a writer should hold back."""
        return len(self._output) + len(self._unsent) > _MAX_BACKLOG

    async def drain(self) -> None:
        """Wait until the kernel has taken everything written."""
        self._flush()
        while self._unsent:
            await self._wait()

    async def start_tls(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """Shake hands as the server or, given a ``hostname``, as the client."""
        self._begin_upgrade()
        session = Session(context, hostname)
        data = b""
        while True:
            try:
                done, reply = session.handshake(data)
            except TLSError:
                self._send(session.alert())
                raise
            self._send(reply)
            if done:
                break
            data = await self._receive()
        self.tls = session
        self._pieces = self._decode(b"")  # Data may have come behind the handshake.

    def start_compression(self, codec: Layer) -> None:
        self._begin_upgrade()
        self._codec = codec

    def hang_up(self) -> None:
        """End the connection, also if a forked child holds a copy of its descriptor."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._output.clear()
        self._loop.remove_writer(self._socket)
        self.hang_up()
        self._socket.close()

    def _begin_upgrade(self) -> None:
        self._flush()
        self._input.clear()  # Like nsqd, forget whatever was sent ahead of the upgrade.

    async def _fill(self) -> None:
        while (piece := next(self._pieces, None)) is None:
            self._pieces = self._decode(await self._receive())
        self._input += piece

    def _decode(self, data: bytes) -> Iterator[bytes]:
        for piece in self.tls.decode(data) if self.tls else [data]:
            yield from self._codec.decode(piece) if self._codec and piece else [piece]

    async def _receive(self) -> bytes:
        descriptor = self._socket.fileno()
        self._loop.add_reader(descriptor, self._wake)
        try:
            while True:
                await self._wait()  # Even with data at hand, so that one peer cannot hog the loop.
                with contextlib.suppress(BlockingIOError):
                    if data := self._socket.recv(_READ_SIZE):
                        return data
                    raise EOFError
        finally:
            self._loop.remove_reader(descriptor)

    def _flush(self) -> None:
        if not self._output:
            return
        was_congested = self.congested
        data = bytes(self._output)
        self._output.clear()
        try:
            for layer in filter(None, (self._codec, self.tls)):
                data = layer.encode(data)
        except TLSError:
            self.hang_up()
            return
        self._send(data)
        if was_congested and not self.congested:
            self.on_room()

    def _send(self, data: bytes = b"") -> None:
        self._unsent += data
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The reader finds out, after the commands that did arrive.
        if self._unsent and not self._stalled:
            self._stalled = True
            self._loop.add_writer(self._socket, self._send)
        elif self._stalled and not self._unsent:
            self._stalled = False
            self._loop.remove_writer(self._socket)
            self._wake()
            self.on_room()

    async def _wait(self) -> None:
        """Sleep until something has changed, or until the deadline."""
        if self._loop.time() >= self._deadline:
            raise TimeoutError
        self._waiter = self._loop.create_future()
        timer = self._loop.call_at(self._deadline, self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
