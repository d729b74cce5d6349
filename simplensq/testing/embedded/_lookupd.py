"""The embedded nsqlookupd: its flags, its HTTP endpoints, and the TCP protocol that nsqd uses."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from simplensq._net.addresses import Address
from simplensq._wire import names
from simplensq.testing.embedded import _flags as flags
from simplensq.testing.embedded import _http as http
from simplensq.testing.embedded._http import HTTPError, Request, to_json
from simplensq.testing.embedded._registry import Node, Registry
from simplensq.testing.embedded._server import NSQ_VERSION, CommandError, Port, Server
from simplensq.testing.embedded._stream import Stream

_TCP_ADDRESS = Address(flags.LOOPBACK, 4160)
_HTTP_ADDRESS = Address(flags.LOOPBACK, 4161)
_MAX_BODY = 1024 * 1024
_REQUIRED = {"broadcast_address": str, "tcp_port": int, "http_port": int, "version": str}


@dataclass
class Options:
    tcp_address: Address = _TCP_ADDRESS
    http_address: Address = _HTTP_ADDRESS
    broadcast_address: str = flags.LOOPBACK
    inactive_producer_timeout: float = 300.0
    tombstone_lifetime: float = 45.0

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Options:
        return flags.parse("nsqlookupd", arguments, cls, "log-level log-prefix verbose")


class Nsqlookupd(Server):
    """An nsqlookupd that takes the real one's ``flags``. ``stop()`` empties its registry."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self._options = options = Options.parse(flags)
        self._registry = Registry()
        routes = _Api(self._registry, options).routes
        super().__init__(
            Port(options.tcp_address, self._serve_tcp),
            Port(options.http_address, lambda stream: http.serve(stream, routes)),
        )

    def _on_stop(self) -> None:
        self._registry.clear()

    async def _serve_tcp(self, stream: Stream) -> None:
        identity = self._identity(self._options.broadcast_address)
        await _Protocol(stream, self._registry, identity).run()


class _Api:
    """The HTTP endpoints. They change only the registry, and never an nsqd."""

    def __init__(self, registry: Registry, options: Options) -> None:
        self._registry = registry
        self._options = options
        self.routes: dict[str, http.Handler] = {
            "GET /ping": http.ping,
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
            for node in self._registry.active_nodes(self._options.inactive_producer_timeout)
            if self._registry.has(node, topic) and not node.is_tombstoned(topic)
        ]
        return {"channels": self._registry.channels(topic), "producers": producers}

    async def _topics(self, request: Request) -> object:
        return {"topics": self._registry.topics()}

    async def _channels(self, request: Request) -> object:
        return {"channels": self._registry.channels(request.require("topic"))}

    async def _nodes(self, request: Request) -> object:
        nodes = self._registry.active_nodes(self._options.inactive_producer_timeout)
        return {"producers": [self._describe(node) for node in nodes]}

    async def _create_topic(self, request: Request) -> None:
        self._registry.create(request.name("topic"))

    async def _delete_topic(self, request: Request) -> None:
        self._registry.delete(request.require("topic"))

    async def _tombstone(self, request: Request) -> None:
        topic, node = request.require("topic"), request.require("node")
        self._registry.tombstone(topic, node, self._options.tombstone_lifetime)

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


class _Protocol:
    """The connection of one nsqd. Each reply is a length followed by that many bytes."""

    def __init__(self, stream: Stream, registry: Registry, identity: Mapping[str, object]) -> None:
        self._stream = stream
        self._registry = registry
        self._identity = identity
        self._node: Node | None = None

    async def run(self) -> None:
        try:
            if await self._stream.read(4) != b"  V1":
                raise CommandError("E_BAD_PROTOCOL")
            while True:
                verb, *arguments = (await self._stream.read_line()).strip().split(" ")
                self._reply(await self._execute(verb, arguments))
                await self._stream.drain()
        except CommandError as error:
            self._reply(error.payload)
        finally:
            if self._node:
                self._registry.disconnect(self._node)

    async def _execute(self, verb: str, arguments: list[str]) -> bytes:
        if verb == "IDENTIFY":
            await self._identify()
            return to_json(self._identity)
        if verb == "PING":
            if self._node:
                self._node.last_ping = time.monotonic()
        elif verb not in ("REGISTER", "UNREGISTER"):
            raise CommandError("E_INVALID", f"invalid command {verb}")
        elif self._node is None:
            raise CommandError("E_INVALID", "client must IDENTIFY")
        elif verb == "REGISTER":
            self._registry.register(self._node, *_topic_and_channel(verb, arguments))
        else:
            self._registry.unregister(self._node, *_topic_and_channel(verb, arguments))
        return b"OK"

    async def _identify(self) -> None:
        if self._node:
            raise CommandError("E_INVALID", "cannot IDENTIFY again")
        size = int.from_bytes(await self._stream.read(4), "big")
        if size > _MAX_BODY:
            raise CommandError("E_BAD_BODY", "IDENTIFY failed to read body")
        try:
            given = json.loads(await self._stream.read(size))
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise CommandError("E_BAD_BODY", "IDENTIFY failed to decode JSON body")
        if not all(given.get(key) and type(given[key]) is kind for key, kind in _REQUIRED.items()):
            raise CommandError("E_BAD_BODY", "IDENTIFY missing fields")
        origin = {"remote_address": str(self._stream.peer), "hostname": given.get("hostname", "")}
        self._node = Node(origin | {key: given[key] for key in _REQUIRED})
        self._registry.nodes.append(self._node)

    def _reply(self, payload: bytes) -> None:
        self._stream.write(len(payload).to_bytes(4, "big") + payload)


def _topic_and_channel(verb: str, arguments: list[str]) -> tuple[str, str]:
    if not arguments:
        raise CommandError("E_INVALID", f"{verb} insufficient number of params")
    topic, channel, *_ = *arguments, ""
    if not names.is_valid(topic):
        raise CommandError("E_BAD_TOPIC", f"{verb} topic name '{topic}' is not valid")
    if channel and not names.is_valid(channel):
        raise CommandError("E_BAD_CHANNEL", f"{verb} channel name '{channel}' is not valid")
    return topic, channel
