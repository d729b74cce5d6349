"""Checks of the names given to ``peek`` and ``move``. nsqd would create any name that is used.

The checks need HTTP. They are skipped if some node cannot be asked.
"""

from __future__ import annotations

from simplensq._cli import terminal
from simplensq._cli.failures import Exit, Failure
from simplensq._cli.servers import Servers
from simplensq._wire.names import check_durable


def check_source(given: Servers, topic: str, channel: str) -> None:
    """Refuse a channel that does not exist, as it would collect a copy of every later message.

    A topic's first channel is allowed, because a topic of dead letters usually has none yet.
    """
    check_durable("topic", topic)
    check_durable("channel", channel)
    if (stats := given.quick_stats(topic)).errors:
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
    stats = given.quick_stats(topic)
    return not (stats.errors or stats.topics)
