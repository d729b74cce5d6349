"""Which connections a subscription should have, and getting them: discovery and redialling.

It runs on the pump. Dials and lookups have threads of their own and report by the mailbox.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Literal

from simplensq import threads
from simplensq.backoff import jittered
from simplensq.consuming.link import Target
from simplensq.consuming.lookup import Listing, Lookup
from simplensq.consuming.mailbox import Mailbox
from simplensq.consuming.options import Options
from simplensq.errors import ConnectError, NSQError, ServerError
from simplensq.net.connection import Connection
from simplensq.net.dialer import Dialer, combine, is_outage
from simplensq.net.discovery import Discovery

State = Literal["connecting", "connected", "waiting", "given up", "closed"]

_QUICKEST_POLL = 0.1  # Also the time that nsqd gets to tell lookupd of a deleted topic.
_VACANT_POLL = 1.0
_ALL_NODES_POLL = 5.0  # Publishers find a new node too, and use it at once.
_STABLE = 1.0  # A connection that lasted this long starts the backoff afresh.


class Entry:
    def __init__(self, direct: bool) -> None:
        self.direct = direct
        self.state: State = "waiting"
        self.error: NSQError | None = None
        self.failures = 0
        self.retry_at = -math.inf
        self.connected_at = self.failed_at = -math.inf
        self.trusted_from = -math.inf
        """Lookups made earlier may list a topic that has been deleted since."""


class Roster:
    def __init__(
        self,
        dialer: Dialer,
        options: Options,
        mailbox: Mailbox,
        on_connect: Callable[[Target, Connection], None],
    ) -> None:
        self._dialer = dialer
        self._settings = settings = dialer.settings
        self._options = options
        self._mailbox = mailbox
        self._on_connect = on_connect
        lookup = Lookup(settings, options)
        self.discovery = Discovery(dialer, lookup, partial(mailbox.post, self._revisit))
        self.entries = {
            Target(address, topic): Entry(direct=True)
            for address in settings.nsqds
            for topic in options.topics.names
        }
        self.joined: set[Target] = set()
        """Every target that has ever been connected."""
        self.failure: NSQError | None = None
        """Why some topic cannot be read from any node, and waiting will not help."""
        self.due = -math.inf
        self._poll_at = -math.inf if settings.lookupds else math.inf
        self._disturbed_at = monotonic()
        self._closed = False

    def tick(self, now: float) -> None:
        """Start the dials and the lookups that are due."""
        for listing in self.discovery.answers():
            for target in listing.targets - self.entries.keys():
                self.entries[target] = Entry(direct=False)
        self.due = math.inf
        for target, entry in list(self.entries.items()):
            if entry.state in ("connecting", "connected"):
                continue
            wanted = entry.direct or self._is_listed(target, entry)
            if wanted is False:
                del self.entries[target]
            elif wanted and now >= entry.retry_at:
                entry.state = "connecting"
                threads.spawn("dial", self._dial, target)
            elif wanted:
                self.due = min(self.due, entry.retry_at)
        if now >= self._poll_at:
            self.discovery.refresh()
            self._poll_at = now + jittered(self._poll_interval(now))
        self.due = min(self.due, self._poll_at)
        self.failure = self._find_failure()

    def lost(self, target: Target, cause: Exception, now: float) -> None:
        error = self._dialer.diagnose(target.address, cause)
        self._dialer.events.emit("disconnected", target.address, error)
        entry = self.entries[target]
        if now > entry.connected_at + _STABLE:
            entry.failures = 0
        entry.trusted_from = self._disturbed_at = now + _QUICKEST_POLL
        if self._settings.lookupds:
            self._poll_at = min(self._poll_at, entry.trusted_from)
        self._failed(entry, error, now)

    def hurry(self, now: float) -> None:
        """Look up, and dial what is waiting, now."""
        self.due = now
        if self._settings.lookupds:
            self._poll_at = self._disturbed_at = now
        for entry in self.entries.values():
            if entry.state == "waiting":
                entry.retry_at = now

    def close(self) -> None:
        self._closed = True
        for entry in self.entries.values():
            entry.state = "closed"

    def is_settled(self, since: float) -> bool:
        """Tell whether every lookupd, and every node not connected, has been tried ``since``."""
        known = all(answer.targets <= self.entries.keys() for answer in self.discovery.answers())
        pending = any(
            entry.state in ("connecting", "waiting") and entry.failed_at < since
            for entry in self.entries.values()
        )
        return known and not pending and self.discovery.settled(since)

    def is_reachable(self) -> bool:
        """Tell whether a node is connected, or lookupd has said that there is none to connect."""
        if self.entries:
            return any(entry.state == "connected" for entry in self.entries.values())
        return bool(self.discovery.answers())

    def why_unreachable(self) -> NSQError:
        errors = [entry.error for entry in self.entries.values() if entry.error]
        silent = [f"nsqd {target.address}" for target in self.entries]
        places = ", ".join(silent[:3]) or f"lookupd {self._settings.describe_lookupds()}"
        fallback = ConnectError(f"{places}: no answer in time; frozen, or behind a firewall?")
        return combine(errors or self.discovery.errors() or [fallback])

    def _revisit(self) -> None:
        self.due = -math.inf

    def _is_listed(self, target: Target, entry: Entry) -> bool | None:
        """Tell whether to dial a discovered node; None if it is too soon to say."""
        listings: list[Listing] = self.discovery.answers(since=entry.trusted_from)
        if any(target in listing.targets for listing in listings):
            return True
        return not listings if self.discovery.settled(entry.trusted_from) else None

    def _poll_interval(self, now: float) -> float:
        interval = max((now - self._disturbed_at) / 3, _QUICKEST_POLL)
        found = {target.topic for target in self.entries}
        if not found or not found.issuperset(self._options.topics.names):
            interval = min(interval, _VACANT_POLL)
        if self._options.all_nodes:
            interval = min(interval, _ALL_NODES_POLL)
        return min(interval, self._settings.poll_interval)

    def _dial(self, target: Target) -> None:
        options, deadline = self._options, monotonic() + self._settings.timeout
        try:
            connection = self._dialer.subscriber(
                target.address, deadline, target.topic, options.channel, options.sample_rate
            )
        except NSQError as error:
            self._mailbox.post(partial(self._dial_failed, target, error))
        else:
            if not self._mailbox.post(partial(self._dialled, target, connection)):
                connection.close()

    def _dialled(self, target: Target, connection: Connection) -> None:
        if self._closed:
            connection.close()
            return
        entry = self.entries[target]
        entry.state, entry.error, entry.connected_at = "connected", None, monotonic()
        kind: Literal["reconnected", "connected"]
        kind = "reconnected" if target in self.joined else "connected"
        self._dialer.events.emit(kind, target.address)
        self.joined.add(target)
        self._on_connect(target, connection)
        self._revisit()

    def _dial_failed(self, target: Target, error: NSQError) -> None:
        if not self._closed:
            self._dialer.events.emit("error", target.address, error)
            self._failed(self.entries[target], error, monotonic())

    def _failed(self, entry: Entry, error: NSQError, now: float) -> None:
        backoff = self._settings.reconnect
        entry.error, entry.failed_at = error, now
        entry.failures += 1
        if backoff.exhausted(entry.failures):
            entry.state, entry.retry_at = "given up", math.inf
        else:
            entry.state, entry.retry_at = "waiting", now + backoff.delay(entry.failures)
        self._revisit()

    def _find_failure(self) -> NSQError | None:
        by_topic: dict[str | None, list[NSQError | None]] = {}
        for target, entry in self.entries.items():
            # Topics found by a pattern stand or fall together.
            topic = target.topic if target.topic in self._options.topics.names else None
            by_topic.setdefault(topic, []).append(self._final_error(target, entry))
        for errors in by_topic.values():
            if None not in errors:
                return combine([error for error in errors if error])
        return None

    def _final_error(self, target: Target, entry: Entry) -> NSQError | None:
        if entry.error is None or entry.state == "given up":
            return entry.error
        # A node that has served us refuses a SUB that races with a deletion, and not the next.
        passing = isinstance(entry.error, ServerError) and target in self.joined
        return None if passing or is_outage(entry.error) else entry.error
