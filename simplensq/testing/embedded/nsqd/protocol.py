"""nsqd's TCP protocol: one conversation, one command at a time.

The wording of the errors is part of what clients see, so it follows nsqd's, oddities included.
"""

from __future__ import annotations

import json
import math
import ssl
import time
from collections.abc import Awaitable, Callable

from simplensq.testing.embedded.http import to_json
from simplensq.testing.embedded.nsqd import bodies
from simplensq.testing.embedded.nsqd.auth import fetch_grants
from simplensq.testing.embedded.nsqd.broker import Broker
from simplensq.testing.embedded.nsqd.channel import Channel, NotHeld
from simplensq.testing.embedded.nsqd.client import ERROR, RESPONSE, Client, State
from simplensq.testing.embedded.nsqd.options import milliseconds
from simplensq.testing.embedded.nsqd.settings import Settings, read_wishes
from simplensq.testing.embedded.refusal import Refusal
from simplensq.testing.embedded.server import NSQ_VERSION
from simplensq.testing.embedded.stream import Stream
from simplensq.testing.embedded.ticker import Ticker
from simplensq.wire import names
from simplensq.wire.codecs import Deflate, Snappy

TLS_HANDSHAKE_TIMEOUT = 5.0

_DEFAULT_DEFLATE_LEVEL = 6
_ID_LENGTH = 16


class Conversation:
    def __init__(self, stream: Stream, broker: Broker, tls: ssl.SSLContext | None) -> None:
        self._stream = stream
        self._broker = broker
        self._options = broker.options
        self._tls = tls
        self._settings = Settings.default(stream.peer.host, broker.options)
        self._client = Client(stream, self._settings)
        self._channel: Channel | None = None
        self._heartbeats: Ticker | None = None
        self._commands: dict[str, Callable[[str, list[str]], Awaitable[None]]] = {
            "IDENTIFY": self._identify,
            "AUTH": self._auth,
            "PUB": self._publish,
            "MPUB": self._publish,
            "DPUB": self._publish,
            "SUB": self._subscribe,
            "RDY": self._ready,
            "FIN": self._answer,
            "REQ": self._answer,
            "TOUCH": self._answer,
            "CLS": self._close,
        }

    async def run(self) -> None:
        self._broker.clients.append(self._client)
        try:
            if await self._stream.read(4) != b"  V2":
                raise Refusal("E_BAD_PROTOCOL")
            self._beat_every(self._settings.heartbeat_interval)
            while True:
                self._stream.allow(2 * self._settings.heartbeat_interval / 1000 or math.inf)
                verb, *arguments = (await self._stream.read_line()).split(" ")
                await self._execute(verb, arguments)
        except Refusal as refusal:
            self._client.send(ERROR, refusal.payload)
        finally:
            self._beat_every(0)
            self._broker.clients.remove(self._client)
            if self._channel:
                self._broker.unsubscribe(self._client, self._channel)

    async def _execute(self, verb: str, arguments: list[str]) -> None:
        if self._options.tls_required != "false" and not self._stream.tls and verb != "IDENTIFY":
            raise Refusal("E_INVALID", f"cannot {verb} in current state (TLS required)")
        if command := self._commands.get(verb):
            await command(verb, arguments)
        elif verb != "NOP":
            raise Refusal("E_INVALID", f"invalid command {verb}")

    async def _identify(self, verb: str, arguments: list[str]) -> None:
        self._expect(verb, State.NEW)
        options, settings = self._options, self._settings
        wishes = read_wishes(await self._read_body(verb))
        settings.grant(wishes, options)
        self._beat_every(0)  # A heartbeat must not land in the middle of a TLS handshake.
        if wishes["feature_negotiation"]:
            await self._upgrade(
                tls=self._tls if wishes["tls_v1"] else None,
                snappy=options.snappy and wishes["snappy"],
                deflate=options.deflate and wishes["deflate"],
                level=wishes["deflate_level"],
            )
        else:
            await self._reply(b"OK")
        self._beat_every(settings.heartbeat_interval)

    async def _upgrade(
        self, *, tls: ssl.SSLContext | None, snappy: bool, deflate: bool, level: int
    ) -> None:
        options, settings = self._options, self._settings
        if snappy and deflate:
            raise Refusal("E_IDENTIFY_FAILED", "cannot enable both deflate and snappy compression")
        if not deflate or level <= 0:
            level = _DEFAULT_DEFLATE_LEVEL
        level = min(level, options.max_deflate_level)
        terms = {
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
        await self._reply(to_json(terms))
        if tls:
            self._stream.allow(TLS_HANDSHAKE_TIMEOUT)
            await self._stream.start_tls(tls)
            await self._reply(b"OK")
        if snappy or deflate:
            settings.snappy, settings.deflate = snappy, deflate
            self._stream.start_compression(Snappy() if snappy else Deflate(level))
            await self._reply(b"OK")

    async def _auth(self, verb: str, arguments: list[str]) -> None:
        self._expect(verb, State.NEW)
        if arguments:
            raise Refusal("E_INVALID", "AUTH invalid number of parameters")
        secret = await self._read_body(verb)
        if self._client.grants:
            raise Refusal("E_INVALID", "AUTH already set")
        if not self._options.auth_http_address:
            raise Refusal("E_AUTH_DISABLED", "AUTH disabled")
        grants = await fetch_grants(secret, self._stream, self._options)
        if not grants.rules:
            raise Refusal("E_UNAUTHORIZED", "AUTH no authorizations found")
        self._client.grants = grants
        identity = {"identity": grants.identity, "identity_url": grants.identity_url}
        await self._reply(to_json({**identity, "permission_count": len(grants.rules)}))

    async def _publish(self, verb: str, arguments: list[str]) -> None:
        if len(arguments) < (2 if verb == "DPUB" else 1):
            raise Refusal("E_INVALID", f"{verb} insufficient number of parameters")
        name = _name("E_BAD_TOPIC MPUB" if verb == "MPUB" else verb, "topic", arguments[0])
        delay = self._publish_delay(arguments[1]) if verb == "DPUB" else 0
        if verb == "MPUB":
            await self._authorize(verb, name)
            await self._broker.open_topic(name)  # Even a batch that is refused creates it.
            await bodies.read_body_size(self._stream.read, verb, self._options)
            messages = await bodies.read_batch(self._stream.read, self._options)
        else:
            messages = [await bodies.read_message(self._stream.read, verb, self._options)]
            await self._authorize(verb, name)
        (await self._broker.open_topic(name)).publish(messages, delay)
        self._client.published[name] += len(messages)
        await self._reply(b"OK")

    async def _subscribe(self, verb: str, arguments: list[str]) -> None:
        self._expect(verb, State.NEW)
        if not self._settings.heartbeat_interval:
            raise Refusal("E_INVALID", "cannot SUB with heartbeats disabled")
        if len(arguments) < 2:
            raise Refusal("E_INVALID", "SUB insufficient number of parameters")
        topic, name = _name(verb, "topic", arguments[0]), _name(verb, "channel", arguments[1])
        await self._authorize(verb, topic, name)
        channel = self._broker.open_channel(await self._broker.open_topic(topic), name)
        if 0 < (limit := self._options.max_channel_consumers) <= len(channel.clients):
            reason = f"SUB failed consumers for {topic}:{name} exceeds limit of {limit}"
            raise Refusal("E_SUB_FAILED", reason)
        channel.clients.append(self._client)
        self._channel = channel
        self._client.state = State.SUBSCRIBED
        self._stream.on_room = channel.wake
        await self._reply(b"OK")

    async def _ready(self, verb: str, arguments: list[str]) -> None:
        channel = self._subscription(verb)
        if self._client.state is State.CLOSING:
            return
        count = _number(verb, "count", arguments[0]) if arguments else 1
        if count > (limit := self._options.max_rdy_count):
            raise Refusal("E_INVALID", f"RDY count {count} out of range 0-{limit}")
        self._client.ready_count = count
        channel.wake()

    async def _answer(self, verb: str, arguments: list[str]) -> None:
        channel = self._subscription(verb)
        if len(arguments) < (2 if verb == "REQ" else 1):
            raise Refusal("E_INVALID", f"{verb} insufficient number of params")
        if len(message_id := arguments[0]) != _ID_LENGTH:
            raise Refusal("E_INVALID", "invalid message ID")
        try:
            if verb == "FIN":
                channel.finish(self._client, message_id)
            elif verb == "TOUCH":
                channel.touch(self._client, message_id)
            else:
                delay = _number(verb, "timeout", arguments[1]) / 1000
                channel.requeue(self._client, message_id, min(delay, self._options.max_req_timeout))
        except NotHeld as reason:  # The only errors that leave the connection open.
            text = f"E_{verb}_FAILED {verb} {message_id} failed {reason}"
            await self._reply(text.encode("latin-1"), ERROR)

    async def _close(self, verb: str, arguments: list[str]) -> None:
        self._expect(verb, State.SUBSCRIBED)
        self._client.state = State.CLOSING
        self._client.ready_count = 0
        await self._reply(b"CLOSE_WAIT")

    async def _authorize(self, verb: str, topic: str, channel: str = "") -> None:
        if not self._options.auth_http_address:
            return
        if (grants := self._client.grants) is None:
            raise Refusal("E_AUTH_FIRST", f"AUTH required before {verb}")
        if grants.expires < time.monotonic():
            grants = await fetch_grants(grants.secret, self._stream, self._options)
            self._client.grants = grants
        if not any(rule.allows(topic, channel) for rule in grants.rules):
            raise Refusal("E_UNAUTHORIZED", f'AUTH failed for {verb} on "{topic}" "{channel}"')

    async def _read_body(self, verb: str) -> bytes:
        size = await bodies.read_body_size(self._stream.read, verb, self._options)
        return await self._stream.read(size)

    async def _reply(self, payload: bytes, frame_type: int = RESPONSE) -> None:
        """A client that does not read its replies gets no further command run."""
        self._client.send(frame_type, payload)
        if self._stream.congested:
            await self._stream.drain()

    def _publish_delay(self, text: str) -> float:
        delay = _number("DPUB", "timeout", text)
        if delay > (limit := milliseconds(self._options.max_req_timeout)):
            raise Refusal("E_INVALID", f"DPUB timeout {delay} out of range 0-{limit}")
        return delay / 1000

    def _expect(self, verb: str, state: State) -> None:
        if self._client.state is not state:
            raise Refusal("E_INVALID", f"cannot {verb} in current state")

    def _subscription(self, verb: str) -> Channel:
        if self._channel is None:
            raise Refusal("E_INVALID", f"cannot {verb} in current state")
        return self._channel

    def _beat_every(self, interval: int) -> None:
        """Restart the heartbeats at ``interval`` milliseconds, or end them with 0."""
        if self._heartbeats:
            self._heartbeats.cancel()
        if interval:
            self._heartbeats = Ticker(
                interval / 1000, lambda: self._client.send(RESPONSE, b"_heartbeat_")
            )


def _name(verb: str, kind: str, text: str) -> str:
    if not names.is_valid(text):
        reason = f"{verb} {kind} name {json.dumps(text, ensure_ascii=False)} is not valid"
        raise Refusal(f"E_BAD_{kind.upper()}", reason)
    return text


def _number(verb: str, meaning: str, text: str) -> int:
    if not text.isdecimal() or len(text) > 20:  # More would not fit in 64 bits.
        raise Refusal("E_INVALID", f"{verb} could not parse {meaning} {text}")
    return int(text)
