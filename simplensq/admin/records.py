"""What the servers report. Each count runs from the start of the thing counted."""

from __future__ import annotations

from dataclasses import dataclass

from simplensq.net.addresses import Address


@dataclass(frozen=True)
class Producer:
    """An nsqd, as it advertises itself to nsqlookupd."""

    broadcast_address: str
    tcp_port: int
    http_port: int
    hostname: str
    version: str
    topics: tuple[str, ...]
    """Its topics that are not tombstoned. Only ``nodes()`` fills this in."""
    tombstoned: tuple[str, ...] = ()
    """Its other topics. Only ``nodes()`` fills this in."""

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
    """One channel on one nsqd."""

    name: str
    depth: int
    """Messages waiting, in memory or on disk. In-flight and deferred ones are not among them."""
    backend_depth: int
    """The part of ``depth`` that is on disk."""
    in_flight: int
    deferred: int
    message_count: int
    requeue_count: int
    timeout_count: int
    paused: bool
    clients: tuple[ClientStats, ...]


@dataclass(frozen=True)
class TopicStats:
    """One topic on one nsqd."""

    name: str
    depth: int
    """Messages not yet copied to the channels, as when the topic is paused or has none."""
    backend_depth: int
    """The part of ``depth`` that is on disk."""
    message_count: int
    message_bytes: int
    paused: bool
    channels: tuple[ChannelStats, ...]

    def channel(self, name: str) -> ChannelStats | None:
        """Return the channel of that name, if there is one."""
        return next((channel for channel in self.channels if channel.name == name), None)


@dataclass(frozen=True)
class Stats:
    """The state of one nsqd."""

    version: str
    health: str
    start_time: int
    """Seconds since the Unix epoch."""
    topics: tuple[TopicStats, ...]
    producers: tuple[ClientStats, ...]
    """The connections that have published."""

    def topic(self, name: str) -> TopicStats | None:
        """Return the topic of that name, if there is one."""
        return next((topic for topic in self.topics if topic.name == name), None)
