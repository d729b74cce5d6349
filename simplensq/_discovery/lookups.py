"""Asking nsqlookupd and DNS in the background, so that no server can hold up the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from simplensq._discovery.listing import Listing, Lookupd, find_lookupds
from simplensq._hints import Text
from simplensq._net import addresses
from simplensq._net.dialer import Dialer
from simplensq._net.resolver import may_be_several
from simplensq._runtime import tasks
from simplensq._runtime.clock import monotonic
from simplensq.errors import ConnectError, NSQError, ServerError

if TYPE_CHECKING:
    from simplensq._http.servers import LookupdAdmin

Question = Callable[["LookupdAdmin"], Listing]


class NsqdNames:
    """Those of a client's nsqd addresses that may stand for several nodes."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._task: tasks.Task | None = None
        self.addresses = list(filter(may_be_several, dialer.settings.nsqds))

    def refresh(self, then: Callable[[], object]) -> None:
        """Start to resolve them again, unless that is going on."""
        if self.addresses and not (self._task and self._task.is_alive()):
            with suppress(RuntimeError):  # With no thread to spare, the next poll tries again.
                self._task = tasks.spawn("resolver", self._resolve, then)

    def _resolve(self, then: Callable[[], object]) -> None:
        self._dialer.resolver.refresh(self.addresses, monotonic() + self._dialer.settings.timeout)
        then()


class _Source:
    """One lookupd. ``latest`` is replaced whole, so any thread may read it."""

    def __init__(self, lookupd: Lookupd, admin: LookupdAdmin) -> None:
        self.admin = admin
        self.given = addresses.of_url(lookupd.url)
        """The address in the URL, which may be a name that other sources have too."""
        self.busy_until = -math.inf
        self.latest: tuple[float, Listing | NSQError | None] = (-math.inf, None)
        """When it was asked, and the outcome."""


class Lookups:
    """The latest answer of each lookupd. ``on_outcome`` is called after each answer or failure.

    :param may_block: If no thread can be started, ask on the caller's.
    """

    def __init__(
        self, dialer: Dialer, on_outcome: Callable[[], object], may_block: bool = False
    ) -> None:
        self._servers = dialer.settings.servers
        self._timeout = dialer.settings.timeout
        self._events = dialer.events
        self._resolver = dialer.resolver
        self._on_outcome = on_outcome
        self._spawn = tasks.spawn_or_call if may_block else tasks.spawn
        self._known: dict[Lookupd, _Source] = {}
        self._sources: list[_Source] = []
        self._update_sources()

    def _update_sources(self) -> None:
        """Have one source for each server that the URLs stand for."""
        sources = {
            each: self._known.get(each)
            or self._known.setdefault(each, _Source(each, each.admin(self._servers, self._timeout)))
            for each in find_lookupds(self._servers, self._resolver)
        }
        for gone in self._known.copy().keys() - sources.keys():
            self._known.pop(gone, None)
        self._sources = list(sources.values())

    def ask(self, question: Question, since: float = math.inf) -> None:
        """Ask each lookupd on a thread of its own, unless it is busy or was asked ``since``."""
        now = monotonic()
        for source in self._sources:
            if source.busy_until < now and source.latest[0] < since:
                source.busy_until = now + 2 * self._timeout
                try:
                    self._spawn("lookup", self._ask, source, question, now)
                except RuntimeError as error:
                    self._record(source, now, ConnectError(f"lookupd {source.admin.url}: {error}"))

    def answers(self, since: float = -math.inf) -> list[Listing]:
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
        all_failed = all(isinstance(outcome, NSQError) for outcome in waiting)
        return not waiting or (all_failed and bool(self.answers(since)))

    def _ask(self, source: _Source, question: Question, asked_at: float) -> None:
        outcome: Listing | NSQError
        try:
            self._resolver.refresh([source.given], asked_at + self._timeout)
            sources = self._sources
            self._update_sources()
            if self._sources != sources:
                self.ask(question, since=asked_at)
                if source not in self._sources:
                    self._on_outcome()
                    return
            outcome = question(source.admin)
        except ServerError as error:  # A proxy answers so while lookupd restarts or is busy.
            is_passing = error.status is not None and (error.status >= 500 or error.status == 429)
            outcome = ConnectError(Text(error)) if is_passing else error
        except NSQError as error:
            outcome = error
        except Exception as error:  # The process is short of memory, for example.
            outcome = ConnectError(f"lookupd {source.admin.url}: {error!r}")
        self._record(source, asked_at, outcome)

    def _record(self, source: _Source, asked_at: float, outcome: Listing | NSQError) -> None:
        url, earlier = source.admin.url, source.latest[1]
        # The outcome is stored first, as a log handler that publishes may be waiting for it.
        source.latest = (asked_at, outcome)
        source.busy_until = -math.inf
        self._on_outcome()
        if not isinstance(outcome, NSQError):
            self._events.note_recovery(url)
        elif isinstance(earlier, NSQError):  # There is one event for each outage.
            self._events.note_failure(url, outcome)
        else:
            self._events.emit("error", url, outcome)
