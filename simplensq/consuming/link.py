"""One subscribed connection, driven without blocking by the pump."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from simplensq.consuming.answers import Outbox
from simplensq.consuming.flight import Flight
from simplensq.consuming.flow import Lane
from simplensq.consuming.message import Parcel
from simplensq.errors import ProtocolError
from simplensq.net.addresses import Address
from simplensq.net.connection import Connection
from simplensq.wire import commands, frames, refusals

# Enough to spread the cost of a turn, and few enough for their FINs to keep nsqd busy.
_MESSAGES_PER_READ = 500
_MIN_READ = 1 << 17
_HARMLESS = (b"E_FIN_FAILED", b"E_REQ_FAILED", b"E_TOUCH_FAILED")


class Target(NamedTuple):
    """What one connection is for."""

    address: Address
    topic: str


class Link:
    """Its methods raise one of ``dialer.FAILURES`` when the connection has failed."""

    def __init__(
        self, target: Target, connection: Connection, outbox: Outbox, heartbeat: float, now: float
    ) -> None:
        connection.socket.setblocking(False)
        self.target = target
        self.connection = connection
        self.flight = Flight(outbox, connection.terms)
        self.lane = Lane(connection.terms.max_rdy, connection.round_trip)
        self.heard_at = now
        self.close_confirmed = False
        self.output_ended = False
        self.unwritten = bytearray()
        self._heartbeat = heartbeat
        self._spoke_at = now
        self._reply_due = math.inf
        self._sent_rdy = 0
        self._read_size = _MIN_READ

    def read(self, now: float, scratch: memoryview) -> Iterator[tuple[Parcel, float]]:
        """Read once; yield the parcels that came, each with the mean size of its bodies."""
        try:
            data = self.connection.receive_through(scratch[: self._read_size])
        except BlockingIOError:
            return
        self.heard_at, self._reply_due = now, math.inf
        for lot in self.connection.stream.frames(data):
            for reply in lot.replies:
                self._take(reply)
            if lot.ids:
                created, _ = frames.read_stamp(lot.stamps[-1])
                self.lane.arrived(now, len(lot.ids), lag=now - created / 1e9)
                size_each = lot.size / len(lot.ids)
                self._read_size = max(_MIN_READ, int(size_each * _MESSAGES_PER_READ))
                yield self.flight.admit(lot, now), size_each

    def say(self, command: bytes) -> None:
        self.flight.output.append(command)

    def ping(self, deadline: float) -> None:
        """Make nsqd speak, and count it as lost if it has not by the deadline."""
        self.say(commands.PING)
        self._reply_due = deadline

    def check_pulse(self, now: float) -> None:
        if now > min(self.heard_at + 1.75 * self._heartbeat, self._reply_due):
            raise TimeoutError
        # Heartbeats can be stuck behind a backlog, so do not only answer them.
        if now > self._spoke_at + 1.25 * self._heartbeat:
            self.say(commands.NOP)

    def write(self, now: float) -> None:
        """Write as much as the socket takes. RDY goes first, as it allows for the answers."""
        output = self.flight.output
        if self.lane.rdy != self._sent_rdy:
            self._sent_rdy = self.lane.rdy
            output.insert(0, commands.rdy(self._sent_rdy))
        if output and not self.output_ended:
            self.unwritten += self.connection.stream.encode(b"".join(output))
            self._spoke_at = now
            output.clear()
        if self.unwritten:
            try:
                del self.unwritten[: self.connection.socket.send(self.unwritten)]
            except BlockingIOError:
                return

    def end_output(self) -> None:
        """Say no more, so that nsqd closes its end once it has read everything."""
        self.output_ended = True
        with suppress(OSError):
            self.connection.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.connection.close()
        self.flight.abandon()

    def _take(self, reply: frames.Reply) -> None:
        if reply.is_error and reply.text.startswith(_HARMLESS):
            self.flight.refused(reply.text)
        elif reply.is_error:
            raise refusals.explain(reply.text)
        elif reply.text == frames.HEARTBEAT:
            self.say(commands.NOP)
        elif reply.text == frames.CLOSE_WAIT:
            self.close_confirmed = True
        else:
            raise ProtocolError(f"it said {reply.text[:40]!r}, which answers nothing")
