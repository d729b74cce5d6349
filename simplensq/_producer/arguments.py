"""Checks of the arguments for publishing. They all run before any I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from simplensq._wire import commands, names

Body = bytes | bytearray | memoryview | str


def check_topic(topic: str) -> str:
    try:
        return _checked_topic(topic)
    except TypeError:  # The cache cannot hash it, or the check refused it.
        return names.check("topic", topic)


@lru_cache(maxsize=1024)
def _checked_topic(topic: str) -> str:
    return names.check("topic", topic)


def check_body(body: Any, name: str = "body") -> bytes:
    """Return ``body`` as bytes that the caller can no longer change."""
    if type(body) is not bytes:
        try:
            body = body.encode() if isinstance(body, str) else memoryview(body).tobytes()
        except TypeError:
            kind = type(body).__name__
            raise TypeError(f"{name} must be bytes or str, not {kind}; encode it first") from None
    if not body:
        raise ValueError(f"{name} is empty, and nsqd takes no empty message")
    if len(body) > commands.MAX_BODY:
        raise ValueError(f"{name} has {len(body)} bytes; NSQ's protocol ends at 2 GiB")
    checked: bytes = body
    return checked


def check_iterable(bodies: Iterable[Body]) -> None:
    """Refuse what is iterable, but not over the messages that the caller had in mind."""
    if hasattr(type(bodies), "columns"):
        raise TypeError(
            f"bodies must be an iterable of messages, and a {type(bodies).__name__} iterates over "
            "its columns; encode each row first"
        )
    # A pandas Series has keys too, and iterates over its values.
    is_mapping = hasattr(type(bodies), "keys") and not hasattr(type(bodies), "ndim")
    if isinstance(bodies, Body) or is_mapping:
        raise TypeError(
            f"bodies must be an iterable of messages, not {type(bodies).__name__}; "
            "use publish() for a single one"
        )


def check_bodies(bodies: Sequence[Any]) -> Sequence[bytes]:
    """Check every body of a list, at C speed if they are all plain bytes."""
    if set(map(type, bodies)) == {bytes} and all(bodies):
        return bodies
    try:
        return list(map(check_body, bodies))
    except (TypeError, ValueError):
        for index, body in enumerate(bodies):
            check_body(body, f"bodies[{index}]")
        raise
