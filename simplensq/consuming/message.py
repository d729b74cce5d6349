"""What the loop yields."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

from simplensq import checks
from simplensq.wire import frames

if TYPE_CHECKING:
    from datetime import datetime

    from simplensq.consuming.answers import Outbox

_Self = TypeVar("_Self")


class Parcel:
    """The messages of one read, and what they share, so that each costs little but its pair."""

    __slots__ = (
        "_ids",
        "_index",
        "_stamps",
        "finish",
        "is_stale",
        "outbox",
        "received_at",
        "unread",
    )

    def __init__(
        self, outbox: Outbox, ids: list[str], stamps: list[bytes], bodies: list[bytes], now: float
    ) -> None:
        self.outbox = outbox
        self.finish = outbox.finish
        self.received_at = now
        self.is_stale = False
        """It repeats messages that timed out unread, so the network has been stalled."""
        self.unread = deque(map(Message, zip(ids, bodies, strict=True)))
        """Whoever pops a message from here owns it, and sets its ``_parcel`` to yield it."""
        self._ids = ids
        self._stamps = stamps
        self._index: dict[str, bytes] | None = None

    def withdraw(self, keep: int = 0) -> list[Message]:
        """Remove the unread messages that no loop gets to first, but for the first ``keep``."""
        messages = []
        with suppress(IndexError):
            while len(self.unread) > keep:
                messages.append(self.unread.pop())
        return messages[::-1]

    def stamp(self, message_id: str) -> tuple[int, int]:
        if self._index is None:
            self._index = dict(zip(self._ids, self._stamps, strict=True))
        return frames.read_stamp(self._index[message_id])


class _Answerable:
    __slots__ = ()

    def finish(self) -> None:
        raise NotImplementedError

    def requeue(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.finish()
        elif issubclass(kind, Exception):
            self.requeue()
        else:
            self._release()  # Ctrl-C or an exit is not the message's fault.


class Message(_Answerable, tuple[str, bytes]):
    """One delivery of a message: the pair ``(message_id, body)``, with more to tell.

    ``with message:`` finishes it, or requeues it and lets the exception through.
    A pickled or copied message is the plain pair, whose id still answers it.
    """

    _parcel: Parcel

    id = cast(str, property(itemgetter(0)))
    """nsqd's 16 characters, ``@`` and the origin. It is the same on redelivery."""
    body = cast(bytes, property(itemgetter(1)))
    """The bytes that were published."""

    @property
    def attempts(self) -> int:
        """How often nsqd has sent it on this channel, this time included."""
        return self._parcel.stamp(self[0])[1]

    @property
    def timestamp(self) -> datetime:
        """When nsqd received it, in UTC."""
        from datetime import datetime, timezone

        return datetime.fromtimestamp(self._parcel.stamp(self[0])[0] / 1e9, timezone.utc)

    @property
    def topic(self) -> str:
        """The topic that it was published to."""
        return self._parcel.outbox.topic

    @property
    def nsqd(self) -> str:
        """The ``host:port`` of the node that sent it."""
        return self._parcel.outbox.nsqd

    def finish(self) -> None:
        """Tell nsqd that it has been dealt with. See :meth:`Client.finish`."""
        self._parcel.outbox.ledger.finish((self,))

    def requeue(self, *, delay: float | None = None, backoff: bool = True) -> None:
        """Ask nsqd to deliver it again. See :meth:`Client.requeue`."""
        check_requeue(delay, backoff)
        outbox = self._parcel.outbox
        if outbox.ledger.claim(self):
            outbox.requeue(self, delay, backoff)

    def touch(self) -> None:
        """Restart its timeout. See :meth:`Client.touch`."""
        if self._is_held():
            self._parcel.outbox.touch(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def __repr__(self) -> str:
        return f"<Message {self[0]}, {len(self[1])} bytes>"

    def _release(self) -> None:
        if self._parcel.outbox.ledger.claim(self):
            self._parcel.outbox.release(self)

    def _is_held(self) -> bool:
        return self._parcel.outbox.ledger.held.get(self[0]) is self


class Batch(_Answerable, list[Message]):
    """A list of messages to answer together. ``with batch:`` acts as it does on a message."""

    def finish(self) -> None:
        """Finish each message that has no answer yet."""
        for outbox, messages in groupby(self, attrgetter("_parcel.outbox")):
            outbox.ledger.finish(messages)

    def requeue(self, *, delay: float | None = None, backoff: bool = True) -> None:
        """Requeue each message that has no answer yet. That counts as one failure."""
        check_requeue(delay, backoff)
        for message in self:
            counts = backoff and message._is_held()
            message.requeue(delay=delay, backoff=counts)
            backoff = backoff and not counts

    def _release(self) -> None:
        for message in self:
            message._release()


def check_requeue(delay: float | None, backoff: bool) -> None:
    if delay is not None:
        checks.seconds("delay", delay)
    checks.instance("backoff", backoff, bool, "True or False")
