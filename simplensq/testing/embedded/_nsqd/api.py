"""nsqd's HTTP endpoints."""

from __future__ import annotations

import io
import re
from collections.abc import Callable

from simplensq._net.addresses import Address
from simplensq.testing.embedded._http import Handler, HTTPError, Request, ping
from simplensq.testing.embedded._nsqd import stats
from simplensq.testing.embedded._nsqd.broker import Broker
from simplensq.testing.embedded._nsqd.options import milliseconds, nanoseconds
from simplensq.testing.embedded._nsqd.protocol import read_batch
from simplensq.testing.embedded._nsqd.queues import Channel, Topic
from simplensq.testing.embedded._server import CommandError

_FALSE = ("false", "0")
_ACTIONS: dict[str, Callable[[Topic | Channel], None]] = {
    "empty": lambda queue: queue.empty(),
    "pause": lambda queue: queue.set_paused(True),
    "unpause": lambda queue: queue.set_paused(False),
}


class Api:
    def __init__(self, broker: Broker, identity: Callable[[], dict[str, object]]) -> None:
        self._broker = broker
        self._options = broker.options
        self._identity = identity
        self.routes: dict[str, Handler] = {
            "GET /ping": ping,
            "GET /info": self._info,
            "GET /config/*": self._config,
            "GET /stats": self._stats,
            "POST /pub": self._publish,
            "POST /mpub": self._publish_many,
            "POST /topic/create": self._create_topic,
            "POST /topic/delete": self._delete_topic,
            "POST /channel/create": self._create_channel,
            "POST /channel/delete": self._delete_channel,
            **{f"POST /topic/{action}": self._act for action in _ACTIONS},
            **{f"POST /channel/{action}": self._act for action in _ACTIONS},
        }

    async def _info(self, request: Request) -> object:
        return self._identity() | {
            "start_time": int(self._broker.started_at),
            "max_heartbeat_interval": nanoseconds(self._options.max_heartbeat_interval),
            "max_output_buffer_size": self._options.max_output_buffer_size,
            "max_output_buffer_timeout": nanoseconds(self._options.max_output_buffer_timeout),
            "max_deflate_level": self._options.max_deflate_level,
        }

    async def _config(self, request: Request) -> object:
        value = vars(self._options).get(request.path.removeprefix("/config/"))
        if value is None:
            raise HTTPError(400, "INVALID_OPTION")
        if isinstance(value, float):
            return nanoseconds(value)
        return str(value) if isinstance(value, Address) else value

    async def _stats(self, request: Request) -> object:
        with_clients = request.get("include_clients") not in _FALSE
        found = stats.collect(
            self._broker, request.get("topic"), request.get("channel"), with_clients
        )
        return found if request.get("format") == "json" else stats.as_text(found)

    async def _publish(self, request: Request) -> str:
        if len(request.body) > self._options.max_msg_size:
            raise HTTPError(413, "MSG_TOO_BIG")
        if not request.body:
            raise HTTPError(400, "MSG_EMPTY")
        topic = await self._open_topic(request)
        delay = "0" if (given := request.get("defer")) is None else given
        limit = milliseconds(self._options.max_req_timeout)
        if not re.fullmatch(r"[0-9]{1,19}", delay) or int(delay) > limit:
            raise HTTPError(400, "INVALID_DEFER")
        topic.publish([request.body], int(delay) / 1000)
        return "OK"

    async def _publish_many(self, request: Request) -> str:
        if len(request.body) > self._options.max_body_size:
            raise HTTPError(413, "BODY_TOO_BIG")
        topic = await self._open_topic(request)
        if request.get("binary") in (None, *_FALSE):
            messages = [line for line in request.body.split(b"\n") if line]
            if any(len(message) > self._options.max_msg_size for message in messages):
                raise HTTPError(413, "MSG_TOO_BIG")
        else:
            messages = await self._unpack(request.body)
        topic.publish(messages)
        return "OK"

    async def _create_topic(self, request: Request) -> None:
        await self._open_topic(request)

    async def _delete_topic(self, request: Request) -> None:
        self._broker.delete_topic(self._topic(request.require("topic")))

    async def _create_channel(self, request: Request) -> None:
        topic, channel = request.name("topic"), request.name("channel")
        self._broker.open_channel(self._topic(topic), channel)

    async def _delete_channel(self, request: Request) -> None:
        self._broker.delete_channel(self._channel(request))

    async def _act(self, request: Request) -> None:
        _, kind, action = request.path.split("/")
        queue = self._topic(request.require("topic")) if kind == "topic" else self._channel(request)
        _ACTIONS[action](queue)

    async def _open_topic(self, request: Request) -> Topic:
        return await self._broker.open_topic(request.name("topic", "INVALID_TOPIC"))

    async def _unpack(self, body: bytes) -> list[bytes]:
        source = io.BytesIO(body)

        async def read(size: int) -> bytes:
            if len(data := source.read(size)) < size:
                raise CommandError("E_BAD_BODY" if len(body) < 4 else "E_BAD_MESSAGE")
            return data

        try:
            return await read_batch(read, self._options)
        except CommandError as error:
            raise HTTPError(413, error.code.removeprefix("E_")) from error

    def _topic(self, name: str) -> Topic:
        if name not in self._broker.topics:
            raise HTTPError(404, "TOPIC_NOT_FOUND")
        return self._broker.topics[name]

    def _channel(self, request: Request) -> Channel:
        topic, name = request.name("topic"), request.name("channel")
        if (channel := self._topic(topic).channels.get(name)) is None:
            raise HTTPError(404, "CHANNEL_NOT_FOUND")
        return channel
