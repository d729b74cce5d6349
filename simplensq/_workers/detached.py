"""A message that no subscription of this process holds, as in a worker process or a unit test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from simplensq.message import Message


class Call(NamedTuple):
    """What the user has asked for. ``method`` and ``arguments`` are those of :class:`Message`."""

    method: Literal["finish", "requeue", "reject", "touch", "_release"]
    arguments: dict[str, object]


def detach(
    message: Message, attempts: int, timestamp: float, on_call: Callable[[Call], object]
) -> None:
    """Give a new message its attributes, and pass every acknowledgement of it to ``on_call``."""
    message._arrival = _Detached(attempts, timestamp, on_call)


class _Detached:
    """It is both the ``Origin`` and the ``Acknowledger`` of one message."""

    received_at = 0.0

    def __init__(self, attempts: int, timestamp: float, on_call: Callable[[Call], object]) -> None:
        self._attempts = attempts
        self._timestamp = timestamp
        self._on_call = on_call

    @property
    def acks(self) -> _Detached:
        return self

    def attempts(self, message_id: str) -> int:
        return self._attempts

    def timestamp(self, message_id: str) -> float:
        return self._timestamp

    def finish(self, message_id: str, message: Message) -> None:
        self._on_call(Call("finish", {}))

    def requeue(self, message: Message, delay: float | None, is_failure: bool) -> bool:
        self._on_call(Call("requeue", {"delay": delay, "backoff": is_failure}))
        return True

    def reject(self, message: Message) -> None:
        self._on_call(Call("reject", {}))

    def touch(self, message: Message) -> None:
        self._on_call(Call("touch", {}))

    def release(self, message: Message) -> None:
        self._on_call(Call("_release", {}))
