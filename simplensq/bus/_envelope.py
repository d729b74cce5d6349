"""What the bus puts in a message body: the encoded value of an event, an envelope for the rest.

A request can wait in a queue across an upgrade, so every version of the envelope that has been
released must stay readable. The manual describes the format.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from simplensq._producer.arguments import Body, check_body
from simplensq._runtime import checks
from simplensq._wire import names
from simplensq.errors import ProtocolError, RemoteError, describe

JSON_VERSION = 1
ENCODED_VERSION = 2
"""It holds the bytes from a user's ``encode``. A reader of version 1 would find no value in it."""

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Malformed(ValueError):
    """An incoming body is not what its subject carries."""


class Encoded(NamedTuple):
    """A value in an envelope, as a user's ``encode`` has written it."""

    data: bytes


class Request(NamedTuple):
    id: str
    reply_to: str
    expires: float
    """Seconds since 1970."""
    value: Any


class Reply(NamedTuple):
    id: str
    value: Any
    error: RemoteError | None


class Serializer:
    """Turns values into bytes and back: with JSON, or with the user's pair of functions."""

    def __init__(
        self, encode: Callable[[Any], Body] | None, decode: Callable[[bytes], Any] | None
    ) -> None:
        if (encode is None) != (decode is None):
            raise ValueError("give encode and decode together")
        self._is_json = encode is None
        self.encode: Callable[[Any], bytes] = dump
        self.decode: Callable[[bytes], Any] = load
        if encode is not None and decode is not None:
            checks.function("encode", encode)
            checks.function("decode", decode)
            self.encode = lambda value: _as_bytes(encode(value))
            self.decode = partial(_decode_with, decode)

    def pack(self, value: object) -> object:
        """Return what an envelope holds for ``value``."""
        return value if self._is_json else Encoded(self.encode(value))

    def unpack(self, packed: object) -> Any:
        if isinstance(packed, Encoded):
            return self.decode(packed.data)
        return packed if self._is_json else self.decode(dump(packed))

    def result(self, reply: Reply) -> Any:
        if reply.error:
            raise reply.error
        try:
            return self.unpack(reply.value)
        except Malformed as error:
            raise ProtocolError(f"the reply cannot be read, as {error}") from error


def _as_bytes(encoded: Body) -> bytes:
    """An envelope can hold an empty value, such as a Protocol Buffer with only defaults."""
    return b"" if encoded in (b"", "") else check_body(encoded, "the result of encode")


def _decode_with(decode: Callable[[bytes], Any], body: bytes) -> Any:
    try:
        return decode(body)
    except Exception as error:
        raise Malformed(f"decode raised {error!r:.200}") from error


def dump(value: object) -> bytes:
    try:
        return _encode(value).encode()
    except (ValueError, RecursionError) as error:  # NaN, or a value that contains itself.
        raise TypeError(f"the value cannot be JSON: {error}") from error


def load(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not JSON ({error})") from error


def dump_request(request: Request) -> bytes:
    fields = {"id": request.id, "reply_to": request.reply_to, "expires": request.expires}
    return _dump_with_value(fields, request.value)


def load_request(body: bytes) -> Request:
    fields = _open(body)
    reply_to, expires = fields.get("reply_to"), fields.get("expires")
    if not (isinstance(reply_to, str) and names.is_valid(reply_to) and names.EPHEMERAL in reply_to):
        raise Malformed("its reply_to is not the name of an ephemeral topic")
    if not isinstance(expires, int | float) or not 0 <= expires < 2**53:
        raise Malformed("its expires is not a time")
    return Request(fields["id"], reply_to, expires, _value(fields))


def dump_reply(request_id: str, value: object) -> bytes:
    return _dump_with_value({"id": request_id}, value)


def dump_failure(request_id: str, error: BaseException) -> bytes:
    return dump({"version": JSON_VERSION, "id": request_id, "error": describe(error)})


def load_reply(body: bytes) -> Reply:
    fields = _open(body)
    if (error := fields.get("error")) is None:
        return Reply(fields["id"], _value(fields), None)
    if not isinstance(error, dict):
        raise Malformed("its error is not an object")
    kind = str(error.get("type", "Error"))
    return Reply(fields["id"], None, RemoteError(f"{kind}: {error.get('message', '')}", kind))


def _dump_with_value(fields: Mapping[str, object], value: object) -> bytes:
    if isinstance(value, Encoded):
        text = base64.b64encode(value.data).decode()
        return dump({"version": ENCODED_VERSION, **fields, "value_base64": text})
    return dump({"version": JSON_VERSION, **fields, "value": value})


def _value(fields: dict[str, Any]) -> object:
    if fields["version"] == JSON_VERSION:
        return fields.get("value")
    try:
        return Encoded(base64.b64decode(fields["value_base64"], validate=True))
    except (KeyError, TypeError, ValueError):
        raise Malformed("its value_base64 is missing, or is not base64") from None


def _open(body: bytes) -> dict[str, Any]:
    fields = load(body)
    if not isinstance(fields, dict) or not isinstance(fields.get("id"), str):
        raise Malformed("it is not a request or reply envelope")
    if (version := fields.get("version")) not in (JSON_VERSION, ENCODED_VERSION):
        raise Malformed(f"its envelope has the unknown version {version!r:.20}")
    return fields
