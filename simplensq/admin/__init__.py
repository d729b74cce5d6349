"""The HTTP interfaces of nsqd and nsqlookupd."""

from simplensq.admin.records import ChannelStats, ClientStats, Producer, Stats, TopicStats
from simplensq.admin.servers import LookupdAdmin, NsqdAdmin

__all__ = [
    "ChannelStats",
    "ClientStats",
    "LookupdAdmin",
    "NsqdAdmin",
    "Producer",
    "Stats",
    "TopicStats",
]
