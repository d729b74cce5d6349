"""The messages in flight on one connection, and the commands that answer them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import repeat

from simplensq.consuming.answers import Outbox
from simplensq.consuming.message import Message, Parcel
from simplensq.wire import commands
from simplensq.wire.frames import Frames
from simplensq.wire.handshake import Terms


class Flight:
    """Everything that nsqd is waiting for an answer to: prefetched, held, or lost to an interrupt.

    It belongs to the pump. Commands collect in ``output`` for the connection to write.
    """

    def __init__(self, outbox: Outbox, terms: Terms) -> None:
        self.outbox = outbox
        self.parcels: dict[str, Parcel] = {}
        """The latest delivery of each message id."""
        self.output: list[bytes] = []
        self._terms = terms
        self._touched_at: dict[str, float] = {}

    def admit(self, frames: Frames, now: float) -> Parcel:
        """Turn the message frames of one read into messages."""
        suffix = self.outbox.suffix
        # One join and one split make all the ids, at a fraction of the cost of one by one.
        ids = (f"{suffix} ".encode().join(frames.ids).decode() + suffix).split(" ")
        parcel = Parcel(self.outbox, ids, frames.stamps, frames.bodies, now)
        expected = len(self.parcels) + len(ids)
        self.parcels.update(zip(ids, repeat(parcel)))
        if repeats := expected - len(self.parcels):  # nsqd has timed them out and sent them again.
            ledger = self.outbox.ledger
            for message_id in ids:
                self._touched_at.pop(message_id, None)
                if (earlier := ledger.held.get(message_id)) is not None:
                    ledger.lapse(message_id, earlier._parcel)
                    repeats -= 1
            parcel.is_stale = repeats > 0
        return parcel

    def collect(self, now: float, failures: list[str]) -> int:
        """Turn the user's answers into commands. Add to ``failures``; return the successes."""
        outbox = self.outbox
        while outbox.notes:
            verb, message, delay, is_failure = outbox.notes.popleft()
            if is_failure:
                failures.append(message.id)
            if verb == "touch":
                self._touch(message, now)
            elif verb == "bury":
                self._finish([message.id])
            else:
                self._requeue(message.id, delay)
                outbox.desk.requeued += 1
        if count := len(outbox.finished):
            self._finish(outbox.finished[:count])
            del outbox.finished[:count]
        return count

    def give_back(self, parcel: Parcel, messages: Iterable[Message]) -> None:
        """Requeue messages that the user has not seen."""
        for message_id, _ in messages:
            if self.parcels.get(message_id) is parcel:
                self._requeue(message_id, 0)

    def keep_alive(self, message: Message, now: float) -> None:
        """Touch the message if a third of its time has gone."""
        since = self._touched_at.get(message.id, message._parcel.received_at)
        if now > since + self._terms.msg_timeout / 3:
            self._touch(message, now)

    def expire(self, now: float) -> None:
        """Forget the messages that nsqd has taken back."""
        cutoff, last_cutoff = now - self._terms.msg_timeout, now - self._terms.max_msg_timeout
        for message_id in [key for key, p in self.parcels.items() if p.received_at <= cutoff]:
            touched_at = self._touched_at.get(message_id, cutoff)
            if touched_at <= cutoff or self.parcels[message_id].received_at <= last_cutoff:
                self._lapse(message_id)

    def refused(self, error: bytes) -> None:
        """Take nsqd's word that a message was not in flight: ``E_FIN_FAILED FIN <id> ...``."""
        code, _, nsqd_id, *_ = [*repr(error)[2:-1].split(" "), "", ""]
        message_id = nsqd_id + self.outbox.suffix
        if code != "E_TOUCH_FAILED":
            self.outbox.desk.finished -= code == "E_FIN_FAILED"
            self.outbox.desk.note_late(message_id)
        elif message_id in self.parcels:
            self._lapse(message_id)

    def release_all(self, now: float) -> None:
        """Send every answer given so far, and requeue the rest."""
        self._disown_all()  # First, so that no answer can slip in between.
        self.collect(now, [])
        for message_id in list(self.parcels):
            self._requeue(message_id, 0)

    def abandon(self) -> None:
        """Give up on everything, as the connection is gone."""
        self._disown_all()
        self.parcels.clear()
        outbox = self.outbox
        unsent = outbox.finished + [n.message.id for n in list(outbox.notes) if n.verb != "touch"]
        outbox.notes.clear()
        for message_id in unsent:
            outbox.desk.note_late(message_id)

    def _finish(self, ids: list[str]) -> None:
        deque(map(self.parcels.pop, ids, repeat(None)), maxlen=0)  # A loop, run in C.
        if self._touched_at:
            deque(map(self._touched_at.pop, ids, repeat(None)), maxlen=0)
        self.output.append(commands.fin(ids))
        self.outbox.desk.finished += len(ids)

    def _requeue(self, message_id: str, delay: float) -> None:
        self.parcels.pop(message_id, None)
        self._touched_at.pop(message_id, None)
        self.output.append(commands.req(message_id, delay))

    def _touch(self, message: Message, now: float) -> None:
        if self.parcels.get(message.id) is message._parcel:
            self._touched_at[message.id] = now
            self.output.append(commands.touch(message.id))

    def _lapse(self, message_id: str) -> None:
        self._touched_at.pop(message_id, None)
        self.outbox.ledger.lapse(message_id, self.parcels.pop(message_id))

    def _disown_all(self) -> None:
        for message_id, parcel in self.parcels.items():
            self.outbox.ledger.lapse(message_id, parcel)
