"""What a subscription yields: messages, and batches of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from simplensq._runtime import checks
from simplensq.errors import Reject

if TYPE_CHECKING:
    from datetime import datetime, timedelta

_Self = TypeVar("_Self")
_ID_DOC = "nsqd's id of 16 characters, then ``@`` and the origin. It is the same on every delivery."


class Acknowledger(Protocol):
    """What takes a message's acknowledgements. It ignores all but the first."""

    @property
    def finish(self) -> Callable[[str, Message], None]:
        """It takes the message's id and the message."""

    def requeue(self, message: Message, delay: float | None, is_failure: bool) -> bool:
        """Return False if the message had been acknowledged already."""

    def reject(self, message: Message) -> None: ...

    def touch(self, message: Message) -> None: ...

    def release(self, message: Message) -> None:
        """Requeue at once, without counting a failure."""


class Origin(Protocol):
    """What a message needs besides its pair. The messages of one read share one."""

    @property
    def received_at(self) -> float: ...

    @property
    def acks(self) -> Acknowledger: ...

    def attempts(self, message_id: str) -> int: ...

    def timestamp(self, message_id: str) -> float: ...


class _Acknowledgeable:
    __slots__ = ()

    def finish(self) -> None:
        raise NotImplementedError

    def _fail(self, error: BaseException) -> bool:
        """Requeue or reject because of ``error``, and tell whether that has dealt with it."""
        raise NotImplementedError

    def _release(self) -> None:
        """Requeue at once, without counting a failure."""
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool | None:
        if error is None:
            self.finish()
        elif isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
            self._release()  # Ctrl-C or an exit is not the message's fault.
        else:
            return self._fail(error)
        return None


class Message(_Acknowledgeable, tuple[str, bytes]):
    """One delivery of a message. It is the pair ``(message_id, body)``, with more attributes.

    ``with message:`` finishes it, or requeues it and lets the exception through. If the exception
    is :class:`Reject`, the message is rejected and the program goes on after the block.
    A pickled or copied message is the plain pair, whose id can still be finished.

    :ivar error: The exception that failed it, for a ``dead_letter`` or ``retry_delay`` function. A
        ``requeue`` inside an ``except`` block sets it too.
    """

    _arrival: Origin
    _expired = False  # ``Held`` sets it while a delivery that has expired is unacknowledged.
    _is_in_batch = False  # ``MaxAttempts`` sets it if the message shares a batch with others.
    _key: Hashable = None  # ``Dedupe`` sets it.

    id = cast(str, property(itemgetter(0), doc=_ID_DOC))
    body = cast(bytes, property(itemgetter(1), doc="The bytes that were published."))
    error: BaseException | None = None

    @property
    def attempts(self) -> int:
        """How many times nsqd has sent it on this channel, this time included."""
        return self._arrival.attempts(self[0])

    @property
    def timestamp(self) -> datetime:
        """When nsqd received it, in UTC."""
        from datetime import datetime, timezone

        return datetime.fromtimestamp(self._arrival.timestamp(self[0]), timezone.utc)

    @property
    def topic(self) -> str:
        """The topic that it was published to."""
        return self[0].rsplit("/", 2)[1]

    @property
    def channel(self) -> str:
        """The channel that it was read from."""
        return self[0].rsplit("/", 2)[2]

    @property
    def nsqd(self) -> str:
        """The ``host:port`` of the node that sent it."""
        return self[0].rsplit("/", 2)[0].partition("@")[2]

    def finish(self) -> None:
        """Tell nsqd that it has been dealt with. See :meth:`Client.finish`."""
        self._arrival.acks.finish(self[0], self)

    def requeue(self, *, delay: float | timedelta | None = None, backoff: bool = True) -> None:
        """Ask nsqd to deliver it again. See :meth:`Client.requeue`."""
        self._requeue(check_requeue(delay, backoff), backoff)

    def reject(self, reason: str | BaseException = "") -> None:
        """Give up a message that will never work: pass it to ``dead_letter`` now, and finish it.

        With no ``dead_letter``, this is logged and the message is requeued at the longest delay.

        :param reason: It becomes :attr:`error`, as a :class:`Reject` if it is text.
        """
        checks.instance("reason", reason, (str, BaseException), "a str or an exception")
        self.error = Reject(reason) if isinstance(reason, str) else reason
        self._arrival.acks.reject(self)

    def touch(self) -> None:
        """Restart its timeout. See :meth:`Client.touch`."""
        self._arrival.acks.touch(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def __repr__(self) -> str:
        return f"<Message {self[0]}, {len(self[1])} bytes>"

    def _requeue(self, delay: float | None, backoff: bool) -> bool:
        """Return False if it had been acknowledged already."""
        if self.error is None:
            self.error = sys.exc_info()[1]
        return self._arrival.acks.requeue(self, delay, backoff)

    def _fail(self, error: BaseException) -> bool:
        self.error = error
        if isinstance(error, Reject):
            self.reject(error)
            return True
        self.requeue()
        return False

    def _release(self) -> None:
        self._arrival.acks.release(self)


class Batch(_Acknowledgeable, list[Message]):
    """A list of messages to acknowledge together.

    ``with batch:`` finishes them, or requeues them and lets the exception through. That includes
    :class:`Reject`, which cannot say which message is bad: call ``reject`` on that message.
    """

    def finish(self) -> None:
        """Finish each message that has not been acknowledged yet."""
        for message in self:
            message._arrival.acks.finish(message[0], message)

    def requeue(self, *, delay: float | timedelta | None = None, backoff: bool = True) -> None:
        """Requeue each message that has not been acknowledged yet. That counts as one failure."""
        seconds = check_requeue(delay, backoff)
        for message in self:
            if message._requeue(seconds, backoff):
                backoff = False

    def _fail(self, error: BaseException) -> bool:
        self.requeue()
        return False

    def _release(self) -> None:
        for message in self:
            message._release()


def check_requeue(delay: float | timedelta | None, backoff: bool) -> float | None:
    """Check the arguments of a ``requeue``, and return the delay in seconds."""
    if type(backoff) is not bool:
        checks.flag("backoff", backoff)
    return None if delay is None else checks.delay("delay", delay)
