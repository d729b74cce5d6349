"""The HTTP interfaces of nsqd and nsqlookupd."""

from simplensq.admin.cluster import ClusterAdmin, IncompleteError
from simplensq.admin.records import (
    ChannelStats,
    ClientStats,
    ClusterStats,
    NodeStatus,
    Producer,
    Stats,
    TopicStats,
)
from simplensq.admin.servers import LookupdAdmin, NsqdAdmin

__all__ = [
    "ChannelStats",
    "ClientStats",
    "ClusterAdmin",
    "ClusterStats",
    "IncompleteError",
    "LookupdAdmin",
    "NodeStatus",
    "NsqdAdmin",
    "Producer",
    "Stats",
    "TopicStats",
]
