"""A connection that publishes: commands out, one reply back for each, in order."""

from __future__ import annotations

import socket

from simplensq.clock import monotonic
from simplensq.errors import AuthError, NSQError, ProtocolError, ServerError, TLSError
from simplensq.net import connection as net
from simplensq.net import sockets
from simplensq.wire import commands, frames, refusals

# Changing a socket's timeout is a system call, so it is set once and deadlines are checked
# this often.
_TICK = 0.05
_READ_SIZE = 448  # Replies are short, and Python allocates fastest below 512 bytes.


class Connection:
    """Once an exchange has failed or been interrupted, the replies are out of step: close it."""

    def __init__(self, transport: net.Connection) -> None:
        self._transport = transport
        self.address = transport.address
        self.closed = False
        self.is_reused = False
        """It has confirmed something, so a sudden end may only mean that it went stale."""
        self.heard_at = monotonic()
        transport.socket.settimeout(_TICK)

    def send(self, command: bytes, deadline: float) -> None:
        transport = self._transport
        data: bytes | memoryview = transport.stream.encode(command)
        while True:
            try:
                if (sent := transport.socket.send(data)) == len(data):
                    return
                data = memoryview(data)[sent:]
            except TimeoutError:
                pass
            except OSError:
                return  # nsqd hangs up on an oversize message. Its reason is there to be read.
            sockets.remaining(deadline)

    def confirm(self, deadline: float) -> None:
        """Wait for the next reply, and raise unless it is OK."""
        transport = self._transport
        reply = transport.stream.reply()
        while reply is None:
            try:
                reply = transport.stream.reply(transport.receive(_READ_SIZE))
            except TimeoutError:
                reply = None
            if reply is None:
                sockets.remaining(deadline)
        if reply.is_error:
            raise refusals.explain(reply.text)
        if reply.text != frames.OK:
            raise ProtocolError(f"it said {reply.text[:40]!r} where nsqd says OK")
        self.is_reused = True
        self.heard_at = monotonic()

    def ask_for_refusal(self, command: bytes, deadline: float) -> NSQError | None:
        """Send a publish without its bodies, and return nsqd's reason if it refuses even that.

        Nothing is published, and the connection cannot be used again.
        """
        self.send(commands.without_bodies(command), deadline)
        self._transport.socket.shutdown(socket.SHUT_WR)
        try:
            self.confirm(deadline)
        except (ServerError, AuthError, TLSError) as refusal:
            return refusal
        return None

    def close(self) -> None:
        self.closed = True
        self._transport.close()
