"""nsqlookupd's record of the topics and channels of each node.

A name that is not ephemeral stays in the record after its last node has left.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from simplensq._wire.names import EPHEMERAL


@dataclass(eq=False)
class Node:
    """A connected nsqd."""

    identity: dict[str, Any]
    last_ping: float = field(default_factory=time.monotonic)
    hidden_until: dict[str, float] = field(default_factory=dict)  # The tombstone of each topic.

    def is_tombstoned(self, topic: str) -> bool:
        return topic in self.hidden_until and time.monotonic() < self.hidden_until[topic]


class Registry:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # The key is a topic and a channel. The entry of the topic itself has "" as its channel.
        self._producers: dict[tuple[str, str], set[Node]] = {}

    def topics(self) -> list[str]:
        return [topic for topic, channel in self._producers if not channel]

    def channels(self, topic: str) -> list[str]:
        return [channel for each, channel in self._producers if each == topic and channel]

    def has(self, node: Node, topic: str) -> bool:
        return node in self._producers.get((topic, ""), ())

    def active_nodes(self, timeout: float) -> list[Node]:
        return [node for node in self.nodes if time.monotonic() - node.last_ping <= timeout]

    def create(self, topic: str, channel: str = "") -> None:
        self._producers.setdefault((topic, ""), set())
        self._producers.setdefault((topic, channel), set())

    def delete(self, topic: str, channel: str = "") -> None:
        for key in self._keys(topic, channel):
            del self._producers[key]

    def register(self, node: Node, topic: str, channel: str = "") -> None:
        self.create(topic, channel)
        if not self.has(node, topic):
            node.hidden_until.pop(topic, None)
        self._producers[topic, ""].add(node)
        self._producers[topic, channel].add(node)

    def unregister(self, node: Node, topic: str, channel: str = "") -> None:
        for key in self._keys(topic, channel):
            self._producers[key].discard(node)
        if (channel or topic).endswith(EPHEMERAL) and not self._producers.get((topic, channel)):
            self._producers.pop((topic, channel), None)

    def tombstone(self, topic: str, http_address: str, lifetime: float) -> None:
        for node in self.nodes:
            if "{broadcast_address}:{http_port}".format_map(node.identity) == http_address:
                node.hidden_until[topic] = time.monotonic() + lifetime

    def disconnect(self, node: Node) -> None:
        self.nodes.remove(node)
        for producers in self._producers.values():
            producers.discard(node)

    def clear(self) -> None:
        self._producers.clear()

    def _keys(self, topic: str, channel: str) -> list[tuple[str, str]]:
        """Return the entry of a channel or, with none given, all the entries of a topic."""
        return [key for key in self._producers if key[0] == topic and channel in ("", key[1])]
