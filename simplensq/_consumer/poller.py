"""Polling nsqlookupd for all of a client's subscriptions at once."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from simplensq._consumer.ioloop import Handler, IOLoop
from simplensq._consumer.options import Options
from simplensq._discovery.listing import REQUESTS_AT_ONCE, Listing, fetch
from simplensq._discovery.lookups import Lookups, NsqdNames
from simplensq._discovery.retirements import Retirements
from simplensq._net.dialer import Dialer
from simplensq._runtime import hooks, tasks
from simplensq._runtime.logs import log
from simplensq._wire import names
from simplensq.backoff import jittered
from simplensq.errors import NSQError

if TYPE_CHECKING:
    from simplensq._http.servers import LookupdAdmin

QUICKEST_POLL = 0.1
"""Seconds. It is also the time that nsqd gets to tell lookupd of a deleted topic."""


class Subscriber(Protocol):
    """Only the I/O thread uses one. A lookup's thread gets a ``_Question`` instead."""

    options: Options
    needs_all_nodes: bool
    found: set[str]
    """The topics that it has ever been connected to."""

    def longest_poll_interval(self) -> float: ...

    def lookup_finished(self) -> None: ...


class _Question(NamedTuple):
    """What the subscriptions needed from lookupd at one moment."""

    topics: set[str] | None
    """None stands for all of them."""
    wants_nodes: bool
    awaited: list[tuple[int, str, str]]
    """A subscription's number, a topic that it has never found, and its channel."""
    newest: int
    """The number of the newest subscription."""


class LookupdPoller(Handler):
    """One poll asks each lookupd for what all the subscriptions need.

    Polls come quickly after a change, such as a new subscription or a lost node, and slow down.
    Each also resolves the names among the client's nsqd addresses again.
    """

    def __init__(self, dialer: Dialer, ioloop: IOLoop) -> None:
        self._dialer = dialer
        self._ioloop = ioloop
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self.lookups = Lookups(self._dialer, partial(self._ioloop.wake, self))
        self._names = NsqdNames(self._dialer)
        self._subscribers: dict[Subscriber, int] = {}  # They are numbered as they come.
        self._numbers = itertools.count()
        self._poll_at = self.due = self._timer_at = math.inf
        self._polled_at = self._changed_at = -math.inf
        # The rest belongs to the lookups' threads. Each writes only what is under its own URL.
        self._retirements = Retirements()
        self._turns = itertools.count()
        self._unregistered: set[str] = set()  # These lookupds failed the latest registration.
        self._answered_for: dict[str, int] = {}  # The newest subscription that each has served.

    def add(self, subscriber: Subscriber, now: float) -> None:
        self._subscribers[subscriber] = next(self._numbers)
        self.poll_at(now)

    def remove(self, subscriber: Subscriber) -> None:
        self._subscribers.pop(subscriber, None)

    def poll_at(self, time: float) -> None:
        """Poll at ``time`` or before, because something has changed."""
        if self._dialer.settings.lookupds or self._names.addresses:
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
            self._names.refresh(then=partial(self._ioloop.wake, self))
        self.lookups.ask(partial(self._ask, self._question()), since=self._polled_at)
        return self._poll_at

    def fail(self, error: BaseException) -> None:
        raise error  # The loop then fails every subscription, as each depends on this poller.

    def _question(self) -> _Question:
        options = [subscriber.options for subscriber in self._subscribers]
        needs_all = any(each.topics.patterns or each.all_nodes for each in options)
        return _Question(
            None if needs_all else {topic for each in options for topic in each.topics.names},
            any(subscriber.needs_all_nodes for subscriber in self._subscribers),
            [
                (number, topic, each.options.channel)
                for each, number in self._subscribers.items()
                for topic in each.options.topics.names
                if not (each.options.all_nodes or topic in each.found)
                and names.EPHEMERAL not in topic + each.options.channel
            ],
            max(self._subscribers.values()),
        )

    def _ask(self, question: _Question, admin: LookupdAdmin) -> Listing:
        """Ask one lookupd. This runs on a thread of its own."""
        servers, topics = self._dialer.settings.servers, question.topics
        ask = partial(fetch, admin, servers, self._retirements, topics, question.wants_nodes)
        listing = ask()
        # The nsqd that creates a topic then creates the channels that lookupd knows for it.
        # Otherwise the first messages would go only to the channel that found the topic first.
        awaited = [each for each in question.awaited if not listing.holders.get(each[1])]
        new = {each[1:] for each in awaited if each[0] > self._answered_for.get(admin.url, -1)}
        earlier = sorted({each[1:] for each in awaited} - new)
        try:
            if missing := new.union(earlier if self._has_forgotten(admin, earlier) else ()):
                register = lambda pair: admin.create_channel(*pair)  # noqa: E731
                tasks.call_for_each(register, missing, at_once=REQUESTS_AT_ONCE)
                self._unregistered.discard(admin.url)
                listing = ask()
        except NSQError as error:
            if admin.url not in self._unregistered:
                self._unregistered.add(admin.url)
                log.warning(
                    "could not register a channel for a topic that does not exist yet, so it may "
                    "miss the first messages; create the channel beforehand (%s)",
                    error,
                )
        self._answered_for[admin.url] = question.newest
        return listing

    def _has_forgotten(self, admin: LookupdAdmin, pairs: list[tuple[str, str]]) -> bool:
        """Check one registration in turn. A lookupd that restarts forgets them all."""
        if not pairs:
            return False
        topic, channel = pairs[next(self._turns) % len(pairs)]
        return channel not in admin.channels(topic)
