"""Polling nsqlookupd for all of a client's subscriptions at once."""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from simplensq._consumer.ioloop import Handler, IOLoop
from simplensq._consumer.options import Options
from simplensq._discovery.lookups import Lookups, reachable
from simplensq._discovery.retirements import Retirements
from simplensq._net.addresses import Address
from simplensq._net.dialer import Dialer
from simplensq._net.resolver import may_be_several
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq._wire import names
from simplensq.backoff import jittered
from simplensq.errors import NSQError

if TYPE_CHECKING:
    from simplensq.admin import LookupdAdmin

QUICKEST_POLL = 0.1
"""Seconds. It is also the time that nsqd gets to tell lookupd of a deleted topic."""

_REQUESTS_AT_ONCE = 8
_FEW_TOPICS = 16  # Listing a large cluster costs lookupd more than looking up so many topics.


class Listing(NamedTuple):
    """What one lookupd knows. An address that two nodes advertise is there twice."""

    holders: dict[str, list[Address]]
    """The nodes that have each topic."""
    nodes: list[Address] | None
    """Every node, if a subscription needed that."""
    tombstoned: set[tuple[Address, str]]
    retired: set[tuple[Address, str]]
    """The tombstoned pairs, and those that have been deleted since an earlier listing."""
    faults: list[str]
    """What is wrong with each node that is left out, because its address is unusable."""


class Subscriber(Protocol):
    options: Options
    needs_all_nodes: bool
    looked_up: set[str]
    """The lookupds that have answered for it before."""
    found: set[str]
    """The topics that it has ever been connected to."""

    def longest_poll_interval(self) -> float: ...

    def lookup_finished(self) -> None: ...


class LookupdPoller(Handler):
    """A poll asks each lookupd about a few topics one by one, and about many in one request.

    Polls come quickly after a change, such as a new subscription or a lost node, and slow down.
    Each also resolves the names among the client's nsqd addresses again.
    """

    def __init__(self, dialer: Dialer, ioloop: IOLoop) -> None:
        self._dialer = dialer
        self._ioloop = ioloop
        self._names = list(filter(may_be_several, dialer.settings.nsqds))
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self.lookups: Lookups[Listing] = Lookups(self._dialer, partial(self._ioloop.wake, self))
        self._retirements = Retirements()
        self._resolving: tasks.Task | None = None
        self._turns = itertools.count()
        self._unregistered: set[str] = set()  # These lookupds failed the latest registration.
        self._subscribers: dict[Subscriber, None] = {}
        self._poll_at = self.due = self._timer_at = math.inf
        self._polled_at = self._changed_at = -math.inf

    def add(self, subscriber: Subscriber, now: float) -> None:
        self._subscribers[subscriber] = None
        self.poll_at(now)

    def remove(self, subscriber: Subscriber) -> None:
        self._subscribers.pop(subscriber, None)

    def poll_at(self, time: float) -> None:
        """Poll at ``time`` or before, because something has changed."""
        if self._dialer.settings.lookupds or self._names:
            self._poll_at, self._changed_at = min(self._poll_at, time), time
            self._ioloop.wake(self)

    def turn(self, now: float, ready: list[object]) -> float:
        subscribers = list(self._subscribers)
        if not subscribers:
            return math.inf
        for subscriber in subscribers:
            subscriber.lookup_finished()
        if now >= self._poll_at:
            interval = min(
                max((now - self._changed_at) / 3, QUICKEST_POLL),
                self._dialer.settings.poll_interval,
                *(subscriber.longest_poll_interval() for subscriber in subscribers),
            )
            self._polled_at, self._poll_at = now, now + jittered(interval)
            if self._names and not (self._resolving and self._resolving.is_alive()):
                with suppress(RuntimeError):
                    self._resolving = tasks.spawn("resolver", self._resolve_names)
        self.lookups.ask(partial(self._ask, subscribers), since=self._polled_at)
        return self._poll_at

    def fail(self, error: BaseException) -> None:
        raise error  # The loop then fails every subscription, as each depends on this poller.

    def _resolve_names(self) -> None:
        self._dialer.resolver.refresh(self._names, monotonic() + self._dialer.settings.timeout)
        self._ioloop.wake(self)

    def _ask(self, subscribers: list[Subscriber], admin: LookupdAdmin) -> Listing:
        """Ask one lookupd. This runs on a thread of its own."""
        listing = self._list(subscribers, admin)
        # The nsqd that creates a topic then creates the channels that lookupd knows for it.
        # Otherwise the first messages would go only to the channel that found the topic first.
        awaited = [
            (each, (topic, each.options.channel))
            for each in subscribers
            for topic in each.options.topics.names
            if not (each.options.all_nodes or topic in each.found or listing.holders.get(topic))
            and names.EPHEMERAL not in topic + each.options.channel
        ]
        new = {pair for each, pair in awaited if admin.url not in each.looked_up}
        earlier = sorted({pair for _, pair in awaited} - new)
        try:
            if missing := new.union(earlier if self._has_forgotten(admin, earlier) else ()):
                register = lambda pair: admin.create_channel(*pair)  # noqa: E731
                tasks.call_for_each(register, missing, at_once=_REQUESTS_AT_ONCE)
                self._unregistered.discard(admin.url)
                listing = self._list(subscribers, admin)
        except NSQError as error:
            if admin.url not in self._unregistered:
                self._unregistered.add(admin.url)
                log.warning(
                    "could not register a channel for a topic that does not exist yet, so it may "
                    "miss the first messages; create the channel beforehand (%s)",
                    error,
                )
        for subscriber in subscribers:
            subscriber.looked_up.add(admin.url)
        return listing

    def _has_forgotten(self, admin: LookupdAdmin, pairs: list[tuple[str, str]]) -> bool:
        """Check one registration in turn. A lookupd that restarts forgets them all."""
        if not pairs:
            return False
        topic, channel = pairs[next(self._turns) % len(pairs)]
        return channel not in admin.channels(topic)

    def _list(self, subscribers: list[Subscriber], admin: LookupdAdmin) -> Listing:
        address_of = partial(reachable, settings=self._dialer.settings)
        options = [subscriber.options for subscriber in subscribers]
        topics = {topic for each in options for topic in each.topics.names}
        holders: dict[str, list[Address]] = {}
        if len(topics) > _FEW_TOPICS or any(it.topics.patterns or it.all_nodes for it in options):
            nodes, faults = admin._producers("/nodes")
            for node in nodes:
                address = address_of(node)
                for topic in node.topics:
                    holders.setdefault(topic, []).append(address)
        else:
            faults = []

            def look_up(topic: str) -> None:
                found, unusable = admin._producers("/lookup", topic=topic)
                holders[topic] = list(map(address_of, found))
                faults.extend(unusable)

            tasks.call_for_each(look_up, topics, at_once=_REQUESTS_AT_ONCE)
            if not any(subscriber.needs_all_nodes for subscriber in subscribers):
                return Listing(holders, None, set(), set(), faults)
            try:
                nodes = admin.nodes()
            except NSQError:
                return Listing(holders, None, set(), set(), faults)
        tombstoned = {(address_of(node), topic) for node in nodes for topic in node.tombstoned}
        retired = self._retirements.update(admin.url, [(address_of(each), each) for each in nodes])
        return Listing(holders, list(map(address_of, nodes)), tombstoned, retired, faults)
