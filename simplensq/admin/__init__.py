"""The HTTP interfaces of nsqd and nsqlookupd."""

from simplensq.admin._cluster import ClusterAdmin, IncompleteError
from simplensq.admin._records import (
    ChannelStats,
    ClientStats,
    ClusterStats,
    NodeStatus,
    Producer,
    Stats,
    TopicStats,
)
from simplensq.admin._servers import LookupdAdmin, NsqdAdmin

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
