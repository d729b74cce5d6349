"""The HTTP interfaces of nsqd and nsqlookupd."""

from simplensq._http.records import (
    ChannelStats,
    ClientStats,
    ClusterStats,
    NodeStatus,
    Producer,
    Stats,
    TopicStats,
)
from simplensq._http.servers import LookupdAdmin, NsqdAdmin
from simplensq.admin._cluster import ClusterAdmin, IncompleteError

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
