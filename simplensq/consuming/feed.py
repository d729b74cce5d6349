"""The user's handle on a pump: starting it, waking it, reading its state and ending it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from simplensq import process, threads
from simplensq.consuming.answers import Desk, Ledger
from simplensq.consuming.dedupe import Dedupe
from simplensq.consuming.inbox import Inbox
from simplensq.consuming.options import Options
from simplensq.consuming.pump import Pump
from simplensq.errors import NSQError
from simplensq.net.dialer import Dialer


class NodeStats(NamedTuple):
    """The state of a subscription's connection for one topic on one node."""

    address: str
    topic: str
    state: str
    """``connecting``, ``connected``, ``waiting`` (to dial again), ``given up`` or ``closed``."""
    in_flight: int
    error: NSQError | None
    """Why it is not connected."""


class Stats(NamedTuple):
    """A subscription's counts."""

    received: int
    """Messages that the loop has taken."""
    finished: int
    requeued: int
    """By the user. Prefetch that went back is not counted."""
    late: int
    """Answers that came after the message's timeout or the end of its connection."""
    in_flight: int
    """Messages that nsqd awaits an answer to, prefetched ones included."""
    prefetched: int
    nodes: tuple[NodeStats, ...]


class Feed:
    """Outlives its pump across a fork: a child that goes on reading gets a pump of its own."""

    def __init__(
        self,
        dialer: Dialer,
        options: Options,
        ledger: Ledger,
        publish: Callable[[str, bytes], None],
    ) -> None:
        self._dialer = dialer
        self._options = options
        self.ledger = ledger
        self.dedupe = Dedupe(options.dedupe_key) if options.dedupe_key else None
        dead_letter = options.dead_letter
        self._desk = Desk(
            options.max_attempts,
            (lambda m: publish(dead_letter, m.body))
            if isinstance(dead_letter, str)
            else dead_letter,
            self.dedupe.finished if self.dedupe else None,
        )
        self._pump: Pump | None = None
        self._starting = threading.RLock()
        self.inbox = Inbox(self._summon)
        process.reset_after_fork(self)
        process.close_at_exit(self)

    def after_fork(self) -> None:
        if self._pump:
            self._pump.drop()
        self._pump, self._starting = None, threading.RLock()
        self.inbox.take_back()

    def open(self) -> None:
        """Return once subscribed."""
        try:
            if error := threads.wait_for(self._ensure_pump().started):
                raise error
        except BaseException:
            self.begin_close()
            self._join(0.1)  # A frozen node must not make the call overrun its deadline.
            raise

    def pause(self, paused: bool) -> None:
        self.inbox.paused = paused
        self._announce()

    def stop(self) -> None:
        self.inbox.stopped = True
        self._announce()

    def retire(self) -> None:
        """Stop, and close once the user has answered everything."""
        if pump := self._pump:
            pump.retiring = True
        self.stop()

    def begin_close(self) -> None:
        if pump := self._pump:
            pump.closing = True
            pump.task.start()  # In case an interrupt came before it could.
        self.stop()

    def close(self) -> None:
        self.begin_close()
        self._join(self._dialer.settings.timeout)

    def stats(self) -> Stats:
        if (pump := self._pump) and not pump.task.is_current():
            reply: SimpleQueue[Stats] = SimpleQueue()
            if pump.mailbox.post(lambda: reply.put(self._read_stats(collect=True))):
                with suppress(Empty):
                    return threads.wait_for(reply, monotonic() + self._dialer.settings.timeout)
        return self._read_stats(collect=False)

    def _read_stats(self, collect: bool) -> Stats:
        nodes: tuple[NodeStats, ...] = ()
        if pump := self._pump:
            if collect:
                pump.collect()
                self.inbox.recount()
            counts = {link.target: len(link.flight.parcels) for link in pump.links.all}
            nodes = tuple(
                NodeStats(str(t.address), t.topic, entry.state, counts.get(t, 0), entry.error)
                for t, entry in pump.roster.entries.copy().items()
            )
        inbox, desk = self.inbox, self._desk
        in_flight = sum(node.in_flight for node in nodes)
        return Stats(
            inbox.taken,
            desk.finished,
            desk.requeued,
            desk.late,
            in_flight,
            inbox.count,
            nodes,
        )

    def _ensure_pump(self) -> Pump:
        if self._pump is None:
            with self._starting:
                self._pump = self._pump or Pump(
                    self._dialer, self._options, self.inbox, self.ledger, self._desk
                )
        self._pump.task.start()
        return self._pump

    def _summon(self) -> bool:
        """Tell the pump that a loop is waiting. Return False if it need not."""
        if self.inbox.stopped and (self._pump is None or self._pump.closing):
            return False
        pump = self._ensure_pump()
        if pump.crash:
            raise pump.crash
        return pump.mailbox.post()

    def _announce(self) -> None:
        self.inbox.gate()
        if pump := self._pump:
            pump.mailbox.post()

    def _join(self, timeout: float) -> None:
        if pump := self._pump:
            pump.task.join(timeout)
