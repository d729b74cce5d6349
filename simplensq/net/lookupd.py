"""Asking several nsqlookupd the same question, so that none can hold up the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeVar

from simplensq import threads
from simplensq.errors import ConnectError, NSQError
from simplensq.net import addresses
from simplensq.net.addresses import Address
from simplensq.net.dialer import Dialer
from simplensq.settings import Settings

if TYPE_CHECKING:
    from simplensq.admin import LookupdAdmin, Producer

_T = TypeVar("_T")


def reachable(producer: Producer, settings: Settings) -> Address:
    """Return where to connect to a node that lookupd lists."""
    advertised = addresses.tcp(producer.tcp_address)
    return settings.address_map.get(advertised, advertised)


class _Source(Generic[_T]):
    """One lookupd. ``latest`` is replaced whole, so any thread may read it."""

    def __init__(self, admin: LookupdAdmin) -> None:
        self.admin = admin
        self.busy_until = -math.inf
        self.latest: tuple[float, _T | NSQError | None] = (-math.inf, None)  # Asked at; outcome.


class Lookups(Generic[_T]):
    """The latest answer of each lookupd. ``on_outcome`` is called after each answer or failure."""

    def __init__(self, dialer: Dialer, on_outcome: Callable[[], object]) -> None:
        settings = dialer.settings
        self._timeout = settings.timeout
        self._events = dialer.events
        self._on_outcome = on_outcome
        self._sources: list[_Source[_T]] = []
        for url in settings.lookupds:
            from simplensq.admin import LookupdAdmin  # Slow to import, and often not needed.

            self._sources.append(_Source(LookupdAdmin(url, timeout=settings.timeout)))

    def ask(self, question: Callable[[LookupdAdmin], _T], since: float = math.inf) -> None:
        """Ask each lookupd on a thread of its own, unless it is busy or was asked ``since``."""
        now = monotonic()
        for source in self._sources:
            if source.busy_until < now and source.latest[0] < since:
                source.busy_until = now + 2 * self._timeout
                try:
                    threads.spawn("lookup", self._ask, source, question, now)
                except RuntimeError as error:
                    self._record(source, now, ConnectError(f"lookupd {source.admin.url}: {error}"))

    def answers(self, since: float = -math.inf) -> list[_T]:
        """Return the good answers to questions asked from ``since`` on."""
        return [
            outcome
            for asked_at, outcome in (source.latest for source in self._sources)
            if asked_at >= since and outcome is not None and not isinstance(outcome, NSQError)
        ]

    def errors(self) -> list[NSQError]:
        """Return why each lookupd that failed its latest question did."""
        outcomes = (source.latest[1] for source in self._sources)
        return [outcome for outcome in outcomes if isinstance(outcome, NSQError)]

    def is_busy(self) -> bool:
        """Tell whether any question is still open."""
        now = monotonic()
        return any(source.busy_until >= now for source in self._sources)

    def settled(self, since: float) -> bool:
        """Tell whether every lookupd has answered or failed a question asked from ``since`` on.

        One that failed last time is not waited for, once another has answered.
        """
        waiting = [source.latest[1] for source in self._sources if source.latest[0] < since]
        all_sick = all(isinstance(outcome, NSQError) for outcome in waiting)
        return not waiting or (all_sick and bool(self.answers(since)))

    def _ask(
        self, source: _Source[_T], question: Callable[[LookupdAdmin], _T], asked_at: float
    ) -> None:
        outcome: _T | NSQError
        try:
            outcome = question(source.admin)
        except NSQError as error:
            outcome = error
        except Exception as error:  # The process is short of memory, for example.
            outcome = ConnectError(f"lookupd {source.admin.url}: {error!r}")
        self._record(source, asked_at, outcome)

    def _record(self, source: _Source[_T], asked_at: float, outcome: _T | NSQError) -> None:
        url = source.admin.url
        if not isinstance(outcome, NSQError):
            self._events.note_recovery(url)
        elif isinstance(source.latest[1], NSQError):  # There is one event for each outage.
            self._events.note_failure(url, outcome)
        else:
            self._events.emit("error", url, outcome)
        source.latest = (asked_at, outcome)
        source.busy_until = -math.inf
        self._on_outcome()
