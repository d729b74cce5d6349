"""What the bus puts in a message body: plain JSON for an event, an envelope for the rest.

A request can wait in a queue across an upgrade, so every version of the envelope that has been
released must stay readable. The manual describes the format.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from simplensq.errors import RemoteError, describe
from simplensq.wire import names

VERSION = 1

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Malformed(ValueError):
    """An incoming body is not what its subject carries."""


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

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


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
    return dump({"version": VERSION, **request._asdict()})


def load_request(body: bytes) -> Request:
    fields = _open(body)
    reply_to, expires = fields.get("reply_to"), fields.get("expires")
    if not (isinstance(reply_to, str) and names.is_valid(reply_to) and names.EPHEMERAL in reply_to):
        raise Malformed("its reply_to is not the name of an ephemeral topic")
    if not isinstance(expires, int | float) or not 0 <= expires < 2**53:
        raise Malformed("its expires is not a time")
    return Request(fields["id"], reply_to, expires, fields.get("value"))


def dump_answer(request_id: str, value: object) -> bytes:
    return dump({"version": VERSION, "id": request_id, "value": value})


def dump_failure(request_id: str, error: BaseException) -> bytes:
    return dump({"version": VERSION, "id": request_id, "error": describe(error)})


def load_reply(body: bytes) -> Reply:
    fields = _open(body)
    if (error := fields.get("error")) is None:
        return Reply(fields["id"], fields.get("value"), None)
    if not isinstance(error, dict):
        raise Malformed("its error is not an object")
    kind = str(error.get("type", "Error"))
    return Reply(fields["id"], None, RemoteError(f"{kind}: {error.get('message', '')}", kind))


def _open(body: bytes) -> dict[str, Any]:
    fields = load(body)
    if not isinstance(fields, dict) or not isinstance(fields.get("id"), str):
        raise Malformed("it is not a request or reply envelope")
    if fields.get("version") != VERSION:
        raise Malformed(f"its envelope has version {fields.get('version')!r:.20}, not {VERSION}")
    return fields
