"""The statistics of many nodes, added up for each topic and channel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from simplensq.admin import Stats

_Key = tuple[str, str]  # A topic and a channel, which is "" for the topic itself.
_Counts = dict[str, int]


class Tally:
    """One reading of every node, taken at the time ``at``."""

    def __init__(self, readings: Mapping[str, Stats], at: float) -> None:
        self._at = at
        self._counts: dict[_Key, dict[str, _Counts]] = defaultdict(dict)
        for node, stats in readings.items():
            for key, counts in _count(stats):
                self._counts[key][node] = counts

    def topics(self, earlier: Tally | None = None) -> list[dict[str, Any]]:
        """Return the totals, sorted by name, and with the rates since ``earlier`` if given."""
        topics: list[dict[str, Any]] = []
        for key, nodes in sorted(self._counts.items()):
            total: Counter[str] = Counter()
            for counts in nodes.values():
                total.update(counts)
            topic, channel = key
            entry = {"name": channel or topic, "nodes": len(nodes), **total}
            if earlier:
                entry |= self._rates(key, earlier)
            if channel:
                topics[-1]["channels"].append(entry)
            else:
                topics.append({**entry, "channels": []})
        return topics

    def _rates(self, key: _Key, earlier: Tally) -> dict[str, float]:
        """Compare node by node, so that one which appears or restarts makes no spike."""
        came = went = 0
        for node, now in self._counts[key].items():
            then = earlier._counts.get(key, {}).get(node, now)
            if (new := now["messages"] - then["messages"]) >= 0:
                came += new
                went += max(new + _held(then) - _held(now), 0)
        elapsed = self._at - earlier._at
        return {"in_rate": round(came / elapsed, 1), "out_rate": round(went / elapsed, 1)}


def _count(stats: Stats) -> Iterator[tuple[_Key, _Counts]]:
    for topic in stats.topics:
        counts = {"depth": topic.depth, "messages": topic.message_count}
        yield (topic.name, ""), {**counts, "paused": int(topic.paused)}
        for channel in topic.channels:
            counts = {
                "depth": channel.depth,
                "in_flight": channel.in_flight,
                "deferred": channel.deferred,
                "clients": len(channel.clients),
                "messages": channel.message_count,
                "requeued": channel.requeue_count,
                "timed_out": channel.timeout_count,
            }
            yield (topic.name, channel.name), {**counts, "paused": int(channel.paused)}


def _held(counts: _Counts) -> int:
    return sum(counts.get(name, 0) for name in ("depth", "in_flight", "deferred"))
