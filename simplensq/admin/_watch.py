"""Deciding whether a topic is safe to watch through an ephemeral channel.

A topic with no channel keeps its messages for the first one. If that channel is ephemeral, they
are gone when it ends. So a watcher must never become the only reader of messages that were waiting
before it began.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from simplensq._hints import Text
from simplensq._http.records import NodeStatus, TopicStats
from simplensq._net import addresses, resolver, sockets
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq._wire.names import EPHEMERAL, Topics
from simplensq.admin._cluster import ClusterAdmin
from simplensq.errors import BacklogError, NSQError


def has_durable_channel(topic: TopicStats) -> bool:
    return any(not channel.name.endswith(EPHEMERAL) for channel in topic.channels)


def has_backlog_at_risk(topic: TopicStats) -> bool:
    """Tell whether a new channel would be the only one to get messages that are waiting."""
    is_holding = topic.paused or not topic.channels
    return topic.depth > 0 and is_holding and not has_durable_channel(topic)


class Watch:
    """The check for one watcher: ``begin``, and then ``before_join`` for each node and topic.

    :param topic: A name or a pattern.
    :param advice: What the user can do if the watcher is refused.
    :param needs_durable_channel: Do not become the only reader of later messages either.
    """

    def __init__(
        self,
        admin: ClusterAdmin,
        topic: str,
        advice: str,
        needs_durable_channel: bool = False,
    ) -> None:
        self._admin = admin
        topics = Topics(topic)
        self._name = None if topics.patterns else topic
        self._is_watched = topics.matches if topics.patterns else topic.__eq__
        self._is_needed = not topic.endswith(EPHEMERAL)  # Such a topic is for broadcast only.
        self._advice = advice
        self._needs_durable_channel = needs_durable_channel
        self._began_at = math.inf  # In whole seconds, as nsqd reports its own start.
        self._cleared: set[str] = set()  # These nodes had no backlog at risk at the start.
        self._warned: set[tuple[str, str, bool]] = set()

    def begin(self) -> None:
        """Raise :class:`BacklogError` if any node that is up is unsafe, or cannot be checked."""
        for node in self._admin.stats(self._name).nodes if self._is_needed else ():
            if node.error and not self._accepts_connections(node):
                continue  # It cannot be joined now, and it will be checked when it can.
            if risk := self._find_risk(node, self._is_watched):
                raise BacklogError(Text(risk, "; ", self._advice))
            self._cleared.add(node.tcp_address)
        self._began_at = int(time.time())

    def before_join(self, address: str, topic: str) -> None:
        """Raise :class:`BacklogError` while the topic is not safe on that node."""
        if self._needs_durable_channel:  # That can be deleted, so no node is cleared for good.
            if (address, topic) not in self.find_safe()[0]:
                raise BacklogError(f"nsqd {address} is not known to have a durable channel")
        elif self._is_needed and address not in self._cleared:
            nodes = {node.tcp_address: node for node in self._admin.stats(topic).nodes}
            node = nodes.get(address, NodeStatus(address, None, None))
            if risk := self._find_risk(node, topic.__eq__):
                if not node.stats and not self._accepts_connections(node):
                    raise BacklogError(f"nsqd {address} cannot be reached")
                self._warn_once(node, topic, risk)
                raise BacklogError(risk)

    def find_safe(self) -> tuple[set[tuple[str, str]], Sequence[NSQError]]:
        """Return each node and topic that exists and is safe, and why any could not be checked."""
        stats, safe = self._admin.stats(self._name), set()
        for node in stats.nodes:
            if risk := self._find_risk(node, self._is_watched):
                self._warn_once(node, "", risk)
            elif node.stats:
                names = filter(self._is_watched, (topic.name for topic in node.stats.topics))
                safe |= {(node.tcp_address, name) for name in names}
        # If there are nodes, a lookupd that is down puts nothing at risk.
        errors = [node.error for node in stats.nodes if node.error]
        return safe, errors if stats.nodes else stats.errors

    def _find_risk(self, node: NodeStatus, is_watched: Callable[[str], bool]) -> str | None:
        """Return why the node must not be joined, or None if it is safe."""
        place = f"nsqd {node.tcp_address}"
        if node.stats is None:
            reason = node.error or "its HTTP address is unknown"
            return Text(f"{place} cannot be checked for messages that are waiting (", reason, ")")
        for topic in node.stats.topics:
            if not (self._is_needed and is_watched(topic.name)):
                continue
            # If the node started after the watcher, its count covers all that is not from disk.
            is_new = node.stats.start_time >= self._began_at and topic.message_count >= topic.depth
            if self._needs_durable_channel:
                is_unsafe = not has_durable_channel(topic)
            else:
                is_unsafe = has_backlog_at_risk(topic) and not is_new
            if is_unsafe:
                return (
                    f"topic {topic.name!r} has no durable channel on {place}, "
                    "so an ephemeral channel would take its waiting messages and destroy them"
                )
        return None

    def _warn_once(self, node: NodeStatus, topic: str, risk: str) -> None:
        """A node that is starting cannot be checked yet. That must not hide a later reason."""
        if (key := (node.tcp_address, topic, node.stats is None)) not in self._warned:
            self._warned.add(key)
            log.warning("not watching for now: %s; %s", risk, self._advice)

    def _accepts_connections(self, node: NodeStatus) -> bool:
        try:
            deadline = monotonic() + self._admin.timeout
            routes = resolver.find_routes(addresses.nsqd(node.tcp_address), deadline)
            sockets.connect(routes, deadline).close()
        except (OSError, ValueError):
            return False
        return True
