"""The way back from the user's threads to the pump.

A message is in the ledger from when it is yielded. Whoever deletes it from there has the right
to answer it, so the first answer wins with no lock; the answer then waits in the outbox of the
connection that the message came on, and can reach no other.
"""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from simplensq import process
from simplensq.backoff import Backoff
from simplensq.consuming.message import Message, Parcel
from simplensq.logs import log

_ID = re.compile(r"[0-9A-Za-z]{16}@\S+:\d+/\S+/\S+")
_LAPSED = 100_000  # How many lost messages are remembered, to tell a late answer from a repeat.
_REQUEUE_DELAY = Backoff(initial=1, maximum=600)


class Desk:
    """What a subscription does with answers besides sending them, and how many it has had."""

    def __init__(
        self,
        max_attempts: int | None = None,
        dead_letter: Callable[[Message], object] | None = None,
        on_finish: Callable[[str], None] | None = None,
    ) -> None:
        self.max_attempts = max_attempts
        self.dead_letter = dead_letter
        self.on_finish = on_finish
        self.finished = self.requeued = self.late = 0

    def note_late(self, message_id: str) -> None:
        self.late += 1
        log.warning(
            "the answer to %s came after its timeout or its connection's end; "
            "nsqd delivers it again",
            message_id,
        )


class Note(NamedTuple):
    """Any answer but a plain finish."""

    verb: Literal["requeue", "bury", "touch"]
    message: Message
    delay: float = 0
    is_failure: bool = False


class Ledger:
    """The messages that one client's user holds, over all its subscriptions."""

    def __init__(self) -> None:
        self.held: dict[str, Message] = {}
        self._lapsed: OrderedDict[str, Desk] = OrderedDict()
        process.reset_after_fork(self)

    def after_fork(self) -> None:
        self.held.clear()
        self._lapsed.clear()

    def finish(self, messages: Iterable[Message]) -> None:
        """Finish each of these very deliveries, unless it has had its answer."""
        held = self.held
        for message in messages:
            message_id = message[0]
            try:
                if held[message_id] is message:
                    del held[message_id]
                    message._parcel.finish(message_id)
                    continue
            except KeyError:
                pass
            self._note_if_late(message_id, finishing=True)

    def claim(self, message: Message) -> bool:
        """Win the right to requeue this very delivery, or note the answer as late."""
        if self.held.get(message.id) is message and self.held.pop(message.id, None) is not None:
            # Or a finish that repeats this answer would pass for an earlier delivery's late one.
            self._lapsed.pop(message.id, None)
            return True
        self._note_if_late(message.id, finishing=False)
        return False

    def miss(self, message_id: object, finishing: bool) -> None:
        """Deal with an answer to an id that is not held."""
        self._note_if_late(check_id(message_id), finishing)

    def lapse(self, message_id: str, parcel: Parcel) -> None:
        """Note that nsqd no longer waits for an answer to this delivery."""
        if (message := self.held.get(message_id)) and message._parcel is parcel:
            self._lapsed[message_id] = parcel.outbox.desk
            if self.held.pop(message_id, None) is None:
                self._lapsed.pop(message_id, None)
            if len(self._lapsed) > _LAPSED:
                with suppress(KeyError):
                    self._lapsed.popitem(last=False)

    def _note_if_late(self, message_id: str, finishing: bool) -> None:
        if desk := self._lapsed.pop(message_id, None):
            desk.note_late(message_id)
            if finishing and desk.on_finish:
                desk.on_finish(message_id)


class Outbox:
    """The answers waiting to go out on one connection."""

    def __init__(self, ledger: Ledger, desk: Desk, nsqd: str, topic: str, channel: str) -> None:
        self.ledger = ledger
        self.desk = desk
        self.nsqd = nsqd
        self.topic = topic
        self.suffix = f"@{nsqd}/{topic}/{channel}"
        self.finished: list[str] = []
        self.notes: deque[Note] = deque()
        self.finish = _both(desk.on_finish, self.finished.append)

    def requeue(self, message: Message, delay: float | None, is_failure: bool) -> None:
        """Requeue a claimed message, or retire it to the dead letters if it has had its tries."""
        desk = self.desk
        if desk.dead_letter and desk.max_attempts and message.attempts >= desk.max_attempts:
            try:
                desk.dead_letter(message)
            except Exception:
                log.exception("dead_letter failed for %s, so it is requeued", message.id)
            else:
                log.warning("%s is dead-lettered after %d attempts", message.id, message.attempts)
                self.notes.append(Note("bury", message, is_failure=is_failure))
                return
        if delay is None:
            delay = _REQUEUE_DELAY.delay(message.attempts)
        self.notes.append(Note("requeue", message, delay, is_failure))

    def release(self, message: Message) -> None:
        """Hand a claimed message back at once, with no blame."""
        self.notes.append(Note("requeue", message))

    def touch(self, message: Message) -> None:
        self.notes.append(Note("touch", message))


def check_id(message_id: object) -> str:
    if isinstance(message_id, Message):
        raise ValueError("this is a message, not its id: pass message.id, or use its own methods")
    if not isinstance(message_id, str) or not _ID.fullmatch(message_id):
        raise ValueError(f"{message_id!r:.80} is not a message id that a subscription yielded")
    return message_id


def _both(
    hook: Callable[[str], None] | None, append: Callable[[str], None]
) -> Callable[[str], None]:
    if hook is None:
        return append

    def finish(message_id: str) -> None:
        append(message_id)
        hook(message_id)

    return finish
