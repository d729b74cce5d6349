"""HTTP answers turned into records. Whatever the bytes, only an ``NSQError`` is raised.

A field that tells what an answer is about must be there. Any other may be missing or null, as
versions differ and Go writes an empty list as null, but it may not have the wrong type.
"""

from __future__ import annotations

import json
import re
from itertools import zip_longest
from typing import Any, TypeVar

from simplensq._http.records import ChannelStats, ClientStats, Producer, Stats, TopicStats
from simplensq._net import addresses
from simplensq._wire import names
from simplensq.errors import ProtocolError, ServerError

_T = TypeVar("_T")
_Object = dict[str, Any]

_CODE = re.compile(r"[A-Z][A-Z0-9_]{0,63}")
_ADVICE = {
    "TOPIC_NOT_FOUND": "check the topic's name, or create it first",
    "CHANNEL_NOT_FOUND": "check the channel's name, or create it first",
    "INVALID_OPTION": "use the name of one of its flags, with '_' for '-'",
    "TLS_REQUIRED": "use an https:// URL with its HTTPS port (usually 4152)",
    "NOT_FOUND": "check that nsqd's port (4151) and nsqlookupd's (4161) are not mixed up",
    "HTTP_400": "if this is an HTTPS port, use an https:// URL",
    "HTTP_401": "check the token, or the user name and password in the URL",
    "HTTP_403": "check the token, or the user name and password in the URL",
    "HTTP_404": "check the port and the path in the URL",
}


class HTTPSRequired(ServerError):
    """nsqd refuses plain HTTP, and has said where it takes HTTPS."""

    https_port: int


def check(status: int, body: bytes) -> None:
    """Raise ``ServerError`` if the answer is a refusal."""
    if status == 200:
        return
    if body.startswith(b"NOK - "):  # This is nsqd's answer to /ping after a disk error.
        reason = repr(body[6:300])[2:-1]
        raise ServerError(
            f"it is unhealthy ({reason}); check its disk", f"HTTP_{status}", status=status
        )
    try:
        message = _expect("its answer", _parse(body), dict)
    except ProtocolError:
        message = {}
    refusal = _refusal(status, message.get("message") or message.get("status_txt"))
    if refusal.code == "TLS_REQUIRED" and message.get("https_port") in range(1, 65536):
        refusal = HTTPSRequired(refusal.args[0], refusal.code, status=status)
        refusal.https_port = int(message["https_port"])
    raise refusal


def pong(body: bytes) -> None:
    if body.strip() != b"OK":
        raise _unexpected("its answer is not 'OK'")


def done(body: bytes) -> None:
    """Accept the answer to a command, which has been empty since 1.0."""
    if body.strip() not in (b"", b"OK") and _value(body) not in (None, "OK"):
        raise _unexpected("its answer does not confirm the command")


def info(body: bytes) -> _Object:
    return _object(body, having="version")


def option(body: bytes) -> Any:
    """Decode a setting: nsqd sends a string bare, and anything else as JSON."""
    try:
        return _value(body)
    except ProtocolError:
        if body.lstrip().startswith((b"<", b"[[", b"{")):
            raise
        return body.decode(errors="replace")


def name_list(body: bytes, key: str) -> list[str]:
    """Decode a list of topics or channels, leaving out names that nsqd would refuse."""
    return [name for name in _items(_object(body, having=key), key, str) if names.is_valid(name)]


def producers(body: bytes) -> tuple[list[Producer], list[str]]:
    """Return the producers with a usable address, and what is wrong with each of the others."""
    usable, faults = [], []
    for entry in _items(_object(body, having="producers"), "producers", dict):
        try:
            usable.append(_producer(entry))
        except ValueError as error:
            faults.append(str(error))
    return usable, faults


def stats(body: bytes) -> Stats:
    entry = _object(body, having="topics")
    return Stats(
        version=_field(entry, "version", str),
        health=_field(entry, "health", str),
        start_time=_field(entry, "start_time", int),
        topics=tuple(map(_topic, _items(entry, "topics", dict))),
        producers=tuple(map(_client, _items(entry, "producers", dict))),
    )


def _producer(entry: _Object) -> Producer:
    host = _field(entry, "broadcast_address", str).removeprefix("[").removesuffix("]")
    pairs = zip_longest(_items(entry, "topics", str), _items(entry, "tombstones", bool))
    topics = {name: gone for name, gone in pairs if name and names.is_valid(name)}
    producer = Producer(
        broadcast_address=host,
        tcp_port=addresses.make(host, _field(entry, "tcp_port", int)).port,
        http_port=addresses.make(host, _field(entry, "http_port", int)).port,
        hostname=_field(entry, "hostname", str),
        version=_field(entry, "version", str),
        topics=tuple(name for name, gone in topics.items() if not gone),
        tombstoned=tuple(name for name, gone in topics.items() if gone),
        remote_address=_field(entry, "remote_address", str),
    )
    addresses.tcp(producer.tcp_address)
    return producer


def _topic(entry: _Object) -> TopicStats:
    return TopicStats(
        name=_expect("'topic_name'", entry.get("topic_name"), str),
        depth=_field(entry, "depth", int),
        backend_depth=_field(entry, "backend_depth", int),
        message_count=_field(entry, "message_count", int),
        message_bytes=_field(entry, "message_bytes", int),
        paused=_field(entry, "paused", bool),
        channels=tuple(map(_channel, _items(entry, "channels", dict))),
    )


def _channel(entry: _Object) -> ChannelStats:
    return ChannelStats(
        name=_expect("'channel_name'", entry.get("channel_name"), str),
        depth=_field(entry, "depth", int),
        backend_depth=_field(entry, "backend_depth", int),
        in_flight=_field(entry, "in_flight_count", int),
        deferred=_field(entry, "deferred_count", int),
        message_count=_field(entry, "message_count", int),
        requeue_count=_field(entry, "requeue_count", int),
        timeout_count=_field(entry, "timeout_count", int),
        paused=_field(entry, "paused", bool),
        clients=tuple(map(_client, _items(entry, "clients", dict))),
    )


def _client(entry: _Object) -> ClientStats:
    return ClientStats(
        client_id=_field(entry, "client_id", str),
        hostname=_field(entry, "hostname", str),
        user_agent=_field(entry, "user_agent", str),
        remote_address=_field(entry, "remote_address", str),
        ready_count=_field(entry, "ready_count", int),
        in_flight=_field(entry, "in_flight_count", int),
        message_count=_field(entry, "message_count", int),
        finish_count=_field(entry, "finish_count", int),
        requeue_count=_field(entry, "requeue_count", int),
        sample_rate=_field(entry, "sample_rate", int),
        tls=_field(entry, "tls", bool),
        snappy=_field(entry, "snappy", bool),
        deflate=_field(entry, "deflate", bool),
        auth_identity=_field(entry, "auth_identity", str),
    )


def _parse(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise _unexpected("its answer is nested too deeply") from None
    except ValueError:
        kind = "a web page" if body.lstrip().startswith(b"<") else "not JSON"
        raise _unexpected(f"its answer is {kind}") from None


def _value(body: bytes) -> Any:
    """Parse an answer, and take off the wrapper that servers before 1.0 put around it."""
    value = _parse(body)
    if not (isinstance(value, dict) and "status_code" in value):
        return value
    if (status := _field(value, "status_code", int)) != 200:
        raise _refusal(status, value.get("status_txt"))
    return value.get("data")


def _object(body: bytes, *, having: str) -> _Object:
    entry: _Object = _expect("its answer", _value(body), dict)
    if having not in entry:
        raise _unexpected(f"its answer has no {having!r}")
    return entry


def _field(entry: _Object, key: str, kind: type[_T]) -> _T:
    return kind() if entry.get(key) is None else _expect(repr(key), entry[key], kind)


def _items(entry: _Object, key: str, kind: type[_T]) -> list[_T]:
    return [_expect(f"an item of {key!r}", item, kind) for item in _field(entry, key, list)]


def _expect(what: str, value: object, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise _unexpected(f"{what} is of type {type(value).__name__}, not {kind.__name__}")
    return value


def _unexpected(fault: str) -> ProtocolError:
    return ProtocolError(f"{fault}; check that this is the HTTP port of an NSQ server")


def _refusal(status: int, reason: object) -> ServerError:
    code = reason if isinstance(reason, str) and _CODE.fullmatch(reason) else f"HTTP_{status}"
    if 300 <= status < 400:
        advice = "redirects are not followed, so give the server's own URL"
    else:
        advice = _ADVICE.get(code, "see its log, and that of any proxy in front of it")
    return ServerError(f"it answered {code}; {advice}", code, status=status)
