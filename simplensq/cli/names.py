"""Checks of the names given to ``peek`` and ``move``. nsqd would create any name that is used.

The checks need HTTP. They are skipped if some node cannot be asked.
"""

from __future__ import annotations

from simplensq.admin import ClusterStats
from simplensq.cli import terminal
from simplensq.cli.failures import Exit, Failure
from simplensq.cli.servers import Servers
from simplensq.wire import names

_TIMEOUT = 1.0  # A firewall in front of the HTTP port must not hold up the work for long.


def check_durable(kind: str, name: str) -> None:
    if names.check(kind, name).endswith(names.EPHEMERAL):
        raise Failure(Exit.USAGE, f"{kind} {name!r} is ephemeral, so nsqd may drop its messages")


def check_source(given: Servers, topic: str, channel: str) -> None:
    """Refuse a channel that does not exist, as it would collect a copy of every later message.

    A topic's first channel is allowed, because a topic of dead letters usually has none yet.
    """
    check_durable("topic", topic)
    check_durable("channel", channel)
    if (stats := _stats(given, topic)).errors:
        return
    if (total := stats.topic(topic)) is None:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {topic!r}")
    if (found := total.channel(channel)) is None:
        if others := ", ".join(each.name for each in total.channels):
            raise Failure(Exit.REFUSED, f"{topic!r} has no channel {channel!r}, only {others}")
        terminal.report(f"the messages of {topic!r} now go to its first channel, {channel!r}")
    elif total.paused or found.paused:
        terminal.report("the topic or the channel is paused, so some messages may not be read")
    elif found.deferred:
        terminal.report(f"{found.deferred} deferred message(s) cannot be read until they are due")


def is_new_topic(given: Servers, topic: str) -> bool:
    stats = _stats(given, topic)
    return not (stats.errors or stats.topics)


def _stats(given: Servers, topic: str) -> ClusterStats:
    return given.admin(timeout=min(given.timeout, _TIMEOUT)).stats(topic)
