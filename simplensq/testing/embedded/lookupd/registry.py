"""Which node has which topics and channels. A durable name outlives the nodes that had it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from simplensq.testing.embedded.lookupd.options import Options
from simplensq.wire.names import EPHEMERAL


@dataclass(eq=False)
class Node:
    """A connected nsqd."""

    identity: dict[str, Any]
    last_ping: float = field(default_factory=time.monotonic)
    hidden_until: dict[str, float] = field(default_factory=dict)  # Tombstones, by topic.

    def ping(self) -> None:
        self.last_ping = time.monotonic()

    def is_tombstoned(self, topic: str) -> bool:
        return topic in self.hidden_until and time.monotonic() < self.hidden_until[topic]


class Registry:
    def __init__(self, options: Options) -> None:
        self.nodes: list[Node] = []
        self._options = options
        # By topic and channel. The topic's own entry has "" for its channel.
        self._holders: dict[tuple[str, str], set[Node]] = {}

    def topics(self) -> list[str]:
        return [topic for topic, channel in self._holders if not channel]

    def channels(self, topic: str) -> list[str]:
        return [channel for each, channel in self._holders if each == topic and channel]

    def has(self, node: Node, topic: str) -> bool:
        return node in self._holders.get((topic, ""), ())

    def active_nodes(self) -> list[Node]:
        oldest = time.monotonic() - self._options.inactive_producer_timeout
        return [node for node in self.nodes if node.last_ping >= oldest]

    def create(self, topic: str, channel: str = "") -> None:
        self._holders.setdefault((topic, ""), set())
        self._holders.setdefault((topic, channel), set())

    def delete(self, topic: str, channel: str = "") -> None:
        for key in self._keys(topic, channel):
            del self._holders[key]

    def register(self, node: Node, topic: str, channel: str = "") -> None:
        self.create(topic, channel)
        if not self.has(node, topic):
            node.hidden_until.pop(topic, None)
        self._holders[topic, ""].add(node)
        self._holders[topic, channel].add(node)

    def unregister(self, node: Node, topic: str, channel: str = "") -> None:
        for key in self._keys(topic, channel):
            self._holders[key].discard(node)
        if (channel or topic).endswith(EPHEMERAL) and not self._holders.get((topic, channel)):
            self._holders.pop((topic, channel), None)

    def tombstone(self, topic: str, http_address: str) -> None:
        for node in self.nodes:
            if "{broadcast_address}:{http_port}".format_map(node.identity) == http_address:
                node.hidden_until[topic] = time.monotonic() + self._options.tombstone_lifetime

    def disconnect(self, node: Node) -> None:
        self.nodes.remove(node)
        for holders in self._holders.values():
            holders.discard(node)

    def clear(self) -> None:
        self._holders.clear()

    def _keys(self, topic: str, channel: str) -> list[tuple[str, str]]:
        """Return the entry of a channel or, with none given, all the entries of a topic."""
        return [key for key in self._holders if key[0] == topic and channel in ("", key[1])]
