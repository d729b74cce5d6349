"""What ``peek`` and ``move`` check before they subscribe, as subscribing creates a channel."""

from __future__ import annotations

from simplensq.admin import ClusterStats
from simplensq.cli import terminal
from simplensq.cli.failures import Exit, Failure
from simplensq.cli.servers import Servers
from simplensq.wire import names

_TIMEOUT = 1.0  # The check is optional, so a firewall must not hold up the work for long.


def check_durable(kind: str, name: str) -> None:
    if names.check(kind, name).endswith(names.EPHEMERAL):
        raise Failure(Exit.USAGE, f"{kind} {name!r} is ephemeral, so nsqd may drop its messages")


def count(given: Servers, topic: str, channel: str) -> int | None:
    """Return how many messages the channel has, or None if some node cannot be asked over HTTP.

    A mistyped channel would collect a copy of every later message, so that is refused. A topic's
    first channel is not, as a topic of dead letters usually has none yet.
    """
    check_durable("channel", channel)
    stats = given.admin(timeout=min(given.timeout, _TIMEOUT)).stats(topic)
    return None if stats.errors else _count(stats, topic, channel)


def _count(stats: ClusterStats, topic: str, channel: str) -> int:
    if (total := stats.topic(topic)) is None:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {topic!r}")
    if (found := total.channel(channel)) is None:
        if others := ", ".join(each.name for each in total.channels):
            raise Failure(
                Exit.REFUSED, f"topic {topic!r} has no channel {channel!r}, only {others}"
            )
        terminal.report(f"the messages of {topic!r} now go to its first channel, {channel!r}")
        return total.depth
    if total.paused or found.paused:
        terminal.report(
            "the topic or the channel is paused, so some messages may stay out of reach"
        )
    if found.deferred:
        terminal.report(f"{found.deferred} deferred message(s) are out of reach until they are due")
    return total.depth + found.depth + found.in_flight + found.deferred
