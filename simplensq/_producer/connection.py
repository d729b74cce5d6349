"""A connection that publishes: commands out, one reply back for each, in order.

Every way to publish waits through :meth:`PubConnection.advance` and :meth:`PubConnection.check`. A
connection makes *progress* when a reply comes or the other side takes bytes, and it is given up
only when it has made none for a while.
"""

from __future__ import annotations

import math
import socket

from simplensq._net.transport import Transport
from simplensq._runtime.clock import monotonic
from simplensq._wire import commands, frames, refusals
from simplensq.errors import AuthError, NSQError, ProtocolError, ServerError, TLSError

TICK = 0.05
"""The most seconds that one read or write blocks. Changing that each time costs a system call."""

_READ_SIZE = 448  # A reply is short, and Python allocates fastest below 512 bytes.
_LONG_READ_SIZE = 4000  # That is a whole number of OKs, which then need no parsing.
_FIRST_BATCH = 1 << 12  # Bytes. That is an eighth of a second at 256 kbit/s.
_BATCH_GROWTH = 4
_SMALL = 512.0  # Bytes that no nsqd is expected to refuse.
_MARGIN = 1.25  # A size is unusual only if it is so much larger than the last unusual one.


class PubConnection:
    """Once an exchange has failed or been interrupted, the replies are out of step: close it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.address = transport.address
        self.closed = False
        self.is_reused = False
        """It has confirmed something, so a sudden end may only mean that it went stale."""
        self.output: bytes | memoryview = b""
        """What the socket has yet to take."""
        self.unconfirmed = 0
        """The commands whose replies are due."""
        self._uncounted = 0
        self.batch_size = _FIRST_BATCH
        """The bytes that it has shown to get confirmed in a small part of the timeout."""
        self.usual_body = self._usual_command = _SMALL
        self.progress_at = monotonic()
        self._waiting_since = self.progress_at
        self._last_wait = 0.0
        transport.socket.settimeout(TICK)

    def start(self, command: bytes, now: float, count: int = 1) -> None:
        """Take a command, or ``count`` of them joined. The output before it must have gone."""
        self.output = self._transport.stream.encode(command)
        if not self.unconfirmed:
            self.progress_at = self._waiting_since = now
        self.unconfirmed += count
        self._uncounted += count

    def take_replies(self) -> int:
        """Return how many commands from ``start`` have been confirmed since the last call."""
        count, self._uncounted = self._uncounted - self.unconfirmed, self.unconfirmed
        return count

    def is_unusual(self, body_size: int, command_size: int) -> bool:
        """Tell whether a command should wait for the replies that are due, and note its sizes.

        nsqd resets a connection to refuse what is too large, which can destroy those replies.
        Its limit on a whole batch is seldom low, so that is not worth a long round trip.
        """
        is_near = self._transport.round_trip < TICK
        if body_size <= self.usual_body and not (is_near and command_size > self._usual_command):
            return False
        if body_size > self.usual_body:
            self.usual_body = body_size * _MARGIN
        self._usual_command = max(self._usual_command, command_size * _MARGIN)
        return True

    def advance(self) -> None:
        """Write if there is output, and else read. Either waits for a tick at most."""
        try:
            if self.output:
                self._write()
            else:
                self._read()
        except TimeoutError:
            pass

    def poll(self) -> None:
        """Read the replies that have come, without waiting."""
        sock = self._transport.socket
        sock.settimeout(0)
        try:
            while self.unconfirmed:
                self._read()
        except BlockingIOError:
            pass
        finally:
            sock.settimeout(TICK)

    def check(self, now: float, patience: float, longest: float) -> None:
        """Raise ``TimeoutError`` if there has been no progress for ``patience`` seconds.

        A connection that is slow gets up to half as long again, within ``longest``. Its bytes may
        still be moving behind a proxy or inside nsqd, where nothing shows that.
        """
        if self._transport.has_sent_more():
            self.progress_at = max(self.progress_at, now - TICK)
        slowness = max(self._last_wait, self.progress_at - self._waiting_since)
        if now >= self.progress_at + min(patience + min(slowness, patience / 2), longest):
            raise TimeoutError

    def exchange(self, command: bytes, now: float, patience: float, deadline: float) -> None:
        """Send a command, and raise unless nsqd has confirmed it by the deadline."""
        self.output, self.unconfirmed = self._transport.stream.encode(command), 1
        self.progress_at = self._waiting_since = now
        try:  # One write and one read are nearly always enough.
            self._write()
            if not self.output:
                self._read()
        except TimeoutError:
            pass
        while self.unconfirmed:
            self.check(now := monotonic(), patience, math.inf)
            if now >= deadline:
                raise TimeoutError
            self.advance()

    def size_batches(self, confirmed_size: int, seconds: float) -> None:
        """Aim for batches that take ``seconds``, given the bytes that were last confirmed."""
        fitting = confirmed_size * min(seconds / (self._last_wait + 1e-9), _BATCH_GROWTH)
        if self._last_wait < seconds:
            self.batch_size = max(self.batch_size, int(fitting))
        elif confirmed_size > self.batch_size / 2:  # A smaller one only shows the round trip.
            self.batch_size = min(self.batch_size, int(fitting))

    def ask_for_refusal(self, command: bytes, deadline: float) -> NSQError | None:
        """Send a publish without its bodies, and return nsqd's reason if it refuses even that.

        Nothing is published, and the connection cannot be used again.
        """
        self.start(commands.without_bodies(command), monotonic())
        self.advance()
        self._transport.socket.shutdown(socket.SHUT_WR)
        try:
            while self.unconfirmed and monotonic() < deadline:
                self.advance()
        except (ServerError, AuthError, TLSError) as refusal:
            return refusal
        return None

    def close(self) -> None:
        self.closed = True
        self._transport.close()

    def _write(self) -> None:
        output = self.output
        try:
            sent = self._transport.send_or_wait(output)
        except TimeoutError:
            raise
        except OSError:  # nsqd hangs up on an oversize message. Its reason can be read.
            sent = len(output)
        self.output = b"" if sent == len(output) else memoryview(output)[sent:]

    def _read(self) -> None:
        transport, due = self._transport, self.unconfirmed
        data = transport.receive(_READ_SIZE if due == 1 else _LONG_READ_SIZE)
        if not self.output and 0 < (count := transport.stream.count_oks(data)) <= due:
            self.unconfirmed, self.is_reused = due - count, True
        else:
            self._parse(data)
            if self.unconfirmed == due:
                return
        self.progress_at = now = monotonic()
        self._last_wait, self._waiting_since = now - self._waiting_since, now

    def _parse(self, data: bytes) -> None:
        while (reply := self._transport.stream.reply(data)) is not None:
            if reply.is_error:
                raise refusals.explain(reply.text)
            if reply.text != frames.OK:
                raise ProtocolError(f"it said {reply.text[:40]!r} where nsqd says OK")
            if self.unconfirmed <= bool(self.output):
                raise ProtocolError("it said OK to a command that had not been sent yet")
            self.unconfirmed, self.is_reused, data = self.unconfirmed - 1, True, b""
