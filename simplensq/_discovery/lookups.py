"""Asking several nsqlookupd the same question, so that none can hold up the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from simplensq._hints import Text
from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._net.dialer import Dialer
from simplensq._runtime import lazy, tasks
from simplensq._runtime.clock import monotonic
from simplensq._settings import Settings
from simplensq.errors import ConnectError, NSQError, ServerError

if TYPE_CHECKING:
    from simplensq.admin import LookupdAdmin, Producer

_T = TypeVar("_T")


def reachable(producer: Producer, settings: Settings) -> Address:
    """Return where to connect to a node that lookupd lists."""
    advertised = addresses.tcp(producer.tcp_address)
    return settings.address_map.get(advertised, advertised)


class _Source(Generic[_T]):
    """One lookupd. ``latest`` is replaced whole, so any thread may read it."""

    def __init__(self, admin: LookupdAdmin, given: Address) -> None:
        self.admin = admin
        self.given = given
        """The address in the URL, which may be a name that other sources have too."""
        self.busy_until = -math.inf
        self.latest: tuple[float, _T | NSQError | None] = (-math.inf, None)  # Asked at; outcome.


class Lookups(Generic[_T]):
    """The latest answer of each lookupd. ``on_outcome`` is called after each answer or failure.

    :param may_block: If no thread can be started, ask on the caller's.
    """

    def __init__(
        self, dialer: Dialer, on_outcome: Callable[[], object], may_block: bool = False
    ) -> None:
        self._settings = settings = dialer.settings
        self._timeout = settings.timeout
        self._events = dialer.events
        self._resolver = dialer.resolver
        self._on_outcome = on_outcome
        self._spawn = tasks.spawn_or_call if may_block else tasks.spawn
        self._known: dict[tuple[str, Address], _Source[_T]] = {}
        self._sources: list[_Source[_T]] = []
        self._update_sources()

    def _update_sources(self) -> None:
        """Have one source for each server that the URLs stand for."""
        sources = {}
        for url in self._settings.lookupds:
            given = addresses.of_url(url)
            for member in self._resolver.members(given):
                source = self._known.get((url, member))
                if source is None:
                    admin = self._make_admin(url, member)
                    source = self._known.setdefault((url, member), _Source(admin, given))
                sources[url, member] = source
        for key in self._known.copy().keys() - sources.keys():
            self._known.pop(key, None)
        self._sources = list(sources.values())

    def _make_admin(self, url: str, member: Address) -> LookupdAdmin:
        lazy.import_module("simplensq.admin")
        from simplensq.admin._servers import LookupdAdmin, make_admin

        tls, token = self._settings.lookupd_tls, self._settings.lookupd_token
        return make_admin(LookupdAdmin, url, member.host, self._timeout, tls, token)

    def ask(self, question: Callable[[LookupdAdmin], _T], since: float = math.inf) -> None:
        """Ask each lookupd on a thread of its own, unless it is busy or was asked ``since``."""
        now = monotonic()
        for source in self._sources:
            if source.busy_until < now and source.latest[0] < since:
                source.busy_until = now + 2 * self._timeout
                try:
                    self._spawn("lookup", self._ask, source, question, now)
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
        all_failed = all(isinstance(outcome, NSQError) for outcome in waiting)
        return not waiting or (all_failed and bool(self.answers(since)))

    def _ask(
        self, source: _Source[_T], question: Callable[[LookupdAdmin], _T], asked_at: float
    ) -> None:
        outcome: _T | NSQError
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

    def _record(self, source: _Source[_T], asked_at: float, outcome: _T | NSQError) -> None:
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
