"""nsqlookupd's TCP protocol, with which an nsqd registers. A reply is a length and bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping

from simplensq.testing.embedded.http import to_json
from simplensq.testing.embedded.lookupd.registry import Node, Registry
from simplensq.testing.embedded.refusal import Refusal
from simplensq.testing.embedded.stream import Stream
from simplensq.wire import names

_MAX_BODY = 1024 * 1024
_REQUIRED = {"broadcast_address": str, "tcp_port": int, "http_port": int, "version": str}


class Conversation:
    def __init__(self, stream: Stream, registry: Registry, identity: Mapping[str, object]) -> None:
        self._stream = stream
        self._registry = registry
        self._identity = identity
        self._node: Node | None = None

    async def run(self) -> None:
        try:
            if await self._stream.read(4) != b"  V1":
                raise Refusal("E_BAD_PROTOCOL")
            while True:
                verb, *arguments = (await self._stream.read_line()).strip().split(" ")
                self._reply(await self._execute(verb, arguments))
                await self._stream.drain()
        except Refusal as refusal:
            self._reply(refusal.payload)
        finally:
            if self._node:
                self._registry.disconnect(self._node)

    async def _execute(self, verb: str, arguments: list[str]) -> bytes:
        if verb == "IDENTIFY":
            await self._identify()
            return to_json(self._identity)
        if verb == "PING":
            if self._node:
                self._node.ping()
        elif verb not in ("REGISTER", "UNREGISTER"):
            raise Refusal("E_INVALID", f"invalid command {verb}")
        elif self._node is None:
            raise Refusal("E_INVALID", "client must IDENTIFY")
        elif verb == "REGISTER":
            self._registry.register(self._node, *_topic_and_channel(verb, arguments))
        else:
            self._registry.unregister(self._node, *_topic_and_channel(verb, arguments))
        return b"OK"

    async def _identify(self) -> None:
        if self._node:
            raise Refusal("E_INVALID", "cannot IDENTIFY again")
        size = int.from_bytes(await self._stream.read(4), "big")
        if size > _MAX_BODY:
            raise Refusal("E_BAD_BODY", "IDENTIFY failed to read body")
        try:
            given = json.loads(await self._stream.read(size))
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise Refusal("E_BAD_BODY", "IDENTIFY failed to decode JSON body")
        if not all(given.get(key) and type(given[key]) is kind for key, kind in _REQUIRED.items()):
            raise Refusal("E_BAD_BODY", "IDENTIFY missing fields")
        origin = {"remote_address": str(self._stream.peer), "hostname": given.get("hostname", "")}
        self._node = Node(origin | {key: given[key] for key in _REQUIRED})
        self._registry.nodes.append(self._node)

    def _reply(self, payload: bytes) -> None:
        self._stream.write(len(payload).to_bytes(4, "big") + payload)


def _topic_and_channel(verb: str, arguments: list[str]) -> tuple[str, str]:
    if not arguments:
        raise Refusal("E_INVALID", f"{verb} insufficient number of params")
    topic, channel, *_ = *arguments, ""
    if not names.is_valid(topic):
        raise Refusal("E_BAD_TOPIC", f"{verb} topic name '{topic}' is not valid")
    if channel and not names.is_valid(channel):
        raise Refusal("E_BAD_CHANNEL", f"{verb} channel name '{channel}' is not valid")
    return topic, channel
