"""The opening of a connection: IDENTIFY, TLS, compression, AUTH and SUB, in that order.

Each conversation is a generator. It yields bytes to write, is sent the next bytes read,
and returns its result. The caller does the reading and the writing.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from simplensq._hints import Hint, Text
from simplensq._wire import codecs, commands, frames, refusals
from simplensq._wire.stream import Stream
from simplensq.errors import AuthError, ProtocolError, ServerError, TLSError

if TYPE_CHECKING:
    from simplensq._wire.tls import TLS

_T = TypeVar("_T")
Conversation = Generator[bytes, bytes, _T]


class Terms(NamedTuple):
    """What nsqd agreed to. Durations are seconds."""

    max_rdy: int = 2500
    msg_timeout: float = 60.0
    max_msg_timeout: float = 900.0


def negotiate(
    stream: Stream,
    identity: Mapping[str, object],
    tls: TLS | None,
    secret: Callable[[], bytes | None],
) -> Conversation[Terms]:
    """Negotiate a connection. ``secret`` is called only if nsqd asks for one."""
    fields = {**identity, "feature_negotiation": True, "tls_v1": tls is not None}
    # An nsqd that requires TLS accepts a plain IDENTIFY, and refuses any other plain command. The
    # NOP causes that refusal before a body or a secret is sent, and costs no round trip.
    opening = commands.MAGIC + (commands.NOP if tls is None else b"") + commands.identify(fields)
    offer = _parse_offer((yield from _ask(stream, opening)))

    if tls is not None:
        if not offer.get("tls_v1"):
            raise TLSError(
                Text("it declined TLS; give it --tls-cert and --tls-key, or ", Hint.NO_TLS)
            )
        done, flight = tls.handshake(stream.take_rest())
        while not done:
            done, flight = tls.handshake((yield flight))
        stream.upgrade(tls)
        yield from _expect_ok(stream, flight)

    if offer.get("snappy") or offer.get("deflate"):
        stream.upgrade(_codec(offer))
        yield from _expect_ok(stream)

    if offer.get("auth_required"):
        if (key := secret()) is None:
            raise AuthError(Text("it requires a secret; ", Hint.GIVE_SECRET))
        yield from _authenticate(stream, key)

    return Terms(
        _number(offer, "max_rdy_count", 2500),
        _number(offer, "msg_timeout", 60_000) / 1000,
        _number(offer, "max_msg_timeout", 900_000) / 1000,
    )


def subscribe(stream: Stream, topic: str, channel: str) -> Conversation[None]:
    """Join a channel. No message comes until RDY is sent."""
    yield from _expect_ok(stream, stream.encode(commands.sub(topic, channel)))


def _authenticate(stream: Stream, secret: bytes) -> Conversation[None]:
    try:
        yield from _ask(stream, stream.encode(commands.auth(secret)))
    except ServerError as error:
        code = error.code  # The rest is left out, in case it quotes the secret.
    else:
        return
    raise AuthError(f"it answered AUTH with {code}")


def _ask(stream: Stream, output: bytes) -> Conversation[bytes]:
    """Write ``output`` and return the next response."""
    while True:
        reply = stream.reply((yield output)) if output else stream.reply()
        while reply is None:
            reply = stream.reply((yield b""))
        if reply.is_error:
            raise refusals.explain(reply.text)
        if reply.text != frames.HEARTBEAT:
            return reply.text
        output = b""


def _expect_ok(stream: Stream, output: bytes = b"") -> Conversation[None]:
    if (response := (yield from _ask(stream, output))) != frames.OK:
        raise ProtocolError(f"it said {response[:40]!r} where nsqd says OK")


def _parse_offer(response: bytes) -> dict[str, Any]:
    if response == frames.OK:  # A server that negotiates nothing.
        return {}
    try:
        offer = json.loads(response)
    except (ValueError, RecursionError):
        offer = None
    if not isinstance(offer, dict):
        raise ProtocolError(f"its answer to IDENTIFY is no JSON object: {response[:40]!r}")
    return offer


def _codec(offer: Mapping[str, Any]) -> codecs.Layer:
    if not offer.get("deflate"):
        return codecs.Snappy()
    if not offer.get("deflate_level"):  # nsqd 1.0 answers 0, whatever level it uses.
        return codecs.Deflate(6)
    return codecs.Deflate(min(_number(offer, "deflate_level", 6), 9))


def _number(offer: Mapping[str, Any], name: str, default: int) -> int:
    value = offer.get(name, default)
    if not isinstance(value, int) or not 0 < value < 2**63:
        raise ProtocolError(f"its answer to IDENTIFY has an impossible {name}")
    return value
