"""The messages in flight on one connection, and the commands that answer them."""

from __future__ import annotations

from collections.abc import Iterable

from simplensq.consuming.answers import Outbox
from simplensq.consuming.message import Message, Parcel, wrap
from simplensq.wire import commands
from simplensq.wire.frames import Frames
from simplensq.wire.handshake import Terms


class Flight:
    """Everything that nsqd is waiting for an answer to: prefetched, held, or lost to an interrupt.

    It belongs to the pump. Commands collect in ``output`` for the connection to write.
    """

    def __init__(self, outbox: Outbox, terms: Terms) -> None:
        self.outbox = outbox
        self.messages: dict[str, Message] = {}
        self.output: list[bytes] = []
        self._terms = terms
        self._extended: dict[str, float] = {}  # When each touched message now expires.

    def admit(self, frames: Frames, now: float) -> list[Message]:
        """Turn the message frames of one read into messages."""
        suffix = self.outbox.suffix
        # One join and one split make all the ids, at a fraction of the cost of one by one.
        ids = (f"{suffix} ".encode().join(frames.ids).decode() + suffix).split(" ")
        parcel = Parcel(self.outbox, ids, frames.stamps, now + self._terms.msg_timeout)
        messages = wrap(parcel, zip(ids, frames.bodies, strict=True))
        if not self.messages.keys().isdisjoint(ids):  # nsqd timed some out and sent them again.
            for message_id in self.messages.keys() & ids:
                self._lapse(self.messages[message_id])
        self.messages.update(zip(ids, messages, strict=True))
        return messages

    def collect(self, now: float, failures: list[str]) -> int:
        """Turn the user's answers into commands. Add to ``failures``; return the successes."""
        outbox, desk = self.outbox, self.outbox.desk
        while outbox.notes:
            verb, message, delay, is_failure = outbox.notes.popleft()
            if is_failure:
                failures.append(message.id)
            if verb == "touch":
                self._touch(message, now)
            elif verb == "bury":
                self._finish([message.id])
            else:
                self._requeue(message, delay)
                desk.requeued += 1
        if count := len(outbox.finished):
            self._finish(outbox.finished[:count])
            del outbox.finished[:count]
        return count

    def give_back(self, message: Message) -> None:
        """Return a message that the user has not seen."""
        if self.messages.get(message.id) is message:
            self._requeue(message, 0)

    def keep_alive(self, message: Message, now: float) -> None:
        """Touch the message if a third of its time has gone."""
        if self._expiry(message) - now < self._terms.msg_timeout * 2 / 3:
            self._touch(message, now)

    def expire(self, now: float) -> None:
        """Forget the messages that nsqd has taken back."""
        for message in [m for m in self.messages.values() if m._parcel.expires_at <= now]:
            if self._expiry(message) <= now:
                self._lapse(message)

    def refused(self, error: bytes) -> None:
        """Take nsqd's word that a message was not in flight: ``E_FIN_FAILED FIN <id> ...``."""
        code, _, nsqd_id, *_ = [*error.decode("ascii", "replace").split(" "), "", ""]
        message_id = nsqd_id + self.outbox.suffix
        if code != "E_TOUCH_FAILED":
            self.outbox.desk.finished -= code == "E_FIN_FAILED"
            self.outbox.desk.note_late(message_id)
        elif message := self.messages.get(message_id):
            self._lapse(message)

    def release_all(self, now: float) -> None:
        """Send every answer given so far, and requeue the rest."""
        self._disown(self.messages.values())  # First, so that no answer can slip in between.
        self.collect(now, [])
        for message in list(self.messages.values()):
            self._requeue(message, 0)

    def abandon(self) -> None:
        """Give up on everything, as the connection is gone."""
        self._disown(self.messages.values())
        self.messages.clear()
        outbox = self.outbox
        unsent = outbox.finished + [n.message.id for n in list(outbox.notes) if n.verb != "touch"]
        outbox.notes.clear()
        for message_id in unsent:
            outbox.desk.note_late(message_id)

    def _finish(self, ids: list[str]) -> None:
        forget = self.messages.pop
        for message_id in ids:
            forget(message_id, None)
        if self._extended:
            self._extended = {k: t for k, t in self._extended.items() if k in self.messages}
        self.output.append(commands.fin(ids, self.outbox.suffix))
        self.outbox.desk.finished += len(ids)

    def _requeue(self, message: Message, delay: float) -> None:
        self._forget(message)
        self.output.append(commands.req(message.id, delay))

    def _touch(self, message: Message, now: float) -> None:
        terms = self._terms
        limit = message._parcel.expires_at - terms.msg_timeout + terms.max_msg_timeout
        if self.messages.get(message.id) is message and self._expiry(message) < limit:
            self._extended[message.id] = min(now + terms.msg_timeout, limit)
            self.output.append(commands.touch(message.id))

    def _expiry(self, message: Message) -> float:
        return self._extended.get(message.id, message._parcel.expires_at)

    def _lapse(self, message: Message) -> None:
        self._forget(message)
        self._disown([message])

    def _forget(self, message: Message) -> None:
        self.messages.pop(message.id, None)
        self._extended.pop(message.id, None)

    def _disown(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.outbox.ledger.lapse(message)
