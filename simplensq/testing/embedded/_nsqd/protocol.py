"""nsqd's TCP protocol. The commands of a connection run one at a time.

Clients see the text of each error, so it is the same as nsqd's, even where that is odd.
"""

from __future__ import annotations

import json
import math
import ssl
import time
from collections.abc import Awaitable, Callable

from simplensq._wire import names
from simplensq._wire.codecs import Deflate, Snappy
from simplensq.testing.embedded._http import to_json
from simplensq.testing.embedded._nsqd.auth import query_auth
from simplensq.testing.embedded._nsqd.broker import Broker
from simplensq.testing.embedded._nsqd.client import ERROR, RESPONSE, Client, State
from simplensq.testing.embedded._nsqd.options import Options, milliseconds
from simplensq.testing.embedded._nsqd.queues import Channel, NotInFlight
from simplensq.testing.embedded._nsqd.settings import Settings, read_identify
from simplensq.testing.embedded._server import NSQ_VERSION, CommandError
from simplensq.testing.embedded._stream import Stream

TLS_HANDSHAKE_TIMEOUT = 5.0

_DEFAULT_DEFLATE_LEVEL = 6
_ID_LENGTH = 16

_Read = Callable[[int], Awaitable[bytes]]


class Protocol:
    def __init__(self, stream: Stream, broker: Broker, tls: ssl.SSLContext | None) -> None:
        self._stream = stream
        self._broker = broker
        self._options = broker.options
        self._tls = tls
        self._settings = Settings.default(stream.peer.host, broker.options)
        self._client = Client(stream, self._settings)
        self._channel: Channel | None = None
        self._commands: dict[str, Callable[[str, list[str]], Awaitable[None]]] = {
            "IDENTIFY": self._identify,
            "AUTH": self._auth,
            "PUB": self._publish,
            "MPUB": self._publish,
            "DPUB": self._publish,
            "SUB": self._subscribe,
            "RDY": self._ready,
            "FIN": self._acknowledge,
            "REQ": self._acknowledge,
            "TOUCH": self._acknowledge,
            "CLS": self._close,
        }

    async def run(self) -> None:
        self._broker.clients.append(self._client)
        try:
            if await self._stream.read(4) != b"  V2":
                raise CommandError("E_BAD_PROTOCOL")
            self._client.start_timers()
            while True:
                self._stream.set_deadline(2 * self._settings.heartbeat_interval / 1000 or math.inf)
                verb, *arguments = (await self._stream.read_line()).split(" ")
                await self._execute(verb, arguments)
        except CommandError as error:
            self._client.send(ERROR, error.payload)
        finally:
            self._client.stop_timers()
            self._broker.clients.remove(self._client)
            if self._channel:
                self._broker.unsubscribe(self._client, self._channel)

    async def _execute(self, verb: str, arguments: list[str]) -> None:
        if self._options.tls_required != "false" and not self._stream.tls and verb != "IDENTIFY":
            raise CommandError("E_INVALID", f"cannot {verb} in current state (TLS required)")
        if command := self._commands.get(verb):
            await command(verb, arguments)
        elif verb != "NOP":
            raise CommandError("E_INVALID", f"invalid command {verb}")

    async def _identify(self, verb: str, arguments: list[str]) -> None:
        self._require_state(verb, State.NEW)
        options, settings = self._options, self._settings
        fields = read_identify(await self._read_body(verb))
        settings.update(fields, options)
        self._client.stop_timers()  # A heartbeat must not interrupt a TLS handshake.
        if fields["feature_negotiation"]:
            await self._upgrade(
                tls=self._tls if fields["tls_v1"] else None,
                snappy=options.snappy and fields["snappy"],
                deflate=options.deflate and fields["deflate"],
                level=fields["deflate_level"],
            )
        else:
            await self._reply(b"OK")
        self._client.start_timers()

    async def _upgrade(
        self, *, tls: ssl.SSLContext | None, snappy: bool, deflate: bool, level: int
    ) -> None:
        options, settings = self._options, self._settings
        if snappy and deflate:
            raise CommandError(
                "E_IDENTIFY_FAILED", "cannot enable both deflate and snappy compression"
            )
        if not deflate or level <= 0:
            level = _DEFAULT_DEFLATE_LEVEL
        level = min(level, options.max_deflate_level)
        response = {
            "max_rdy_count": options.max_rdy_count,
            "version": NSQ_VERSION,
            "max_msg_timeout": milliseconds(options.max_msg_timeout),
            "msg_timeout": settings.msg_timeout,
            "tls_v1": tls is not None,
            "deflate": deflate,
            "deflate_level": level,
            "max_deflate_level": options.max_deflate_level,
            "snappy": snappy,
            "sample_rate": settings.sample_rate,
            "auth_required": bool(options.auth_http_address),
            "output_buffer_size": settings.output_buffer_size,
            "output_buffer_timeout": settings.output_buffer_timeout,
        }
        await self._reply(to_json(response))
        if tls:
            self._stream.set_deadline(TLS_HANDSHAKE_TIMEOUT)
            await self._stream.prepare_upgrade()
            await self._stream.start_tls(tls)
            await self._reply(b"OK")
        if snappy or deflate:
            settings.snappy, settings.deflate = snappy, deflate
            await self._stream.prepare_upgrade()
            self._stream.codec = Snappy() if snappy else Deflate(level)
            await self._reply(b"OK")

    async def _auth(self, verb: str, arguments: list[str]) -> None:
        self._require_state(verb, State.NEW)
        if arguments:
            raise CommandError("E_INVALID", "AUTH invalid number of parameters")
        secret = await self._read_body(verb)
        if self._client.auth:
            raise CommandError("E_INVALID", "AUTH already set")
        if not self._options.auth_http_address:
            raise CommandError("E_AUTH_DISABLED", "AUTH disabled")
        auth = await query_auth(secret, self._stream, self._options)
        if not auth.authorizations:
            raise CommandError("E_UNAUTHORIZED", "AUTH no authorizations found")
        self._client.auth = auth
        identity = {"identity": auth.identity, "identity_url": auth.identity_url}
        await self._reply(to_json({**identity, "permission_count": len(auth.authorizations)}))

    async def _publish(self, verb: str, arguments: list[str]) -> None:
        if len(arguments) < (2 if verb == "DPUB" else 1):
            raise CommandError("E_INVALID", f"{verb} insufficient number of parameters")
        name = _name("E_BAD_TOPIC MPUB" if verb == "MPUB" else verb, "topic", arguments[0])
        delay = self._publish_delay(arguments[1]) if verb == "DPUB" else 0
        if verb == "MPUB":
            await self._authorize(verb, name)
            await self._broker.open_topic(name)  # nsqd does this even for a bad batch.
            await _read_body_size(self._stream.read, verb, self._options)
            messages = await read_batch(self._stream.read, self._options)
        else:
            messages = [await _read_message(self._stream.read, verb, self._options)]
            await self._authorize(verb, name)
        (await self._broker.open_topic(name)).publish(messages, delay)
        self._client.published[name] += len(messages)
        await self._reply(b"OK")

    async def _subscribe(self, verb: str, arguments: list[str]) -> None:
        self._require_state(verb, State.NEW)
        if not self._settings.heartbeat_interval:
            raise CommandError("E_INVALID", "cannot SUB with heartbeats disabled")
        if len(arguments) < 2:
            raise CommandError("E_INVALID", "SUB insufficient number of parameters")
        topic, name = _name(verb, "topic", arguments[0]), _name(verb, "channel", arguments[1])
        await self._authorize(verb, topic, name)
        channel = self._broker.open_channel(await self._broker.open_topic(topic), name)
        if 0 < (limit := self._options.max_channel_consumers) <= len(channel.clients):
            reason = f"SUB failed consumers for {topic}:{name} exceeds limit of {limit}"
            raise CommandError("E_SUB_FAILED", reason)
        channel.clients.append(self._client)
        self._channel = channel
        self._client.state = State.SUBSCRIBED
        self._stream.on_drained = channel.wake
        await self._reply(b"OK")

    async def _ready(self, verb: str, arguments: list[str]) -> None:
        channel = self._subscription(verb)
        if self._client.state is State.CLOSING:
            return
        count = _number(verb, "count", arguments[0]) if arguments else 1
        if count > (limit := self._options.max_rdy_count):
            raise CommandError("E_INVALID", f"RDY count {count} out of range 0-{limit}")
        self._client.ready_count = count
        channel.wake()

    async def _acknowledge(self, verb: str, arguments: list[str]) -> None:
        channel = self._subscription(verb)
        if len(arguments) < (2 if verb == "REQ" else 1):
            raise CommandError("E_INVALID", f"{verb} insufficient number of params")
        if len(message_id := arguments[0]) != _ID_LENGTH:
            raise CommandError("E_INVALID", "invalid message ID")
        try:
            if verb == "FIN":
                channel.finish(self._client, message_id)
            elif verb == "TOUCH":
                channel.touch(self._client, message_id)
            else:
                delay = _number(verb, "timeout", arguments[1]) / 1000
                channel.requeue(self._client, message_id, min(delay, self._options.max_req_timeout))
        except NotInFlight as reason:  # Only these errors leave the connection open.
            text = f"E_{verb}_FAILED {verb} {message_id} failed {reason}"
            await self._reply(text.encode("latin-1"), ERROR)

    async def _close(self, verb: str, arguments: list[str]) -> None:
        self._require_state(verb, State.SUBSCRIBED)
        self._client.state = State.CLOSING
        self._client.ready_count = 0
        await self._reply(b"CLOSE_WAIT")

    async def _authorize(self, verb: str, topic: str, channel: str = "") -> None:
        if not self._options.auth_http_address:
            return
        if (auth := self._client.auth) is None:
            raise CommandError("E_AUTH_FIRST", f"AUTH required before {verb}")
        if auth.expires < time.monotonic():
            auth = await query_auth(auth.secret, self._stream, self._options)
            self._client.auth = auth
        if not any(each.allows(topic, channel) for each in auth.authorizations):
            raise CommandError("E_UNAUTHORIZED", f'AUTH failed for {verb} on "{topic}" "{channel}"')

    async def _read_body(self, verb: str) -> bytes:
        size = await _read_body_size(self._stream.read, verb, self._options)
        return await self._stream.read(size)

    async def _reply(self, payload: bytes, frame_type: int = RESPONSE) -> None:
        """Send a reply. If the client does not read its replies, wait before the next command."""
        self._client.send(frame_type, payload)
        if self._stream.congested:
            await self._stream.drain()

    def _publish_delay(self, text: str) -> float:
        delay = _number("DPUB", "timeout", text)
        if delay > (limit := milliseconds(self._options.max_req_timeout)):
            raise CommandError("E_INVALID", f"DPUB timeout {delay} out of range 0-{limit}")
        return delay / 1000

    def _require_state(self, verb: str, state: State) -> None:
        if self._client.state is not state:
            raise CommandError("E_INVALID", f"cannot {verb} in current state")

    def _subscription(self, verb: str) -> Channel:
        if self._channel is None:
            raise CommandError("E_INVALID", f"cannot {verb} in current state")
        return self._channel


async def read_batch(read: _Read, options: Options) -> list[bytes]:
    """Read a count and that many messages. Each length is checked before its bytes are read."""
    count = _integer(await read(4))
    if not 0 < count <= (options.max_body_size - 4) // 5:  # The smallest message takes 5 bytes.
        raise CommandError("E_BAD_BODY", f"MPUB invalid message count {count}")
    return [await _read_message(read, "MPUB", options, f"message({n})") for n in range(count)]


async def _read_body_size(read: _Read, verb: str, options: Options) -> int:
    size = _integer(await read(4))
    if size <= 0:
        raise CommandError("E_BAD_BODY", f"{verb} invalid body size {size}")
    if size > options.max_body_size:
        raise CommandError("E_BAD_BODY", f"{verb} body too big {size} > {options.max_body_size}")
    return size


async def _read_message(read: _Read, verb: str, options: Options, which: str = "message") -> bytes:
    size = _integer(await read(4))
    if size <= 0:
        raise CommandError("E_BAD_MESSAGE", f"{verb} invalid {which} body size {size}")
    if size > (limit := options.max_msg_size):
        raise CommandError("E_BAD_MESSAGE", f"{verb} message too big {size} > {limit}")
    return await read(size)


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "big", signed=True)


def _name(verb: str, kind: str, text: str) -> str:
    if not names.is_valid(text):
        reason = f"{verb} {kind} name {json.dumps(text, ensure_ascii=False)} is not valid"
        raise CommandError(f"E_BAD_{kind.upper()}", reason)
    return text


def _number(verb: str, meaning: str, text: str) -> int:
    if not text.isdecimal() or len(text) > 20:  # More would not fit in 64 bits.
        raise CommandError("E_INVALID", f"{verb} could not parse {meaning} {text}")
    return int(text)
