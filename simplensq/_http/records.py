"""What the servers report. Each count runs from the start of the thing counted."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from simplensq._net.addresses import Address
from simplensq.errors import NSQError

_Counted = TypeVar("_Counted", "TopicStats", "ChannelStats")


@dataclass(frozen=True)
class Producer:
    """An nsqd, as it advertises itself to nsqlookupd.

    :ivar topics: Its topics that are not tombstoned. Only ``nodes()`` fills this in.
    :ivar tombstoned: Its other topics. Only ``nodes()`` fills this in.
    :ivar remote_address: Its end of its connection to nsqlookupd, which changes when either
        restarts.
    """

    broadcast_address: str
    tcp_port: int
    http_port: int
    hostname: str
    version: str
    topics: tuple[str, ...]
    tombstoned: tuple[str, ...] = ()
    remote_address: str = ""

    @property
    def tcp_address(self) -> str:
        """The ``host:port`` to publish to and subscribe on."""
        return str(Address(self.broadcast_address, self.tcp_port))

    @property
    def http_address(self) -> str:
        """The ``host:port`` for ``NsqdAdmin``."""
        return str(Address(self.broadcast_address, self.http_port))


@dataclass(frozen=True)
class ClientStats:
    """One TCP connection to an nsqd."""

    client_id: str
    hostname: str
    user_agent: str
    remote_address: str
    ready_count: int
    in_flight: int
    message_count: int
    finish_count: int
    requeue_count: int
    sample_rate: int
    tls: bool
    snappy: bool
    deflate: bool
    auth_identity: str


@dataclass(frozen=True)
class ChannelStats:
    """One channel on one nsqd.

    :ivar depth: Messages waiting, in memory or on disk. In-flight and deferred ones are not among
        them.
    :ivar backend_depth: The part of ``depth`` that is on disk.
    """

    name: str
    depth: int
    backend_depth: int
    in_flight: int
    deferred: int
    message_count: int
    requeue_count: int
    timeout_count: int
    paused: bool
    clients: tuple[ClientStats, ...]

    @property
    def unfinished(self) -> int:
        """Messages that are waiting, in flight or deferred."""
        return self.depth + self.in_flight + self.deferred


@dataclass(frozen=True)
class TopicStats:
    """One topic on one nsqd.

    :ivar depth: Messages not yet copied to the channels, as when the topic is paused or has none.
    :ivar backend_depth: The part of ``depth`` that is on disk.
    """

    name: str
    depth: int
    backend_depth: int
    message_count: int
    message_bytes: int
    paused: bool
    channels: tuple[ChannelStats, ...]

    def channel(self, name: str) -> ChannelStats | None:
        """Return the channel of that name, if there is one."""
        return _named(self.channels, name)


@dataclass(frozen=True)
class Stats:
    """The state of one nsqd.

    :ivar start_time: Seconds since the Unix epoch.
    :ivar producers: The connections that have published.
    """

    version: str
    health: str
    start_time: int
    topics: tuple[TopicStats, ...]
    producers: tuple[ClientStats, ...]

    def topic(self, name: str) -> TopicStats | None:
        """Return the topic of that name, if there is one."""
        return _named(self.topics, name)


@dataclass(frozen=True)
class NodeStatus:
    """One nsqd of a cluster: its state, or why that could not be read.

    :ivar identity: It is equal for all the addresses of one running nsqd, and empty if that was not
        reached.
    """

    tcp_address: str
    stats: Stats | None
    error: NSQError | None
    identity: str = ""

    @property
    def health(self) -> str:
        """``OK``, nsqd's own ``NOK - reason`` after a disk error, or ``unreachable``."""
        return self.stats.health if self.stats else "unreachable"


@dataclass(frozen=True)
class ClusterStats:
    """The state of a cluster.

    :ivar topics: The counts of all nodes added up, in order of name. ``paused`` means on any node.
    :ivar errors: One error for each nsqd or nsqlookupd that failed. With any, the counts may be too
        low.
    """

    topics: tuple[TopicStats, ...]
    nodes: tuple[NodeStatus, ...]
    errors: tuple[NSQError, ...]

    def topic(self, name: str) -> TopicStats | None:
        """Return the topic of that name, if there is one."""
        return _named(self.topics, name)


def add_up(nodes: Iterable[Stats]) -> tuple[TopicStats, ...]:
    topics = _add_by_name(topic for stats in nodes for topic in stats.topics)
    return tuple(replace(topic, channels=_add_by_name(topic.channels)) for topic in topics)


def _add_by_name(records: Iterable[_Counted]) -> tuple[_Counted, ...]:
    totals: dict[str, _Counted] = {}
    for record in records:
        if total := totals.get(record.name):
            sums = {key: value + vars(record)[key] for key, value in vars(total).items()}
            sums.update(name=total.name, paused=total.paused or record.paused)
            record = type(total)(**sums)
        totals[record.name] = record
    return tuple(totals[name] for name in sorted(totals))


def _named(records: Iterable[_Counted], name: str) -> _Counted | None:
    return next((record for record in records if record.name == name), None)
