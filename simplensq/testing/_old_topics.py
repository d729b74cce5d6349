"""The topics that the servers had before a cluster was opened. Tests must not destroy them."""

from __future__ import annotations

from simplensq._runtime.logs import log
from simplensq.admin import TopicStats
from simplensq.admin._watch import has_backlog_at_risk
from simplensq.errors import BacklogError
from simplensq.testing._node import LookupdNode, NsqdNode, ignore_not_found, running


class OldTopics:
    """Made when the cluster is opened, it remembers what each server had at that time."""

    def __init__(self, nsqds: list[NsqdNode], lookupds: list[LookupdNode]) -> None:
        self._lookupds = lookupds
        self._counts: dict[NsqdNode, dict[str, int]] = {nsqd: {} for nsqd in nsqds}
        for nsqd in nsqds:
            # The user's own containers may have created topics already, but those are not old.
            for topic in () if nsqd._server.is_new else nsqd.admin.stats().topics:
                self._counts[nsqd][topic.name] = _count_messages(topic)
        self._names = {name for counts in self._counts.values() for name in counts}
        for lookupd in lookupds:
            if lookupd._server.borrowed:  # Any other has just started, and stores nothing on disk.
                self._names.update(lookupd.admin.topics())

    def delete_the_others(self) -> None:
        """Delete every topic that is not an old one."""
        # A service in a container runs on between tests, and may need a minute to subscribe again.
        in_use = {
            topic.name
            for nsqd in self._counts
            for topic in nsqd.admin.stats().topics
            for channel in topic.channels
            if any(client.hostname in nsqd._server.project_hosts for client in channel.clients)
        }
        # nsqlookupd goes first, or nsqd and consumers would create again what it still lists.
        for lookupd in self._lookupds:
            for name in set(lookupd.admin.topics()) - self._names - in_use:
                lookupd.admin.delete_topic(name)
        for nsqd, old_counts in self._counts.items():
            for topic in nsqd.admin.stats().topics:
                if topic.name in old_counts:
                    _warn_if_it_grew(nsqd, topic, old_counts[topic.name])
                elif topic.name in in_use:
                    _empty(nsqd, topic)
                else:
                    ignore_not_found(nsqd.admin.delete_topic, topic.name)

    def check_safe_to_read(self, name: str) -> None:
        """Raise ``BacklogError`` if a new channel would take old messages from the topic."""
        for nsqd in running(self._counts):
            topic = nsqd._topic_stats(name) if self._counts[nsqd].get(name) else None
            if topic and has_backlog_at_risk(topic):
                raise BacklogError(
                    f"topic {name!r} has no channel on {nsqd._name}, and holds messages from "
                    "before this cluster was opened; create the channel that they are waiting "
                    f"for, or delete them with 'simplensq topic delete {name}'"
                )


def _count_messages(topic: TopicStats) -> int:
    return topic.depth + sum(each.unfinished for each in topic.channels)


def _empty(nsqd: NsqdNode, topic: TopicStats) -> None:
    nsqd.admin.empty_topic(topic.name)
    for channel in topic.channels:
        ignore_not_found(nsqd.admin.empty_channel, topic.name, channel.name)


def _warn_if_it_grew(nsqd: NsqdNode, topic: TopicStats, old_count: int) -> None:
    if (count := _count_messages(topic)) > old_count:
        log.warning(
            "reset() leaves %d messages in topic %r on %s, which had the topic before the "
            "cluster was opened; delete the topic before you run the tests",
            count,
            topic.name,
            nsqd._name,
        )
