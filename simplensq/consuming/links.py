"""The select loop's sockets: reading, writing and closing all of a subscription's links."""

from __future__ import annotations

import math
import selectors
from collections.abc import Callable, Iterator
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic

from simplensq.consuming.answers import Outbox
from simplensq.consuming.flow import Lane
from simplensq.consuming.link import Link
from simplensq.consuming.mailbox import Mailbox
from simplensq.consuming.message import Parcel
from simplensq.net.dialer import FAILURES
from simplensq.wire import commands

_MAX_READ = 1 << 20
_STRAGGLER_WAIT = 0.03


class Links:
    """A link that fails is closed and removed, and then reported to ``on_loss``."""

    def __init__(self, mailbox: Mailbox, on_loss: Callable[[Link, Exception], None]) -> None:
        self._mailbox = mailbox
        self._on_loss = on_loss
        self._selector = selectors.DefaultSelector()
        self._selector.register(mailbox.socket, EVENT_READ)
        self._by_outbox: dict[Outbox, Link] = {}
        self._scratch = memoryview(bytearray(_MAX_READ))
        self._blocked: set[Link] = set()
        # Replaced whole, so that a link can be dropped in mid-iteration.
        self.all: list[Link] = []
        self.lanes: list[Lane] = []
        self.round_trip = 0.0
        self.msg_timeout = math.inf

    def add(self, link: Link) -> None:
        self._selector.register(link.connection.socket, EVENT_READ, link)
        self._by_outbox[link.flight.outbox] = link
        self._index()

    def carrying(self, parcel: Parcel) -> Link | None:
        return self._by_outbox.get(parcel.outbox)

    def count_in_flight(self) -> int:
        total = 0
        for link in self.all:
            link.lane.in_flight = count = len(link.flight.parcels)
            total += count
        return total

    def wait(self, until: float) -> list[Link]:
        """Sleep until something happens; serve the mailbox; return the links with data."""
        readable = []
        for key, events in self._selector.select(max(until - monotonic(), 0)):
            if key.data is None:
                self._mailbox.serve()
            elif events & EVENT_READ:
                readable.append(key.data)
        return readable

    def read(self, link: Link, now: float) -> Iterator[tuple[Parcel, float]]:
        try:
            yield from link.read(now, self._scratch)
        except FAILURES as error:
            self._lose(link, error)

    def check_pulses(self, now: float) -> None:
        for link in self.all:
            try:
                link.check_pulse(now)
            except FAILURES as error:
                self._lose(link, error)

    def write(self, now: float) -> None:
        for link in self.all:
            try:
                link.write(now)
            except FAILURES as error:
                self._lose(link, error)
                continue
            if bool(link.unwritten) != (link in self._blocked):
                self._blocked ^= {link}
                events = EVENT_READ | EVENT_WRITE if link.unwritten else EVENT_READ
                self._selector.modify(link.connection.socket, events, link)

    def hang_up(self, deadline: float) -> None:
        """Close every link so that no answer is lost and no message left to time out.

        1. Send RDY 0, the answers, a requeue for everything else, and CLS.
        2. Requeue what arrives until nsqd confirms. A busy nsqd can send one more message
           even after that, so if any was asked for, wait longer the slower it has been.
        3. Half-close, and read to the end. Closing with data unread would reset the
           connection and throw away what nsqd has not yet read.
        """
        now = began = monotonic()
        busy = any(lane.credit and (lane.wide or lane.has_delivered) for lane in self.lanes)
        for link in self.all:
            link.lane.rdy = 0
            link.flight.release_all(now)
            link.say(commands.CLS)
        ready_at: dict[Link, float] = {}
        while self.all and now < deadline:
            self.write(now)
            for link in self.all:
                if link.close_confirmed and not link.unwritten:
                    pause = min(_STRAGGLER_WAIT + 2 * (now - began), 0.5) if busy else 0
                    if now >= ready_at.setdefault(link, now + pause):
                        ready_at[link] = math.inf
                        link.end_output()
            readable = self.wait(min([deadline, *(t for t in ready_at.values() if t > now)]))
            now = monotonic()
            for link in readable:
                for _ in self.read(link, now):
                    link.flight.release_all(now)

    def close(self) -> None:
        for link in self.all:
            self._lose(link, TimeoutError())
        self.drop()
        self._scratch.release()

    def drop(self) -> None:
        """Close the selector, and change nothing in it: a forked child shares it."""
        with suppress(OSError):
            self._selector.close()

    def _lose(self, link: Link, error: Exception) -> None:
        self._selector.unregister(link.connection.socket)
        del self._by_outbox[link.flight.outbox]
        self._blocked.discard(link)
        self._index()
        link.close()
        self._on_loss(link, error)

    def _index(self) -> None:
        self.all = list(self._by_outbox.values())
        self.lanes = [link.lane for link in self.all]
        connections = [link.connection for link in self.all]
        self.round_trip = min(max((c.round_trip for c in connections), default=0), 0.2)
        self.msg_timeout = min((c.terms.msg_timeout for c in connections), default=math.inf)
