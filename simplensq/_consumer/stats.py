"""What a subscription reports about itself."""

from __future__ import annotations

from typing import Literal, NamedTuple

from simplensq.errors import NSQError

State = Literal["working", "idle", "backing off", "paused", "stalled", "disconnected"]


class NodeStats(NamedTuple):
    """The state of a subscription's connection for one topic on one node.

    :ivar address: The node's ``host:port``.
    :ivar topic: The topic.
    :ivar state: ``connecting``, ``connected``, ``waiting`` (to reconnect), ``given up`` or
        ``closed``.
    :ivar in_flight: The messages in flight from this node and topic.
    :ivar error: Why it is not connected. If it is connected, that the node could not store a
        message.
    """

    address: str
    topic: str
    state: str
    in_flight: int
    error: NSQError | None


class Stats(NamedTuple):
    """A subscription's counts and its state.

    :ivar received: Messages that the loop has taken.
    :ivar finished: Messages that have been finished, dead letters included.
    :ivar requeued: Messages that the user has requeued.
    :ivar late: Acknowledgements that came after the message's timeout or the end of its connection.
    :ivar in_flight: Messages that nsqd is waiting to hear about, prefetched ones included.
    :ivar prefetched: Messages that have arrived, and that the loop has not taken yet.
    :ivar nodes: A :class:`NodeStats` for each topic on each node.
    :ivar state: The first of these that applies: ``disconnected`` (from every node, or closed),
        ``paused``, ``stalled`` (unacknowledged messages fill ``max_in_flight``, or no worker
        process can work), ``backing off``, ``working``, ``idle``.
    :ivar busy_for: The age in seconds of the oldest message that is taken and not acknowledged, or
        0.
    :ivar dead_lettered: Messages that ``dead_letter`` has taken.
    :ivar returned: Prefetched messages that were requeued without being tried.
    """

    received: int
    finished: int
    requeued: int
    late: int
    in_flight: int
    prefetched: int
    nodes: tuple[NodeStats, ...]
    state: State
    busy_for: float
    dead_lettered: int
    returned: int
