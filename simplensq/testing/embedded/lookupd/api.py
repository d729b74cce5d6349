"""nsqlookupd's HTTP endpoints. They change its registry only, never an nsqd."""

from __future__ import annotations

from simplensq.testing.embedded.http import Handler, HTTPError, Request, ping
from simplensq.testing.embedded.lookupd.registry import Node, Registry
from simplensq.testing.embedded.server import NSQ_VERSION


class Api:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.routes: dict[str, Handler] = {
            "GET /ping": ping,
            "GET /info": self._info,
            "GET /lookup": self._lookup,
            "GET /topics": self._topics,
            "GET /channels": self._channels,
            "GET /nodes": self._nodes,
            "POST /topic/create": self._create_topic,
            "POST /topic/delete": self._delete_topic,
            "POST /topic/tombstone": self._tombstone,
            "POST /channel/create": self._create_channel,
            "POST /channel/delete": self._delete_channel,
        }

    async def _info(self, request: Request) -> object:
        return {"version": NSQ_VERSION}

    async def _lookup(self, request: Request) -> object:
        if (topic := request.require("topic")) not in self._registry.topics():
            raise HTTPError(404, "TOPIC_NOT_FOUND")
        producers = [
            node.identity
            for node in self._registry.active_nodes()
            if self._registry.has(node, topic) and not node.is_tombstoned(topic)
        ]
        return {"channels": self._registry.channels(topic), "producers": producers}

    async def _topics(self, request: Request) -> object:
        return {"topics": self._registry.topics()}

    async def _channels(self, request: Request) -> object:
        return {"channels": self._registry.channels(request.require("topic"))}

    async def _nodes(self, request: Request) -> object:
        return {"producers": [self._describe(node) for node in self._registry.active_nodes()]}

    async def _create_topic(self, request: Request) -> None:
        self._registry.create(request.name("topic"))

    async def _delete_topic(self, request: Request) -> None:
        self._registry.delete(request.require("topic"))

    async def _tombstone(self, request: Request) -> None:
        self._registry.tombstone(request.require("topic"), request.require("node"))

    async def _create_channel(self, request: Request) -> None:
        self._registry.create(request.name("topic"), request.name("channel"))

    async def _delete_channel(self, request: Request) -> None:
        topic, channel = request.name("topic"), request.name("channel")
        if channel not in self._registry.channels(topic):
            raise HTTPError(404, "CHANNEL_NOT_FOUND")
        self._registry.delete(topic, channel)

    def _describe(self, node: Node) -> object:
        topics = [topic for topic in self._registry.topics() if self._registry.has(node, topic)]
        tombstones = [node.is_tombstoned(topic) for topic in topics]
        return {**node.identity, "tombstones": tombstones, "topics": topics}
