"""A message that no subscription of this process holds, as in a worker process or a unit test."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from simplensq.message import Message

if TYPE_CHECKING:
    from simplensq.consumer.in_flight import Arrival


class Call(NamedTuple):
    """What the user has asked for. ``method`` and ``arguments`` are those of :class:`Message`."""

    method: Literal["finish", "requeue", "reject", "touch", "_release"]
    arguments: dict[str, object]


def detach(
    message: Message, attempts: int, timestamp: float, on_call: Callable[[Call], object]
) -> None:
    """Give a new message its attributes, and pass every acknowledgement of it to ``on_call``."""
    message._arrival = cast("Arrival", _Detached(attempts, timestamp, on_call))


class _Detached:
    """It has the methods that a message calls on its ``Arrival`` and on its ``Acks``."""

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

    def finish(self, messages: Iterable[Message]) -> None:
        self._on_call(Call("finish", {}))

    def requeue(self, message: Message, delay: float | None, backoff: bool) -> bool:
        self._on_call(Call("requeue", {"delay": delay, "backoff": backoff}))
        return True

    def reject(self, message: Message) -> None:
        self._on_call(Call("reject", {}))

    def touch(self, message: Message) -> None:
        self._on_call(Call("touch", {}))

    def release(self, message: Message) -> None:
        self._on_call(Call("_release", {}))
