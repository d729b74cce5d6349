"""Checks of the topic and the channel that a command reads. nsqd creates any name that is used.

The checks need HTTP. Those that only catch a mistyped name are skipped if a node cannot be asked.
"""

from __future__ import annotations

from collections.abc import Callable

from simplensq import Client
from simplensq._cli import terminal
from simplensq._cli.failures import Exit, Failure
from simplensq._cli.servers import Servers
from simplensq._wire.names import EPHEMERAL, check, check_durable, is_valid


def check_source(given: Servers, topic: str, channel: str) -> str | None:
    """Refuse a channel that does not exist, as it would collect a copy of every later message.

    A topic's first channel is allowed, because a topic of dead letters usually has none yet.
    Return why some messages of the channel cannot be read, if any cannot.
    """
    check_durable("topic", topic)
    check_durable("channel", channel)
    if (stats := given.quick_stats(topic)).errors:
        return None
    if (total := stats.topic(topic)) is None:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {topic!r}")
    if (found := total.channel(channel)) is None:
        if others := ", ".join(each.name for each in total.channels):
            raise Failure(Exit.REFUSED, f"{topic!r} has no channel {channel!r}, only {others}")
        terminal.report(f"the messages of {topic!r} now go to its first channel, {channel!r}")
        return None
    if total.paused or found.paused:
        return "the topic or the channel is paused, so some messages may not be read"
    if found.deferred:
        return f"{found.deferred} deferred message(s) cannot be read until they are due"
    return None


def report_new_channel(given: Servers, topic: str, channel: str) -> bool:
    """Say so if a channel is about to be added beside others. Tell whether the topic is unused."""
    check("channel", channel)
    if not is_valid(topic) or (stats := given.quick_stats(topic)).errors:  # It may be a pattern.
        return False
    if (total := stats.topic(topic)) is None:
        return True
    others = [each.name for each in total.channels if not each.name.endswith(EPHEMERAL)]
    if others and not (channel in others or channel.endswith(EPHEMERAL)):
        terminal.report(
            f"creating channel {channel!r} beside {', '.join(others)}; "
            f"it keeps a copy of every later message of {topic!r} until it is deleted"
        )
    return not (total.message_count or total.depth)


def guard_backlog(
    nsq: Client, topic: str, channel: str, advice: str
) -> Callable[[str, str], None] | None:
    """Return the ``before_join`` that keeps an ephemeral channel from destroying a backlog."""
    if not channel.endswith(EPHEMERAL):
        return None
    from simplensq.admin._watch import Watch

    watch = Watch(nsq.admin, topic, advice)
    watch.begin()
    return watch.before_join


def is_new_topic(given: Servers, topic: str) -> bool:
    stats = given.quick_stats(topic)
    return not (stats.errors or stats.topics)
