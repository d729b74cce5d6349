"""Waiting for the servers to reach some state, and describing the state when they do not."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from simplensq._runtime.clock import monotonic
from simplensq.admin import TopicStats

PATIENCE = 15
"""Seconds. nsqd may notice a new channel's first retry 5 s late, and three retries take 5 s."""


def attempts(timeout: float) -> Iterator[None]:
    """Yield at once, and then after short sleeps. The last time is after ``timeout``."""
    began = monotonic()
    yield
    while (waited := monotonic() - began) < timeout:
        time.sleep(min(0.002 + waited / 10, 0.05))
        yield


def is_drained(topics: Mapping[str, TopicStats | None], channel: str) -> bool:
    """Tell whether some nsqd has the channel, and no nsqd has a message left for it."""
    found = [topic for topic in topics.values() if topic]
    channels = [stats for topic in found if (stats := topic.channel(channel))]
    return (
        bool(channels)
        and not any(topic.depth for topic in found)
        and not any(stats.unfinished for stats in channels)
    )


def describe(topics: Mapping[str, TopicStats | None]) -> str:
    """Return the counts of a topic and of its channels on each nsqd, for an error message."""
    lines = []
    for address, topic in topics.items():
        if topic is None:
            lines.append(f"nsqd {address} does not have the topic")
            continue
        lines.append(
            f"nsqd {address}: {topic.message_count} published, {topic.depth} waiting in the topic"
            + (", paused" if topic.paused else "")
            + ("" if topic.channels else ", no channels")
        )
        lines += (
            f"  channel {channel.name!r}: {channel.depth} waiting, {channel.in_flight} in flight, "
            f"{channel.deferred} deferred, {channel.requeue_count} requeued, "
            f"{channel.timeout_count} timed out, {len(channel.clients)} consumers"
            + (", paused" if channel.paused else "")
            for channel in topic.channels
        )
    return "\n".join(lines) or "no nsqd is running"
