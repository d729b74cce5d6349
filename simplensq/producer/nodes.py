"""The nodes that a client may publish to, and which of them are healthy."""

from __future__ import annotations

import math
import threading
import time
from contextlib import suppress
from time import monotonic

from simplensq import threads
from simplensq.backoff import jittered
from simplensq.errors import NSQError
from simplensq.net.addresses import Address
from simplensq.net.dialer import Dialer
from simplensq.net.lookupd import Lookups, reachable
from simplensq.producer.connection import Connection

_LOOKUP_WAIT = 0.25  # After this, known nodes are tried again while the lookup goes on.


class Node:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle: list[Connection] = []
        """Connections that nobody is using. Whoever pops one owns it."""
        self.error: NSQError | None = None
        """Why it is left out, if it is."""
        self.was_lost = False
        self.failures = 0
        """Since it last confirmed a message."""
        self.backoff_until = -math.inf
        self.probe_at = math.inf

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
        self._discovery: Lookups[list[Address]] | None = None
        self._lookup_at = math.inf if settings.nsqds else -math.inf
        self.all = {address: Node(address) for address in settings.nsqds}
        self.healthy = tuple(self.all.values())
        self.review_at = self._lookup_at
        self.closed = False

    def dial(self, node: Node, deadline: float) -> Connection:
        """Open a connection, and record how that went."""
        try:
            connection = Connection(self._dialer.publisher(node.address, deadline))
        except NSQError as error:
            self._events.emit("error", node.address, error)
            self.leave_out(node, error)
            raise
        self._events.emit("reconnected" if node.was_lost else "connected", node.address)
        node.was_lost, node.error = False, None
        node.backoff_until, node.probe_at = -math.inf, math.inf
        self.review()
        return connection

    def leave_out(self, node: Node, error: NSQError, hung: bool = False) -> None:
        backoff = self._settings.reconnect
        node.close_idle()
        node.error = error
        # With no healthy node, every caller dials. That must not lengthen the backoff.
        if (now := monotonic()) >= node.backoff_until:
            # One that passes its probe and hangs on a message again would stall call after call.
            relapsed = hung and node.failures > 0
            node.failures += 1
            node.backoff_until = now + (
                backoff.maximum if relapsed else backoff.delay(node.failures)
            )
        node.probe_at = node.backoff_until
        self.review()

    def review(self) -> None:
        """Take in the news from lookups and dials, and note when there is next work to start."""
        with self._lock:
            if self._discovery and (answers := self._discovery.answers()):
                listed = {address for answer in answers for address in answer}
                # A lookupd that has just restarted lists nothing, so a node that works stays.
                kept = {a: n for a, n in self.all.items() if a in listed or n.error is None}
                self.all = kept | {a: Node(a) for a in sorted(listed - kept.keys())}
            self.healthy = tuple(node for node in self.all.values() if node.error is None)
            self.review_at = min([self._lookup_at, *(n.probe_at for n in self.all.values())])

    def start_due_work(self, now: float) -> None:
        with self._lock:
            if now >= self._lookup_at:
                self._look_up()
            for node in self.all.values():
                if now >= node.probe_at:
                    node.probe_at = now + self._settings.timeout
                    if self.healthy:  # Otherwise the caller is about to dial it anyway.
                        with suppress(RuntimeError):  # With no thread to spare, try later.
                            threads.spawn("probe", self._probe, node)
            self.review()

    def discover(self, deadline: float) -> list[NSQError]:
        """Ask lookupd now, if nodes come from there, and wait a little for a healthy one.

        If every lookupd has had its say, return the errors of those that failed.
        """
        if self._settings.nsqds:
            return []
        discovery = self._look_up()
        deadline = min(deadline, monotonic() + _LOOKUP_WAIT)
        while not self.healthy and discovery.is_busy() and monotonic() < deadline:
            time.sleep(0.001)
        self.review()
        return [] if discovery.is_busy() else discovery.errors()

    def close(self) -> None:
        self.closed = True
        for node in self.all.values():
            if node.close_idle():
                self._events.emit("closed", node.address)

    def _look_up(self) -> Lookups[list[Address]]:
        settings = self._settings
        with self._lock:
            self._discovery = self._discovery or Lookups(self._dialer, self.review)
            self._discovery.ask(lambda admin: [reachable(n, settings) for n in admin.nodes()])
            self._lookup_at = monotonic() + jittered(settings.poll_interval)
            return self._discovery

    def _probe(self, node: Node) -> None:
        try:
            connection = self.dial(node, monotonic() + self._settings.timeout)
        except NSQError:
            return
        connection.is_reused = True
        node.idle.append(connection)
        if self.closed:
            node.close_idle()
