"""The select loop that runs one subscription, on a thread of its own."""

from __future__ import annotations

import math
from queue import SimpleQueue
from time import monotonic

from simplensq.consuming import flow
from simplensq.consuming.answers import Desk, Ledger, Outbox
from simplensq.consuming.appetite import Appetite
from simplensq.consuming.inbox import Inbox, Lot, Seat
from simplensq.consuming.link import Link, Target
from simplensq.consuming.links import Links
from simplensq.consuming.mailbox import Mailbox
from simplensq.consuming.options import Options
from simplensq.consuming.roster import Roster
from simplensq.consuming.usher import Usher
from simplensq.consuming.watches import StartWatch
from simplensq.errors import NSQError
from simplensq.logs import log
from simplensq.net.connection import Connection
from simplensq.net.dialer import Dialer
from simplensq.threads import Task

_ANSWER_TICK = 0.02  # Answering wakes nobody; while answers are due, the pump looks this often.
_SWEEP_TICK = 0.125  # For touches, timeouts and heartbeats, none of which is under a second.
_SHELF_LIFE = 1.0  # How long a message may wait in the inbox before all of it goes back.


class Pump:
    """Each turn collects answers, reads, plans RDY, writes, and wakes the loops that can go on.

    Other threads may use ``mailbox``, ``started``, ``task``, ``crash`` and the two flags.
    """

    def __init__(
        self, dialer: Dialer, options: Options, inbox: Inbox, ledger: Ledger, desk: Desk
    ) -> None:
        self._dialer = dialer
        self._options = options
        self._inbox = inbox
        self._ledger = ledger
        self._desk = desk
        self._turned_at = self._sweep_at = now = monotonic()
        self.mailbox = Mailbox()
        self.links = Links(self.mailbox, self._lose)
        self.roster = Roster(dialer, options, self.mailbox, self._join)
        self._appetite = Appetite(options, inbox)
        self._usher = Usher(options, inbox, self._appetite, self.roster, dialer.settings.timeout)
        self._start: StartWatch | None = StartWatch(self.roster, dialer.settings.timeout, now)
        self.started: SimpleQueue[Exception | None] = SimpleQueue()
        self.closing = False
        self.retiring = False
        """Close as soon as the user has answered everything."""
        self.crash: NSQError | None = None
        self.task = Task("pump", self._run)

    def collect(self) -> None:
        """Turn the answers given so far into commands."""
        now, successes = monotonic(), 0
        failures: list[str] = []
        for link in self.links.all:
            successes += link.flight.collect(now, failures)
        if (successes or failures) and self._appetite.throttle.record(now, successes, failures):
            pause = self._appetite.throttle.resumes_at - now
            log.warning("messages keep failing, so fetching pauses for %.1f s", pause)
            self._give_back()

    def drop(self) -> None:
        """In a forked child: close the descriptors that no connection will."""
        self.links.drop()
        self.mailbox.drop()

    def _run(self) -> None:
        try:
            due = -math.inf
            while not self.closing:
                due = self._turn(self.links.wait(due))
            self.roster.close()
            self._inbox.take_back()
            self.links.hang_up(monotonic() + self._dialer.settings.timeout * 0.9)
        except Exception as error:  # Out of memory or of threads. The loop must not hang.
            log.exception("the subscription failed")
            self.crash = NSQError(f"the subscription failed: {error!r}")
            self.crash.__cause__ = error
        finally:
            self.closing = True
            self.roster.close()
            self.links.close()
            self.mailbox.close()
            self.started.put(self.crash)
            for seat in list(self._inbox.seats):
                seat.wake(self.crash or False)

    def _turn(self, readable: list[Link]) -> float:
        """Do all that can be done; return when to come back if nothing happens before."""
        now, links, inbox = monotonic(), self.links, self._inbox
        was_stopped = now - self._turned_at > links.msg_timeout / 2
        if was_stopped or (readable and now < self._appetite.fasts_until):
            self._fast(now)
        self._turned_at = now
        self.collect()
        if readable:
            self._receive(readable, now)
        seats = list(inbox.seats)
        if now >= self._sweep_at:
            self._sweep(now, seats)
        if now >= self.roster.due:
            self.roster.tick(now)
        inbox.recount()
        if inbox.lots and (now >= inbox.lots[0].use_by or not inbox.open):
            self._give_back()

        in_flight = links.count_in_flight()
        demand = self._appetite.demand(now, seats, in_flight, links.round_trip)
        due = flow.plan(links.lanes, now, demand)
        links.write(now)

        if self._start:
            due = min(due, self._watch_start(self._start, now))
        else:
            due = min(due, self._usher.attend(now, seats, links.all))
        if in_flight:
            due = min(due, now + _ANSWER_TICK)
        elif self.retiring:
            self.closing = True
        return min(due, self._sweep_at, self.roster.due)

    def _receive(self, readable: list[Link], now: float) -> None:
        links, appetite = self.links, self._appetite
        use_by = now + min(_SHELF_LIFE, links.msg_timeout / 3)
        in_flight = links.count_in_flight()
        self._inbox.recount()
        for link in readable:
            for parcel, size_each in links.read(link, now):
                if parcel.is_stale:
                    self._fast(now)
                # RDY is only a request: timeouts, and slots moved between nodes, can overshoot.
                if len(parcel.unread) > (room := appetite.room(now, in_flight)):
                    link.flight.give_back(parcel, parcel.withdraw(keep=room))
                if parcel.unread:
                    in_flight += len(parcel.unread)
                    appetite.fetched(now, size_each)
                    self._inbox.add(Lot(parcel, use_by, size_each))

    def _fast(self, now: float) -> None:
        """Give back all that is here or on its way: after a standstill, it may have timed out."""
        self._appetite.fasts_until = now + 0.05 + 2 * self.links.round_trip
        self._give_back()

    def _sweep(self, now: float, seats: list[Seat]) -> None:
        self._sweep_at = now + _SWEEP_TICK
        self.links.check_pulses(now)
        for link in self.links.all:
            link.flight.expire(now)
        if self._options.auto_touch:
            for message in (message for seat in seats for message in seat.work):
                if carrier := self.links.carrying(message._parcel):
                    carrier.flight.keep_alive(message, now)

    def _give_back(self) -> None:
        for parcel, messages in self._inbox.take_back():
            if link := self.links.carrying(parcel):
                link.flight.give_back(parcel, messages)

    def _watch_start(self, watch: StartWatch, now: float) -> float:
        if not (verdict := watch.verdict(now)):
            return watch.due
        self._start = None
        self.started.put(verdict if isinstance(verdict, Exception) else None)
        return now

    def _join(self, target: Target, connection: Connection) -> None:
        outbox = Outbox(
            self._ledger, self._desk, str(target.address), target.topic, self._options.channel
        )
        heartbeat = self._dialer.settings.heartbeat_interval
        self.links.add(Link(target, connection, outbox, heartbeat, monotonic()))

    def _lose(self, link: Link, error: Exception) -> None:
        self._inbox.take_back(link.flight.outbox)
        address = link.target.address
        if not self.closing:
            self.roster.lost(link.target, error, monotonic())
        elif link.close_confirmed:
            self._dialer.events.emit("closed", address)
        else:
            self._dialer.events.emit("disconnected", address, self._dialer.diagnose(address, error))
