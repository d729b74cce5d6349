"""Which nodes a subscription should be connected to, and connecting to them again when lost."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from simplensq._consumer.connection import Target
from simplensq._consumer.ioloop import IOLoop
from simplensq._consumer.options import Options
from simplensq._consumer.poller import QUICKEST_POLL, LookupdPoller
from simplensq._discovery.listing import NO_NSQD, UNUSABLE_ADDRESS, Listing
from simplensq._hints import Text
from simplensq._net.addresses import Address
from simplensq._net.dialer import NEW_TOPIC_ADVICE, Dialer, combine, is_outage
from simplensq._net.transport import Transport
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq.errors import BacklogError, ConnectError, NSQError, ServerError
from simplensq.events import LASTING_OUTAGE

State = Literal["connecting", "connected", "waiting", "given up", "closed"]

_VACANT_POLL = 1.0  # Seconds between polls while a topic has no node.
_ALL_NODES_POLL = 5.0  # Publishers find a new node too, and use it at once.
_STABLE = 1.0  # A connection that lasted this long starts the reconnect backoff afresh.
_REPLACE_INTERVAL = 0.1  # A connection that keeps going wrong is replaced no more often.
_START_GRACE = 0.3  # How long slower servers may hold up subscribe(), once one has answered.
_ATTEMPTS_AT_ONCE = 8  # Threads for one node. More would only crowd its queue of connections.


class _StandsForSeveral(ConnectError):
    """The address is a name for several nodes, which are connected to in its place."""


class Attempt(NamedTuple):
    connect: Callable[[], Transport]
    report: Callable[[Transport | NSQError], None]


class Connector:
    """Connects for all of a client's subscriptions, on a few short-lived threads for each node.

    A frozen node therefore holds up no other, and costs few threads however many topics it has.
    """

    def __init__(self, ioloop: IOLoop) -> None:
        self._ioloop = ioloop
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._queues: dict[Address, deque[Attempt]] = {}
        self._threads: Counter[Address] = Counter()

    def submit(self, address: Address, attempt: Attempt) -> None:
        with self._ioloop.lock:
            queue = self._queues.setdefault(address, deque())
            queue.append(attempt)
            if self._threads[address] >= _ATTEMPTS_AT_ONCE:
                return
            self._threads[address] += 1
        try:
            tasks.spawn("connect", self._work, address, queue)
        except RuntimeError as error:
            with self._ioloop.lock:
                self._threads[address] -= 1
                if not self._threads[address]:
                    _fail_all(queue, ConnectError(f"nsqd {address}: {error}"))

    def _work(self, address: Address, queue: deque[Attempt]) -> None:
        while True:
            with self._ioloop.lock:
                if not queue:
                    self._threads[address] -= 1
                    return
                attempt = queue.popleft()
            try:
                attempt.report(attempt.connect())
            except BaseException as cause:  # ``before_join`` may call sys.exit().
                error = cause if isinstance(cause, NSQError) else ConnectError(repr(cause))
                attempt.report(error)
                if is_outage(error):
                    with self._ioloop.lock:
                        _fail_all(queue, error)


def _fail_all(queue: deque[Attempt], error: NSQError) -> None:
    while queue:
        queue.popleft().report(error)


class TargetState:
    """What is known about one target."""

    def __init__(self, is_direct: bool) -> None:
        self.is_direct = is_direct
        self.state: State = "waiting"
        self.error: NSQError | None = None
        self.failures = 0
        self.connect_at = -math.inf
        """When to start the next attempt. It is infinity during one, and when none is needed."""
        self.is_connecting = False
        self.connected_at = self.failed_at = -math.inf
        self.was_empty = False
        """It was seen to have nothing just before it was lost."""
        self.trusted_from = -math.inf
        """Lookups made earlier may list a topic that has been deleted since."""


class Discovery:
    """It belongs to the I/O thread. ``wake`` gives its subscription a turn."""

    def __init__(
        self,
        options: Options,
        dialer: Dialer,
        poller: LookupdPoller,
        connector: Connector,
        wake: Callable[[], None],
    ) -> None:
        self.options = options
        self._dialer = dialer
        self._settings = dialer.settings
        self._poller = poller
        self._lookups = poller.lookups
        self._connector = connector
        self._wake = wake
        self._given: list[Target] = []
        self._vanished: set[Target] = set()  # They left the listings before they were seen empty.
        self.nodes: dict[Target, TargetState] = {}
        self._add_given()
        self._joined: set[Target] = set()  # Every target that has ever been connected.
        self.found: set[str] = set()
        self.failure: NSQError | None = None
        """Why some topic cannot be read from any node, and waiting will not help."""
        self.due = -math.inf
        self.needs_all_nodes = False
        self._began_at = math.inf
        self.start_due = math.inf
        self._start_joined = -1
        self._results: deque[tuple[Target, Transport | NSQError]] = deque()
        self._warn_at = math.inf
        self._is_closed = False

    def is_due(self, now: float) -> bool:
        return now >= self.due or bool(self._results)

    def update(self, now: float) -> Iterator[tuple[Target, Transport | None]]:
        """Start the attempts that are due, and yield the outcomes of earlier ones.

        Each yielded connection, or None, takes the place of any present one for that target.
        """
        self.due = math.inf
        if self._began_at > now:
            self._began_at = now
            self._poller.add(self, now)
        while self._results:
            target, outcome = self._results[0]  # If recording raises, ``close`` must find it.
            self._record(target, outcome, now)
            self._results.popleft()
            yield target, None if isinstance(outcome, NSQError) else outcome
        self._add_given()
        for target in self._listed(self._began_at).keys() - self.nodes.keys():
            self.nodes[target] = TargetState(is_direct=False)
            self._vanished.discard(target)
        listed_since: dict[float, dict[Target, int]] = {}
        for target, node in list(self.nodes.items()):
            if node.state in ("waiting", "given up") and not (node.is_direct or node.is_connecting):
                since = max(node.trusted_from, self._began_at)
                if since not in listed_since:
                    listed_since[since] = self._listed(since)
                if target not in listed_since[since]:
                    if not self._lookups.settled(since):
                        continue
                    if self._lookups.answers(since):
                        self._forget(target, now)
                        continue
            if now >= node.connect_at:
                self._connect(target, node)
            self.due = min(self.due, node.connect_at)
        self.failure = self._find_failure()
        if now >= self._warn_at:
            self._warn_at = math.inf
            if not self.nodes:
                log.warning("lookupd has listed no nsqd for %s for a while; waiting", self.options)
        self.due = min(self.due, self._warn_at)

    def lost(self, target: Target, error: NSQError, now: float, was_empty: bool) -> None:
        self._dialer.events.emit("disconnected", target.address, error)
        node = self.nodes[target]
        if now > node.connected_at + _STABLE:
            node.failures = 0
        node.was_empty, node.trusted_from = was_empty, now + QUICKEST_POLL
        self._poller.poll_at(node.trusted_from)
        self._failed(node, error, now)

    def replace(self, target: Target) -> None:
        """Make a new connection to take the place of the present one."""
        node = self.nodes[target]
        if not node.is_connecting:
            node.connect_at = node.connected_at + _REPLACE_INTERVAL
            self.due = min(self.due, node.connect_at)

    def check_all(self, now: float) -> None:
        """Ask every lookupd and try every lost node now, as the loop is about to end."""
        self.due, self.needs_all_nodes = now, True
        self._poller.poll_at(now)
        for node in self.nodes.values():
            if node.state == "waiting" and not node.is_connecting:
                node.connect_at = now

    def close(self) -> None:
        self._is_closed = True
        self._poller.remove(self)
        self._close_results()
        for node in self.nodes.values():
            node.state = "closed"

    def longest_poll_interval(self) -> float:
        found = {target.topic for target in self.nodes}
        if not found or not found.issuperset(self.options.topics.names):
            return _VACANT_POLL
        return _ALL_NODES_POLL if self.options.all_nodes else math.inf

    def lookup_finished(self) -> None:
        """Take a turn, unless the subscription is connected to everything that is listed."""
        is_complete = self.nodes and all(each.state == "connected" for each in self.nodes.values())
        has_news = not self._listed(self._began_at).keys() <= self.nodes.keys()
        has_news |= self._given_targets() != self._given
        if has_news or not is_complete or self.start_due < math.inf:
            self.due = -math.inf
            self._wake()

    def has_started(self, now: float) -> bool:
        """Tell whether ``subscribe`` may return, or raise its error. Ask again at ``start_due``."""
        deadline = self._began_at + (self.options.connect_timeout or self._settings.timeout)
        if self.failure:
            raise self.failure
        if not self.is_reachable():
            if now >= deadline:
                raise self._why_unreachable()
            self._start_joined, self.start_due = -1, deadline
            return False
        if len(self._joined) > self._start_joined:
            self._start_joined = len(self._joined)
            self.start_due = min(
                now + max(_START_GRACE, min(now - self._began_at, self._settings.timeout)), deadline
            )
        if now >= self.start_due or self.is_settled(self._began_at):
            self.start_due = math.inf
        return self.start_due == math.inf

    def is_settled(self, since: float) -> bool:
        """Tell whether every lookupd, and every node not connected, has been tried ``since``."""
        return (
            self._lookups.settled(since)
            and self._listed(self._began_at).keys() <= self.nodes.keys()
            and not any(
                node.state in ("connecting", "waiting") and node.failed_at < since
                for node in self.nodes.values()
            )
        )

    def is_reachable(self) -> bool:
        """Tell whether a node is connected, or lookupd has said that there is none to connect."""
        if self.nodes:
            return any(node.state == "connected" for node in self.nodes.copy().values())
        return bool(self._lookups.answers(self._began_at))

    def take_unchecked(self) -> list[str]:
        """Return why each node that may have messages is not being read.

        A node that has left lookupd is reported once, as it may have been retired.
        """
        self.needs_all_nodes = False
        if not self.is_reachable():
            return [Text(self._why_unreachable())]
        listings = self._lookups.answers(self._began_at)
        reasons: list[str] = [Text(node.error) for node in self.nodes.values() if node.error]
        if not listings:  # Nodes may have gained the topic since lookupd last answered.
            reasons += map(Text, self._lookups.errors())
        reasons += (
            f"{count} nodes advertise the address {target.address}; see nsqd's --broadcast-address"
            for target, count in self._listed(self._began_at).items()
            if count > 1
        )
        reasons += (
            UNUSABLE_ADDRESS.format(fault) for listing in listings for fault in listing.faults
        )
        vanished, self._vanished = self._vanished, set()
        reasons += (
            f"nsqd {target.address} is no longer listed by {'lookupd' if listings else 'DNS'}"
            for target in sorted(vanished)
            if not any(_shows_deleted(listing, target) for listing in listings)
        )
        if not self.nodes and all(listing.nodes == [] for listing in listings):
            reasons.append(NO_NSQD)
        return list(dict.fromkeys(reasons))

    def unknown_topics(self) -> list[str]:
        """Return the names and patterns for which no node has ever been found."""
        topics, found = self.options.topics, self.found
        patterns = (text for text, it in topics.patterns.items() if not any(map(it.match, found)))
        return [*(name for name in topics.names if name not in found), *patterns]

    def _given_targets(self) -> list[Target]:
        members = self._dialer.resolver.members(*self._settings.nsqds)
        return [Target(each, topic) for each in members for topic in self.options.topics.names]

    def _add_given(self) -> None:
        """Follow the addresses that were given, as their names resolve now."""
        self._given = self._given_targets()
        for target in self._given:
            self.nodes.setdefault(target, TargetState(is_direct=True)).is_direct = True
            self._vanished.discard(target)
        for target in self.nodes.keys() - self._given:
            node = self.nodes[target]
            if node.is_direct and node.state != "connected" and not node.is_connecting:
                if target.address in self._settings.nsqds:
                    del self.nodes[target]  # Its members have taken its place.
                else:
                    self._forget(target, monotonic())

    def _listed(self, since: float) -> dict[Target, int]:
        """Return the targets that lookupd lists, each with how many nodes have its address."""
        topics = self.options.topics
        listed: dict[Target, int] = {}
        for listing in self._lookups.answers(since):
            holders = listing.holders
            matches = filter(topics.matches, holders) if topics.patterns else ()
            for topic in (*topics.names, *matches):
                is_everywhere = self.options.all_nodes and topic in topics.names
                addresses = listing.nodes if is_everywhere else holders.get(topic)
                for address, count in Counter(addresses).items():
                    if (target := Target(address, topic)) not in listing.retired:
                        listed[target] = max(count, listed.get(target, 0))
        return listed

    def _forget(self, target: Target, now: float) -> None:
        node = self.nodes.pop(target)
        if self.options.idle_timeout is not None and not node.was_empty:
            self._vanished.add(target)
        if not self.nodes:
            self._warn_at = now + LASTING_OUTAGE

    def _connect(self, target: Target, node: TargetState) -> None:
        options = self.options
        node.is_connecting, node.connect_at = True, math.inf
        if node.state != "connected":
            node.state = "connecting"

        def connect() -> Transport:
            if self._is_closed:
                raise NSQError("the subscription is closed")
            deadline = monotonic() + self._settings.timeout
            if target.address in self._settings.nsqds:
                self._check_is_one_node(target.address, deadline)
            if options.before_join:
                options.before_join(str(target.address), target.topic)
                deadline = monotonic() + self._settings.timeout
            return self._dialer.subscriber(
                target.address, deadline, target.topic, options.channel, options.sample_rate
            )

        def report(outcome: Transport | NSQError) -> None:
            self._results.append((target, outcome))
            if self._is_closed:
                self._close_results()
            self._wake()

        self._connector.submit(target.address, Attempt(connect, report))

    def _check_is_one_node(self, address: Address, deadline: float) -> None:
        try:
            self._dialer.resolver.resolve(address, deadline)
        except OSError as error:
            raise self._dialer.diagnose(address, error) from error
        if self._dialer.resolver.members(address) != [address]:
            raise _StandsForSeveral(f"nsqd {address} has several addresses")

    def _close_results(self) -> None:
        with suppress(IndexError):
            while True:
                if isinstance(outcome := self._results.popleft()[1], Transport):
                    outcome.close()

    def _record(self, target: Target, outcome: Transport | NSQError, now: float) -> None:
        node, events = self.nodes[target], self._dialer.events
        node.is_connecting = False
        if isinstance(outcome, NSQError):
            # The one has had a warning of its own, and the other is no failure.
            if not isinstance(outcome, BacklogError | _StandsForSeveral):
                events.emit("error", target.address, outcome)
            self._failed(node, outcome, now)
            return
        if node.state != "connected":
            events.emit("reconnected" if target in self._joined else "connected", target.address)
        node.state, node.error, node.connected_at = "connected", None, now
        self._joined.add(target)
        self.found.add(target.topic)

    def _failed(self, node: TargetState, error: NSQError, now: float) -> None:
        backoff = self._settings.reconnect
        node.error, node.failed_at = error, now
        node.failures += 1
        node.state, node.connect_at = "given up", math.inf
        if not backoff.exhausted(node.failures):
            node.state = "waiting"
            if not node.is_connecting:
                node.connect_at = now + backoff.delay(node.failures)
        self.due = -math.inf

    def _why_unreachable(self) -> NSQError:
        errors = [node.error for node in self.nodes.values() if node.error]
        silent = [f"nsqd {target.address}" for target in self.nodes]
        places = ", ".join(silent[:3]) or f"lookupd {self._settings.describe_lookupds()}"
        advice = f" Otherwise, {NEW_TOPIC_ADVICE}" if silent else ""
        fallback = ConnectError(
            f"{places}: no answer in time; frozen, or behind a firewall?{advice}"
        )
        return combine(errors or self._lookups.errors() or [fallback])

    def _find_failure(self) -> NSQError | None:
        by_topic: dict[str | None, list[NSQError | None]] = {}
        names = set(self.options.topics.names)
        for target, node in self.nodes.items():
            # The topics that a pattern found count as one.
            topic = target.topic if target.topic in names else None
            by_topic.setdefault(topic, []).append(self._final_error(target, node))
        for errors in by_topic.values():
            if None not in errors:
                return combine([error for error in errors if error])
        return None

    def _final_error(self, target: Target, node: TargetState) -> NSQError | None:
        """Return the node's error, unless trying again may help."""
        error = node.error
        if error is None or node.state == "given up":
            return error
        # A node that has served us refuses a SUB that races with a deletion, and not the next.
        is_passing = isinstance(error, ServerError) and target in self._joined
        return None if is_passing or is_outage(error) or isinstance(error, BacklogError) else error


def _shows_deleted(listing: Listing, target: Target) -> bool:
    """Tell whether the node is up and lacks the topic. In a lookup that looks like an outage."""
    return target.address in (listing.nodes or ()) and target not in listing.tombstoned
