"""Acknowledgements on their way from the user's threads to the I/O thread."""

from __future__ import annotations

import enum
import re
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from simplensq._consumer.ioloop import IOLoop
from simplensq._consumer.retries import Retries, Verdict
from simplensq._runtime import checks, hooks
from simplensq._runtime.logs import RateLimitedLog
from simplensq.errors import NSQError
from simplensq.message import Message

if TYPE_CHECKING:
    from datetime import timedelta

    from simplensq._consumer.dedupe import Dedupe

_ID = r"[0-9A-Za-z]{16}@(?:\S+:\d+|unix://\S+)/\S+/\S+"
_MOST_EXPIRED = 100_000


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


class Held:
    """The messages that one client has yielded, and that have not been acknowledged.

    Whoever removes a message from here has the right to acknowledge it, so the first one wins.
    """

    from_parent: ClassVar[dict[str, Message]] = {}
    """In a worker process, the message that is being handled. Any client there can reach it."""

    def __init__(self, ioloop: IOLoop) -> None:
        self._ioloop = ioloop
        self.messages: dict[str, Message] = {}
        self.expired: OrderedDict[str, Expired] = OrderedDict()
        """These keep no body. The lock guards changes."""
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self.messages.clear()
        self.expired.clear()

    def finish(self, message_id: str) -> None:
        if message := self.find(message_id):
            message.finish()
        else:
            self.acknowledge_expired(Ack(Action.FINISH, message_id))

    def requeue(self, message_id: str, delay: float | None, is_failure: bool) -> None:
        if message := self.find(message_id):
            message._requeue(delay, is_failure)
        else:
            self.acknowledge_expired(Ack(Action.REQUEUE, message_id, delay, is_failure))

    def touch(self, message_id: str) -> None:
        if message := self.find(message_id):
            message.touch()

    def find(self, message_id: str) -> Message | None:
        return self.messages.get(check_id(message_id)) or self.from_parent.get(message_id)

    def expire(self, message_id: str, acks: Acks) -> Message | None:
        """Move a message of this subscription to ``expired``. Return it if it was still held."""
        message = self.messages.get(message_id)
        if message is None or message._arrival.acks is not acks:
            return None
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
        if not (expired := self.claim_expired(check_id(ack.message_id), message)):
            return
        if ack.action is Action.FINISH and (later := self.messages.get(ack.message_id)):
            later.finish()
        else:
            expired.acks.add(ack._replace(expired=expired))


class Acks:
    """One subscription's acknowledgements, waiting for the next turn of the I/O loop."""

    def __init__(
        self,
        held: Held,
        ioloop: IOLoop,
        wake: Callable[[], None],
        retries: Retries,
        dead_letter: Callable[[Message], object] | None,
        dedupe: Dedupe | None,
        retry_delay: Callable[[Message], float | timedelta] | None = None,
    ) -> None:
        self._held = held
        self._ioloop = ioloop
        self._wake = wake
        self._retries = retries
        self._dead_letter = dead_letter
        self._dedupe = dedupe
        self._retry_delay = retry_delay
        self.log = RateLimitedLog()
        self.finished: list[str] = []
        self.others: deque[Ack] = deque()
        self.after_finish: Callable[[str], None] | None = None
        """If it is set, it must be called after each append to ``finished``."""
        self.is_closed = False
        self.late = 0
        self.wake_on_next(False)

    def close(self) -> None:
        """Count all that still comes as late, and let go of the subscription's other parts."""
        self.is_closed, self._wake, self._retries = True, lambda: None, Retries(None)
        self._dead_letter = self._dedupe = self._retry_delay = None

    def wake_on_next(self, is_wanted: bool) -> None:
        """Say whether the next acknowledgement must wake the I/O thread, or can wait for it."""
        self._must_wake = is_wanted
        self.after_finish = self._after_finish if is_wanted or self._dedupe else None

    def finish(self, message: Message) -> None:
        held, message_id = self._held.messages, message[0]
        try:
            if held[message_id] is message:
                # Python handles signals around calls, and there is none between these two.
                del held[message_id]
                self.finished.append(message_id)
                if after_finish := self.after_finish:
                    after_finish(message_id)
                return
        except KeyError:
            pass
        if message._expired:
            self._held.acknowledge_expired(Ack(Action.FINISH, message_id), message)

    def requeue(self, message: Message, delay: float | None, is_failure: bool) -> bool:
        """Requeue a message, or make it a dead letter. Return False if this is a repeat."""
        is_last_try = (
            is_failure
            and message._verdict is not Verdict.SHARED_BATCH
            and self._retries.is_last_try(message.id, message.attempts)
        )
        if delay is None and self._retry_delay and not is_last_try:
            delay = self._ask_for_delay(self._retry_delay, message)
        if not (ack := self._claim_to_requeue(message, delay, is_failure)):
            return False
        if is_last_try and ack.expired is None:
            self._make_dead_letter(message, ack, "it failed on its last try")
        else:
            self.add(ack)
        return True

    def reject(self, message: Message) -> None:
        """Make a message a dead letter now or, with no ``dead_letter``, requeue it for long."""
        delay = None if self._dead_letter else self._retries.delays.maximum
        if not (ack := self._claim_to_requeue(message, delay, is_failure=False)):
            return
        if delay is None:
            self._make_dead_letter(message, ack, f"it was rejected with {message.error!r:.200}")
            return
        self.add(ack)
        self.log.warning(
            "%s was rejected with %.200r, and comes again in %g s. Give dead_letter to take such "
            "messages off the channel",
            message.id,
            message.error,
            delay,
        )

    def give_up(self, message: Message) -> None:
        """Make a message a dead letter without trying it."""
        if self._claim(message):
            reason = "it was never acknowledged, so it may kill its consumer or take too long"
            message.error = NSQError(reason)
            self._make_dead_letter(message, Ack(Action.REQUEUE, message.id), reason)

    def release(self, message: Message) -> None:
        """Requeue a message at once, whatever its attempts."""
        if self._claim(message):
            self.add(Ack(Action.REQUEUE, message.id, delay=0))

    def touch(self, message: Message) -> None:
        if self._held.messages.get(message.id) is message:
            self.add(Ack(Action.TOUCH, message.id))

    def add(self, ack: Ack) -> None:
        if ack.action is Action.FINISH and (dedupe := self._dedupe):
            dedupe.finished(ack.message_id)
        if self.is_closed:
            self.count_late(ack.message_id)
            return
        self.others.append(ack)
        if self._must_wake or ack.is_failure or ack.expired:
            self._wake()

    def count_late(self, message_id: str) -> None:
        def count() -> None:
            self.late += 1

        self._ioloop.call_locked(count)
        self.log.warning(
            "the finish or requeue of %s came after its timeout or after its connection ended, "
            "so nsqd delivers the message again",
            message_id,
        )

    def _after_finish(self, message_id: str) -> None:
        if dedupe := self._dedupe:
            dedupe.finished(message_id)
        if self._must_wake:
            self._wake()

    def _claim(self, message: Message) -> bool:
        held = self._held
        if held.messages.get(message.id) is not message or not held.messages.pop(message.id, None):
            return False
        # Forget any earlier timeout, so that a later finish() by id is not taken for a late one.
        held.claim_expired(message.id)
        return True

    def _claim_to_requeue(
        self, message: Message, delay: float | None, is_failure: bool
    ) -> Ack | None:
        """Return the REQ for a delivery that is held or has expired, or None for a repeat."""
        ack = Ack(Action.REQUEUE, message.id, delay, is_failure)
        if self._claim(message):
            return ack
        expired = self._held.claim_expired(message.id, message)
        return ack._replace(expired=expired) if expired else None

    def _ask_for_delay(
        self, function: Callable[[Message], float | timedelta], message: Message
    ) -> float | None:
        try:
            return checks.delay("the result of retry_delay", function(message))
        except Exception as error:
            self.log.error("retry_delay failed, so %s gets the default", message.id, cause=error)
            return None

    def _make_dead_letter(self, message: Message, ack: Ack, reason: str) -> None:
        """Finish the message once ``dead_letter`` has taken it. Otherwise send ``ack``."""
        try:
            if (dead_letter := self._dead_letter) is None:  # The subscription has just closed.
                return
            checks.has_run("dead_letter", dead_letter(message))
            ack = Ack(Action.DEAD_LETTER, message.id, expired=ack.expired)
            self.log.warning(
                "%s went to dead_letter at attempt %d: %s", message.id, message.attempts, reason
            )
        except checks.NotRun:
            raise
        except Exception as error:
            self.log.error("dead_letter failed, so %s is requeued", message.id, cause=error)
        finally:
            self.add(ack)


def check_id(message_id: object) -> str:
    if isinstance(message_id, Message):
        raise ValueError("this is a message, not its id: pass message.id, or use its own methods")
    if not isinstance(message_id, str) or not re.fullmatch(_ID, message_id):
        raise ValueError(f"{message_id!r:.80} is not a message id that a subscription yielded")
    return message_id
