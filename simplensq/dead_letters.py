"""The record that says why a message became a dead letter.

A record can wait in its topic across an upgrade, so every version that has been released must
stay readable. The manual describes the format.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from typing import NamedTuple

from simplensq._runtime.logs import RateLimitedLog
from simplensq._wire import names
from simplensq.errors import PublishError, ServerError, describe
from simplensq.message import Message

FORMAT = "simplensq.dead_letter"
VERSION = 1

_FIELDS = {
    "id": str,
    "topic": str,
    "channel": str,
    "attempts": int,
    "timestamp": str,
    "error": (dict, type(None)),
}

_log = RateLimitedLog()


class DeadLetterTopic:
    """A ``dead_letter`` that publishes a JSON record with the body, its origin and its error.

    ``simplensq move --unwrap`` publishes the original bodies again. If a record is too large for
    nsqd, the body alone is published in its place.
    """

    def __init__(self, topic: str) -> None:
        self.topic = names.check("topic", topic)

    def __repr__(self) -> str:
        return f"DeadLetterTopic({self.topic!r})"


class Original(NamedTuple):
    """The message inside a record."""

    topic: str
    body: bytes


def publish_record(publish: Callable[[str, bytes], None], topic: str, message: Message) -> None:
    try:
        publish(topic, dump_record(message))
    except PublishError as error:
        if not (isinstance(error.__cause__, ServerError) and error.__cause__.limit):
            raise
        publish(topic, message.body)
        _log.warning("%s went to %s without its record, which is too large", message.id, topic)


def dump_record(message: Message) -> bytes:
    error = None if message.error is None else describe(message.error)
    fields = as_json_fields(message, channel=message.channel, error=error)
    return json.dumps({"format": FORMAT, "version": VERSION, **fields}).encode()


def as_json_fields(message: Message, **others: object) -> dict[str, object]:
    """Describe a message without losing any of its body, which comes last."""
    fields = {
        "id": message.id,
        "topic": message.topic,
        "attempts": message.attempts,
        "timestamp": message.timestamp.isoformat(timespec="microseconds"),
        **others,
    }
    return fields | body_field(message.body)


def body_field(body: bytes) -> dict[str, object]:
    try:
        return {"body": body.decode()}
    except UnicodeDecodeError:
        return {"body_base64": base64.b64encode(body).decode()}


def unwrap(data: bytes) -> Original | None:
    """Return what a record holds, or None unless ``data`` is a whole record of a known version."""
    try:
        record = json.loads(data.decode())
        is_record = (
            (record["format"], record["version"]) == (FORMAT, VERSION)
            and all(isinstance(record[name], kind) for name, kind in _FIELDS.items())  # type: ignore[arg-type]
            and names.is_valid(record["topic"])
            and ("body" in record) != ("body_base64" in record)
        )
        if not is_record:
            return None
        if "body" in record:
            body = str.encode(record["body"])
        else:
            body = base64.b64decode(record["body_base64"], validate=True)
        return Original(record["topic"], body) if body else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
