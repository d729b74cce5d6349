"""Acknowledgements on their way from the user's threads to the I/O thread."""

from __future__ import annotations

import enum
import re
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from simplensq._consumer.ioloop import IOLoop
from simplensq._hints import Hint, Text
from simplensq._runtime import checks, hooks
from simplensq._runtime.logs import RateLimitedLog
from simplensq.errors import NSQError
from simplensq.message import Message

if TYPE_CHECKING:
    from datetime import timedelta

    from simplensq._consumer.dedupe import Dedupe

_ID = r"[0-9A-Za-z]{16}@(?:\S+:\d+|unix://\S+)/\S+/\S+"
_DEAD_LETTER = Text(Hint.DEAD_LETTER)
_MOST_EXPIRED = 100_000  # Their records take about 30 MiB.
_MOST_ORIGINS = 10_000  # A client that makes subscriptions without end forgets the oldest.


class Action(enum.Enum):
    FINISH = enum.auto()
    DEAD_LETTER = enum.auto()
    REQUEUE = enum.auto()
    TOUCH = enum.auto()


class Ack(NamedTuple):
    """Anything but the plain finish of a message that is still in flight."""

    action: Action
    message_id: str
    delay: float | None = None
    is_failure: bool = False
    expired: Expired | None = None
    """It is set if the delivery had expired by then."""


class Expired(NamedTuple):
    """A delivery that timed out or lost its connection while the user held it."""

    acks: Acks
    received_at: float


class Policies(NamedTuple):
    """What a subscription's options make of its acknowledgements."""

    dead_letter: Callable[[Message], object] | None = None
    is_last_try: Callable[[Message], bool] | None = None
    retry_delay: Callable[[Message], float | timedelta] | None = None
    longest_delay: float = 0


class Held:
    """The messages that one client has yielded, and that have not been acknowledged.

    Whoever removes a message from here has the right to acknowledge it, so the first one wins.
    """

    from_parent: ClassVar[dict[str, Message]] = {}
    """In a worker process, the message that is being handled. Any client there can reach it."""

    def __init__(self, ioloop: IOLoop) -> None:
        self._ioloop = ioloop
        self._log = RateLimitedLog()
        self._origins: OrderedDict[str, None] = OrderedDict()
        self.messages: dict[str, Message] = {}
        self.expired: OrderedDict[str, Expired] = OrderedDict()
        """These keep no body. The lock guards changes."""
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._origins.clear()
        self.messages.clear()
        self.expired.clear()

    def add_origin(self, id_suffix: str) -> None:
        """Note that ids which end like this may be yielded. The I/O thread calls this."""
        self._origins[id_suffix] = None
        if len(self._origins) > _MOST_ORIGINS:
            self._origins.popitem(last=False)

    def finish(self, message_id: str, message: Message | None = None) -> None:
        """Finish the delivery that is held under this id. With ``message``, only that one."""
        try:
            held = self.messages[message_id]
            acks: Acks = held._arrival.acks  # type: ignore[assignment]
            if message is not None and message is not held:
                raise KeyError
            # Python handles signals around calls, and there is none between these two.
            del self.messages[message_id]
            acks.finished.append(message_id)
        except (KeyError, TypeError):
            if message is None and (found := self._find(message_id)):
                found.finish()
            else:
                self.acknowledge_expired(Ack(Action.FINISH, message_id), message)
        else:
            if dedupe := acks.dedupe:
                dedupe.finished.put(held._key)
            if acks.must_wake:
                acks.wake()

    def requeue(self, message_id: str, delay: float | None, is_failure: bool) -> None:
        if message := self._find(message_id):
            message._requeue(delay, is_failure)
        else:
            self.acknowledge_expired(Ack(Action.REQUEUE, message_id, delay, is_failure))

    def touch(self, message_id: str) -> None:
        if message := self._find(message_id):
            message.touch()

    def expire(self, message_id: str, acks: Acks) -> Message | None:
        """Move a message of this subscription to ``expired``. Return it if it was still held."""
        message = self.messages.get(message_id)
        if message is None or message._arrival.acks is not acks:
            return None
        if dedupe := acks.dedupe:
            dedupe.expired(message)
        with self._ioloop.lock:
            # It is entered first, so that a thread that misses it in ``messages`` finds it here.
            self.expired[message_id] = Expired(acks, message._arrival.received_at)
            message._expired = True
            if self.messages.pop(message_id, None) is None:
                del self.expired[message_id]
                message._expired = False
                return None
            if len(self.expired) > _MOST_EXPIRED:
                self.expired.popitem(last=False)
        return message

    def claim_expired(self, message_id: str, message: Message | None = None) -> Expired | None:
        """Win the right to acknowledge an expired delivery: this ``message``, or any by its id."""

        def claim() -> Expired | None:
            if message is not None:
                if not message._expired:
                    return None
                message._expired = False
            return self.expired.pop(message_id, None)

        return self._ioloop.call_locked(claim) if message_id in self.expired else None

    def acknowledge_expired(self, ack: Ack, message: Message | None = None) -> None:
        """Pass on an acknowledgement for a message that is not held, unless it is a repeat."""
        if not (expired := self.claim_expired(ack.message_id, message)):
            return
        if ack.action is Action.FINISH and (later := self.messages.get(ack.message_id)):
            later.finish()
        else:
            expired.acks.add(ack._replace(expired=expired))

    def _find(self, message_id: str) -> Message | None:
        """Return the message that is held. An id that is not may be a repeat, or a mistake."""
        if isinstance(message_id, str) and (message := self.messages.get(message_id)):
            return message
        message = self.from_parent.get(check_id(message_id))
        if message is None and message_id[message_id.index("@") :] not in self._origins:
            self._log.warning(
                "%s was not yielded by this client in this process, so nothing is sent for it. "
                "Acknowledge it through the client that received it",
                message_id,
            )
        return message


class Acks:
    """One subscription's acknowledgements, waiting for the next turn of the I/O loop."""

    def __init__(
        self,
        held: Held,
        ioloop: IOLoop,
        wake: Callable[[], None],
        policies: Policies,
        dedupe: Dedupe | None = None,
    ) -> None:
        self.held = held
        self.finish = held.finish
        self._policies = policies
        self.dedupe = dedupe
        self._ioloop = ioloop
        self.wake = wake
        self._is_closed = False
        self.log = RateLimitedLog()
        self.finished: list[str] = []
        self.others: deque[Ack] = deque()
        self.must_wake = False
        """No turn is due soon, so the next acknowledgement must ask. ``Delivery`` sets it."""
        self.late = 0

    def close(self) -> None:
        """Count all that still comes as late, and let go of the subscription's other parts."""
        self._is_closed, self.wake = True, lambda: None
        self._policies, self.dedupe = Policies(), None

    def requeue(self, message: Message, delay: float | None, is_failure: bool) -> bool:
        """Requeue a message, or make it a dead letter. Return False if this is a repeat."""
        _, is_last_try, retry_delay, _ = self._policies
        is_last = is_failure and is_last_try and is_last_try(message)
        if delay is None and retry_delay and not is_last:
            delay = self._ask_for_delay(retry_delay, message)
        if not (ack := self._claim(message, delay, is_failure)):
            return False
        if is_last and ack.expired is None:
            self._make_dead_letter(message, ack, "it failed on its last try")
        else:
            self.add(ack)
        return True

    def reject(self, message: Message) -> None:
        """Make a message a dead letter now or, with no ``dead_letter``, requeue it for long."""
        delay = None if self._policies.dead_letter else self._policies.longest_delay
        if not (ack := self._claim(message, delay)):
            return
        if delay is None:
            self._make_dead_letter(message, ack, f"it was rejected with {message.error!r:.200}")
            return
        self.add(ack)
        self.log.warning(
            "%s was rejected with %.200r, and comes again in %g s. Give %s to take such "
            "messages off the channel",
            message.id,
            message.error,
            delay,
            _DEAD_LETTER,
        )

    def give_up(self, message: Message) -> None:
        """Make a message a dead letter without trying it."""
        if ack := self._claim(message, None):
            reason = (
                "it keeps coming back without having failed, so it may kill its consumer, take "
                "too long, or be requeued with backoff=False too often"
            )
            message.error = NSQError(reason)
            self._make_dead_letter(message, ack, reason)

    def release(self, message: Message) -> None:
        """Requeue a message at once, whatever its attempts."""
        if not message._expired and (ack := self._claim(message, 0)):
            self.add(ack)

    def touch(self, message: Message) -> None:
        if self.held.messages.get(message.id) is message:
            self.add(Ack(Action.TOUCH, message.id))

    def add(self, ack: Ack) -> None:
        if (dedupe := self.dedupe) and ack.action is Action.FINISH:
            dedupe.finished_late(ack.message_id)
        if self._is_closed:
            self.count_late(ack.message_id)
            return
        self.others.append(ack)
        if self.must_wake or ack.is_failure or ack.expired:
            self.wake()

    def count_late(self, message_id: str) -> None:
        def count() -> None:
            self.late += 1

        self._ioloop.call_locked(count)
        self.log.warning(
            "the finish or requeue of %s came after its timeout or after its connection ended, "
            "so nsqd delivers the message again",
            message_id,
        )

    def _claim(self, message: Message, delay: float | None, is_failure: bool = False) -> Ack | None:
        """Return the REQ for a delivery that is held or has expired, or None for a repeat."""
        held, message_id = self.held, message[0]
        ack = Ack(Action.REQUEUE, message_id, delay, is_failure)
        if held.messages.get(message_id) is not message or not held.messages.pop(message_id, None):
            expired = held.claim_expired(message_id, message)
            return ack._replace(expired=expired) if expired else None
        if held.expired:  # Otherwise a later finish() by id would be taken for a late one.
            held.claim_expired(message_id)
        return ack

    def _ask_for_delay(
        self, function: Callable[[Message], float | timedelta], message: Message
    ) -> float | None:
        try:
            return checks.delay("the result of retry_delay", function(message))
        except checks.FATAL:
            raise
        except BaseException as error:
            self.log.error("retry_delay failed, so %s gets the default", message.id, cause=error)
            return None

    def _make_dead_letter(self, message: Message, ack: Ack, reason: str) -> None:
        """Finish the message once ``dead_letter`` has taken it. Otherwise send ``ack``."""
        try:
            if (dead_letter := self._policies.dead_letter) is None:  # It has just been closed.
                return
            checks.has_run("dead_letter", dead_letter(message))
            ack = Ack(Action.DEAD_LETTER, message.id, expired=ack.expired)
            self.log.warning(
                "%s went to %s at attempt %d: %s",
                message.id,
                _DEAD_LETTER,
                message.attempts,
                reason,
            )
        except checks.FATAL:
            raise
        except BaseException as error:
            self.log.error("%s failed, so %s is requeued", _DEAD_LETTER, message.id, cause=error)
        finally:
            self.add(ack)


def check_id(message_id: object) -> str:
    if isinstance(message_id, Message):
        raise ValueError("this is a message, not its id: pass message.id, or use its own methods")
    if not isinstance(message_id, str) or not re.fullmatch(_ID, message_id):
        raise ValueError(f"{message_id!r:.80} is not a message id that a subscription yielded")
    return message_id
