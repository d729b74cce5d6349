"""The nodes that a client may publish to, and which of them are healthy."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from simplensq._discovery.listing import Listing, fetch
from simplensq._discovery.lookups import Lookups, NsqdNames
from simplensq._discovery.retirements import Retirements
from simplensq._net.addresses import Address
from simplensq._net.dialer import Dialer
from simplensq._producer.connection import PubConnection
from simplensq._runtime import tasks
from simplensq._runtime.clock import monotonic, sleep
from simplensq.backoff import jittered
from simplensq.errors import NSQError

_LOOKUP_WAIT = 0.25  # After this, known nodes are tried again while the lookup goes on.


class Node:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle: list[PubConnection] = []
        """Connections that nobody is using. Whoever pops one owns it."""
        self.error: NSQError | None = None
        """Why publishing avoids it, or None if it is healthy."""
        self.was_lost = False
        self.failures = 0
        """How often it has failed since it last confirmed a message."""
        self.backoff_until = -math.inf
        self.probe_at = math.inf
        self.unlisted_since = math.inf
        """When lookupd first listed other nodes and not this one."""

    def close_idle(self) -> bool:
        """Close the idle connections; tell whether there were any."""
        for count in range(len(self.idle) + 1):
            try:
                self.idle.pop().close()
            except IndexError:
                return count > 0
        return True


class Nodes:
    """A failed node is left out until a probe in the background gets through to it.

    Probes and lookups are started by publishing, so an idle client has no thread. Any thread
    may read ``all`` and ``healthy``, which are replaced whole under the lock.
    """

    def __init__(self, dialer: Dialer) -> None:
        self._settings = settings = dialer.settings
        self._dialer = dialer
        self._events = dialer.events
        self._lock = threading.RLock()
        self._resolver = dialer.resolver
        self._lookups: Lookups | None = None
        self._retirements = Retirements(forgets_deleted=True)
        self._tombstoned: set[tuple[Address, str]] = set()
        self.retired: dict[str, set[Address]] = {}
        """The nodes that each topic has been taken away from, by a tombstone or a deletion."""
        self._names = NsqdNames(dialer)
        self._lookup_at = math.inf if settings.nsqds else -math.inf
        if self._names.addresses:
            self._lookup_at = monotonic() + settings.poll_interval
        self.all = {address: Node(address) for address in self._resolver.members(*settings.nsqds)}
        self.healthy = tuple(self.all.values())
        self.review_at = self._lookup_at
        self.closed = False

    def allowed(self, topic: str) -> list[Node]:
        """Return the nodes on which the topic has no tombstone."""
        return [node for node in self.all.values() if (node.address, topic) not in self._tombstoned]

    def prefer_unretired(self, nodes: Iterable[Node], topic: str) -> list[Node]:
        """Return those nodes that the topic is not retired from, or all if it is from every one.

        A topic that was deleted everywhere is created again by the next publish, as usual.
        """
        allowed, retired = self.allowed(topic), self.retired.get(topic, ())
        preferred = {node for node in allowed if node.address not in retired} or set(allowed)
        return [node for node in nodes if node in preferred]

    def resolve(self, node: Node, deadline: float) -> bool:
        """Tell whether the node is one server. If it is a name for several, they replace it."""
        if self._names.addresses and node.address in self._settings.nsqds:
            try:
                self._resolver.resolve(node.address, deadline)
            except OSError as cause:
                raise self._failed(node, self._dialer.diagnose(node.address, cause)) from None
            self.review()
            return node.address in self.all
        return True

    def connect(self, node: Node, deadline: float, patience: float = math.inf) -> PubConnection:
        """Open a connection, and record how that went."""
        try:
            connection = PubConnection(self._dialer.publisher(node.address, deadline, patience))
        except NSQError as error:
            self._failed(node, error)
            raise
        was_lost, node.was_lost, node.error = node.was_lost, False, None
        node.backoff_until, node.probe_at = -math.inf, math.inf
        self.review()
        self._events.emit("reconnected" if was_lost else "connected", node.address)
        return connection

    def _failed(self, node: Node, error: NSQError) -> NSQError:
        self.leave_out(node, error)
        self._events.emit("error", node.address, error)
        return error

    def leave_out(self, node: Node, error: NSQError, hung: bool = False) -> None:
        backoff = self._settings.reconnect
        node.close_idle()
        node.error = error
        # With no healthy node, every caller tries to connect. That must not lengthen the backoff.
        if (now := monotonic()) >= node.backoff_until:
            # One that passes its probe and hangs on a message again would stall call after call.
            hangs_again = hung and node.failures > 0
            node.failures += 1
            node.backoff_until = now + (
                backoff.maximum if hangs_again else backoff.delay(node.failures)
            )
        node.probe_at = node.backoff_until
        self.review()

    def review(self) -> None:
        """Apply the results of lookups and connection attempts, and note when work is next due."""
        with self._lock:
            if self._names.addresses:
                self._use(self._resolver.members(*self._settings.nsqds))
            elif self._lookups and (listings := self._lookups.answers()):
                self._use_listings(listings)
            self.healthy = tuple(node for node in self.all.values() if node.error is None)
            self.review_at = min([self._lookup_at, *(n.probe_at for n in self.all.values())])

    def _use(self, wanted: Iterable[Address]) -> None:
        before = self.all
        self.all = {address: before.get(address) or Node(address) for address in wanted}
        for address in before.keys() - self.all.keys():
            before[address].close_idle()

    def _use_listings(self, listings: list[Listing]) -> None:
        listed = {address for listing in listings for address in listing.nodes or ()}
        latest, kept = max(listing.at for listing in listings), []
        for address, node in self.all.items():
            # A lookupd that has just restarted lists nothing or little, so a node that works stays
            # until it is missing from the listings of a later poll too.
            is_missing = bool(listed) and address not in listed
            node.unlisted_since = min(node.unlisted_since, latest) if is_missing else math.inf
            has_left = latest - node.unlisted_since > self._settings.poll_interval / 2
            if address in listed or not (has_left or node.error):
                kept.append(address)
        retired: dict[str, set[Address]] = {}
        for listing in listings:
            for address, topic in listing.retired:
                retired.setdefault(topic, set()).add(address)
        self._tombstoned = {pair for listing in listings for pair in listing.tombstoned}
        self.retired = retired
        self._use([*kept, *sorted(listed.difference(kept))])

    def start_due_work(self, now: float) -> None:
        if now >= self._lookup_at:
            self._look_up()
        with self._lock:
            for node in self.all.values():
                if now >= node.probe_at:
                    node.probe_at = now + self._settings.timeout
                    if self.healthy:  # Otherwise the caller is about to connect to it anyway.
                        with suppress(RuntimeError):  # With no thread to spare, try later.
                            tasks.spawn("probe", self._probe, node)
            self.review()

    def discover(self, deadline: float) -> list[NSQError]:
        """Ask lookupd now, if nodes come from there, and wait a little for a healthy one.

        If every lookupd has replied or failed, return the errors of those that failed.
        """
        if (lookups := self._look_up()) is None:
            return []
        deadline = min(deadline, monotonic() + _LOOKUP_WAIT)
        while not self.healthy and lookups.is_busy() and monotonic() < deadline:
            sleep(0.001)
        self.review()
        return [] if lookups.is_busy() else lookups.errors()

    def close(self) -> None:
        self.closed = True
        for node in self.all.values():
            if node.close_idle():
                self._events.emit("closed", node.address)

    def _look_up(self) -> Lookups | None:
        """Start to resolve the names that were given, or else to ask lookupd."""
        settings = self._settings
        if settings.nsqds and not self._names.addresses:
            return None
        self._lookup_at = monotonic() + jittered(settings.poll_interval)
        if settings.nsqds:
            self._names.refresh(then=self.review)
            return None
        lookups = self._lookups or Lookups(self._dialer, self.review, may_block=True)
        with self._lock:
            lookups = self._lookups = self._lookups or lookups
            lookups.ask(partial(fetch, servers=settings.servers, retirements=self._retirements))
        return lookups

    def _probe(self, node: Node) -> None:
        try:
            connection = self.connect(node, monotonic() + self._settings.timeout)
        except NSQError:
            return
        connection.is_reused = True
        node.idle.append(connection)
        if self.closed or node.address not in self.all:
            node.close_idle()
