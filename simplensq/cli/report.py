"""A cluster's statistics as ``stats`` shows them: one entry for each topic and channel."""

from __future__ import annotations

from typing import Any

from simplensq.admin import ChannelStats, ClusterStats, TopicStats

Entry = dict[str, Any]
_Counted = TopicStats | ChannelStats


class Report:
    """One reading of every node, taken at the time ``at``."""

    def __init__(self, stats: ClusterStats, at: float) -> None:
        self.stats = stats
        self._at = at
        self._by_node: dict[tuple[str, str], dict[str, _Counted]] = {}
        for node in stats.nodes:
            for topic in node.stats.topics if node.stats else ():
                for each in list[_Counted]([topic, *topic.channels]):
                    self._by_node.setdefault(_key(topic, each), {})[node.tcp_address] = each

    def topics(self, earlier: Report | None = None) -> list[Entry]:
        """Return the totals, with the rates since ``earlier`` if that is given."""
        return [
            self._entry(topic, topic, earlier)
            | {"channels": [self._entry(topic, channel, earlier) for channel in topic.channels]}
            for topic in self.stats.topics
        ]

    def clients(self) -> list[Entry]:
        """Return one entry for each consumer's connection."""
        return [
            {"topic": topic, "channel": channel, "node": node, **vars(client)}
            for (topic, channel), nodes in sorted(self._by_node.items())
            for node, stats in nodes.items()
            if isinstance(stats, ChannelStats)
            for client in stats.clients
        ]

    def _entry(self, topic: TopicStats, total: _Counted, earlier: Report | None) -> Entry:
        key = _key(topic, total)
        nodes = self._by_node[key].values()
        entry = {
            "name": total.name,
            "nodes": len(nodes),
            "depth": total.depth,
            "messages": total.message_count,
            "paused": sum(each.paused for each in nodes),
        }
        if isinstance(total, ChannelStats):
            entry |= {
                "in_flight": total.in_flight,
                "deferred": total.deferred,
                "clients": len(total.clients),
                "requeued": total.requeue_count,
                "timed_out": total.timeout_count,
            }
        return entry | self._rates(key, earlier) if earlier else entry

    def _rates(self, key: tuple[str, str], earlier: Report) -> dict[str, float]:
        """Compare node by node, so that one which appears or restarts makes no spike."""
        came = went = 0
        for node, now in self._by_node[key].items():
            then = earlier._by_node.get(key, {}).get(node, now)
            if (new := now.message_count - then.message_count) >= 0:
                came += new
                went += max(new + _held(then) - _held(now), 0)
        elapsed = self._at - earlier._at
        return {"in_rate": round(came / elapsed, 1), "out_rate": round(went / elapsed, 1)}


def _key(topic: TopicStats, each: _Counted) -> tuple[str, str]:
    return topic.name, "" if each is topic else each.name


def _held(stats: _Counted) -> int:
    return stats.depth + (
        stats.in_flight + stats.deferred if isinstance(stats, ChannelStats) else 0
    )
