"""What a subscription reports about itself."""

from __future__ import annotations

from typing import Literal, NamedTuple

from simplensq.errors import NSQError

State = Literal["working", "idle", "backing off", "paused", "stalled", "disconnected"]


class NodeStats(NamedTuple):
    """The state of a subscription's connection for one topic on one node."""

    address: str
    topic: str
    state: str
    """``connecting``, ``connected``, ``waiting`` (to reconnect), ``given up`` or ``closed``."""
    in_flight: int
    error: NSQError | None
    """Why it is not connected. If it is connected, that the node could not store a message."""


class Stats(NamedTuple):
    """A subscription's counts and its state."""

    received: int
    """Messages that the loop has taken."""
    finished: int
    """Messages that have been finished, dead letters included."""
    requeued: int
    """Messages that the user has requeued."""
    late: int
    """Acknowledgements that came after the message's timeout or the end of its connection."""
    in_flight: int
    """Messages that nsqd is waiting to hear about, prefetched ones included."""
    prefetched: int
    """Messages that have arrived, and that the loop has not taken yet."""
    nodes: tuple[NodeStats, ...]
    state: State
    """The first of these that applies: ``disconnected`` (from every node, or closed), ``paused``,
    ``stalled`` (unacknowledged messages fill ``max_in_flight``), ``backing off``, ``working``,
    ``idle``."""
    busy_for: float
    """The age in seconds of the oldest message that is taken and not acknowledged, or 0."""
    dead_lettered: int
    """Messages that ``dead_letter`` has taken."""
    returned: int
    """Prefetched messages that were requeued without being tried."""
