"""The messages that nsqd is waiting to hear about, and the FIN, REQ and TOUCH commands for them."""

from __future__ import annotations

import enum
import math
from functools import partial
from itertools import filterfalse, groupby, repeat, starmap
from operator import attrgetter
from typing import NamedTuple

from simplensq._consumer.acks import Acks, Action
from simplensq._consumer.attempts import MaxAttempts
from simplensq._consumer.buffer import Arrival, Buffer, Entry
from simplensq._consumer.connection import Connection
from simplensq._consumer.keepalive import KeepAlive
from simplensq._consumer.rdy import Allocator
from simplensq._consumer.retries import Retries
from simplensq._runtime.logs import log
from simplensq._wire import commands, frames, refusals
from simplensq.message import Message

_ALL_BUT_ID = attrgetter("action", "delay", "is_failure", "expired")


class State(enum.Enum):
    """What has become of a delivery that was not acknowledged in time."""

    TIMED_OUT = enum.auto()
    """It has left the table, but nsqd may not have noticed, and may still take a FIN."""
    FINISHED_LATE = enum.auto()
    """That FIN has been sent, and nsqd may yet refuse it."""
    ADOPTED = enum.auto()
    """It has come again and is in the table. The user's acknowledgement will count for that."""


class Overdue(NamedTuple):
    state: State
    connection: Connection
    time: float
    """If it is adopted, when the user's delivery came. Otherwise, when nsqd will have noticed."""


class InFlight:
    """One subscription's messages, over all its connections. It belongs to the I/O thread.

    Each is in ``table`` from when it is read until it is acknowledged or times out. It may be in
    the buffer, or held by the user, or neither if an interrupt struck just as a reader took it.
    """

    def __init__(
        self,
        acks: Acks,
        buffer: Buffer,
        allocator: Allocator,
        retries: Retries,
        max_attempts: MaxAttempts | None,
        message_type: type[Message] = Message,
    ) -> None:
        self._acks = acks
        self._held = acks.held
        self._buffer = buffer
        self._allocator = allocator
        self._retries = retries
        self._max_attempts = max_attempts
        self._message_type = message_type
        self.table: dict[str, Arrival] = {}
        self._overdue: dict[str, Overdue] = {}
        self.keep_alive = KeepAlive()
        self.finished = self.requeued = self.dead_lettered = self.returned = 0
        self.acknowledged_at = -math.inf
        self.changed_at = -math.inf
        """When a message last came from nsqd's queue, or went back to it."""

    def admit(
        self, connection: Connection, read: frames.Frames, now: float
    ) -> tuple[list[Entry], bool]:
        """Record the messages of one read, and return those that are for the loop.

        Also tell whether some had timed out before they could be read, which shows a standstill.
        """
        arrival, self.changed_at = Arrival(connection, self._acks, read, now), now
        ids, is_after_standstill = arrival.ids, False
        messages = map(self._message_type, zip(ids, read.bodies, strict=True))
        entries = list(zip(messages, repeat(arrival)))
        self._allocator.received(connection.window, now, len(ids), now - frames.newest(read.stamps))
        count = len(self.table)
        recorded = list(map(self.table.setdefault, ids, repeat(arrival)))
        if len(self.table) < count + len(ids):
            entries, is_after_standstill = self._resolve_duplicates(entries, read.stamps, recorded)
        if arrival.redeliveries:
            self._retries.redelivered(arrival.redeliveries)
        if self._held.expired and not self._held.expired.keys().isdisjoint(ids):
            entries = self._adopt_unfinished_jobs(entries)
        return entries, is_after_standstill

    def collect(self, now: float) -> tuple[int, int]:
        """Turn the user's acknowledgements into commands.

        Return the counts of successes, and of first tries that failed.
        """
        acks = self._acks
        successes = len(acks.finished)
        if successes:
            self._finish(acks.finished[:successes])
            del acks.finished[:successes]
            self.acknowledged_at = now
        if not acks.others:
            return successes, 0
        others = [acks.others.popleft() for _ in range(len(acks.others))]
        failures = 0
        if late_ids := {ack.message_id for ack in others if ack.expired}:
            self._buffer.withdraw(lambda message, _: message.id in late_ids)
        for (action, delay, is_failure, expired), group in groupby(others, _ALL_BUT_ID):
            ids = [ack.message_id for ack in group]
            if action is Action.TOUCH:
                for message_id in ids:
                    self.touch(message_id, now)
                continue
            self.acknowledged_at = now
            if expired:
                self.keep_alive.acknowledged(now, expired.received_at)
            if action is Action.REQUEUE:
                requeued = self._requeue(ids, delay, now, is_late=bool(expired))
                if is_failure:
                    failures += sum(tries <= 1 for tries in starmap(self._retries.tries, requeued))
                continue
            self._finish(ids)
            if action is Action.FINISH:
                successes += len(ids)
            else:
                self.dead_lettered += len(ids)
        return successes, failures

    def hand_back(self, entries: list[Entry], now: float) -> None:
        """Requeue messages that the user has not seen, or let them time out if that is safer."""
        for arrival, run in self._remove([message[0] for message, _ in entries]):
            if arrival is None:  # Its connection has just been lost.
                continue
            self.returned += len(run)
            if arrival.connection.write_error:
                arrival.connection.window.probe.allow_for(now, len(run))
            else:
                arrival.connection.requeue(run, repeat(0), now)

    def touch(self, message_id: str, now: float) -> None:
        """Restart a message's timeout, unless ``--max-msg-timeout`` would make that earlier."""
        if arrival := self.table.get(message_id):
            terms = arrival.connection.terms
            until = min(now + terms.msg_timeout, arrival.received_at + terms.max_msg_timeout)
            if until >= arrival.deadline(message_id):
                arrival.touched_until[message_id] = until
                arrival.connection.send(commands.touch(message_id))

    def time_out(self, ids: list[str], now: float) -> None:
        for key in ids:
            connection = self.table[key].connection
            self._overdue[key] = Overdue(State.TIMED_OUT, connection, now + commands.LATEST_SCAN)
            connection.window.probe.allow_for(now)
        self._expire(ids)

    def adopted(self) -> dict[str, float]:
        """Return when the user's delivery of each adopted message came."""
        overdue = self._overdue.copy().items()
        return {
            key: it.time for key, it in overdue if it.state is State.ADOPTED and key in self.table
        }

    def forget_overdue(self, now: float) -> None:
        self._overdue = {
            key: each
            for key, each in self._overdue.items()
            if (key in self.table if each.state is State.ADOPTED else now < each.time)
        }

    def refused(self, connection: Connection, failed: refusals.FailedAck) -> None:
        """Take nsqd's error for a FIN, REQ or TOUCH."""
        message_id = failed.nsqd_id + connection.id_suffix
        self.finished -= failed.verb == "FIN"
        overdue = self._overdue.get(message_id)
        if failed.verb == "FIN" and overdue and overdue.state is State.FINISHED_LATE:
            del self._overdue[message_id]
            self._acks.count_late(message_id)
            return
        if failed.is_lost:
            self._acks.log.error(
                "%s is lost: it was requeued, and %s. Prefetched messages are now kept. "
                "Check the node's disk",
                message_id,
                connection.write_error,
            )
        else:
            log.debug("nsqd refused %s for %s: %s", failed.verb, message_id, failed.reason)
        # After a crash nsqd sends some messages twice, and counts the copy as in flight for ever.
        connection.window.probe.mark_miscounted()
        arrival = self.table.get(message_id)
        if failed.verb == "TOUCH" and arrival and arrival.connection is connection:
            self._expire([message_id])

    def abandon(self, connection: Connection) -> None:
        """Give up the messages of a connection that has been lost."""
        self._expire([key for key, each in self.table.items() if each.connection is connection])

    def release_all(self, now: float) -> dict[Connection, list[str]]:
        """Send the acknowledgements given so far, and return the other ids by connection."""
        self.returned += len(self._buffer.withdraw(lambda *_: True))
        for key in self.table:  # This comes first, so that no acknowledgement can slip between.
            self._held.expire(key, self._acks)
        self.collect(now)
        unacknowledged: dict[Connection, list[str]] = {}
        for arrival, run in self._remove(list(self.table)):
            if arrival:
                unacknowledged.setdefault(arrival.connection, []).extend(run)
        return unacknowledged

    def oldest_work_began_at(self) -> float:
        """Return since when the user has had the oldest message, or infinity if there is none.

        Nothing notes when a message is taken. That was no earlier than its arrival, and no earlier
        than the end of its loop's last wait.
        """
        held = self._held.messages
        began_at = {key: each.received_at for key, each in self.table.copy().items() if key in held}
        began_at.update(self.adopted())
        for reader in self._buffer.readers.copy():
            for message in reader.in_hand:
                if held.get(message.id) is message or message._expired:
                    began_at[message.id] = max(message._arrival.received_at, reader.clock[1])
        return min(began_at.values(), default=math.inf)

    def _adopt_unfinished_jobs(self, entries: list[Entry]) -> list[Entry]:
        """Leave out each message whose expired delivery the user is still going to acknowledge.

        That acknowledgement then counts for the new delivery, and the job does not run twice.
        """
        running = {m.id for each in self._buffer.readers.copy() for m in each.in_hand if m._expired}
        others = []
        for message, arrival in entries:
            key, verdicts = message.id, self._max_attempts
            earlier = self._held.expired.get(key)
            if (
                earlier
                and earlier.acks is self._acks
                and not (verdicts and verdicts.is_hopeless(arrival.attempts(key)))
                and (key in running or self.keep_alive.is_still_queued(earlier.received_at))
            ):
                self._overdue[key] = Overdue(State.ADOPTED, arrival.connection, earlier.received_at)
            else:
                others.append((message, arrival))
        return others

    def _remove(self, ids: list[str]) -> list[tuple[Arrival | None, list[str]]]:
        """Take ids out of the table, and return them in runs, each with its arrival if any."""
        runs, start = [], 0
        for arrival, group in groupby(map(self.table.pop, ids, repeat(None))):
            run = ids[start : (start := start + len(list(group)))]
            runs.append((arrival, run))
            if arrival:
                self._allocator.acknowledged(arrival.connection.window, len(run))
        return runs

    def _finish(self, ids: list[str]) -> None:
        for arrival, run in self._remove(ids):
            if arrival:
                arrival.connection.send(commands.fin(run))
                self.finished += len(run)
            else:
                for message_id in run:
                    self._finish_late(message_id)

    def _finish_late(self, message_id: str) -> None:
        """Send the FIN if nsqd may not have noticed the timeout yet. It says so if it has."""
        overdue = self._overdue.get(message_id)
        if overdue and overdue.state is State.TIMED_OUT and overdue.connection.is_open:
            overdue.connection.send(commands.fin([message_id]))
            self._allocator.acknowledged_late(overdue.connection.window)
            self._overdue[message_id] = overdue._replace(state=State.FINISHED_LATE)
            self.finished += 1
        else:
            self._acks.count_late(message_id)

    def _requeue(
        self, ids: list[str], delay: float | None, now: float, is_late: bool
    ) -> list[tuple[str, int]]:
        """Send the user's requeues, and return the id and attempts of each that is in time."""
        # A late one does not apply to a later delivery that has been yielded.
        missed = {key for key in ids if key in self._held.messages} if is_late else set()
        requeued: list[tuple[str, int]] = []
        for arrival, run in self._remove([*filterfalse(missed.__contains__, ids)]):
            if arrival:
                attempts = [*map(arrival.redeliveries.get, run, repeat(1))]
                delays = map(partial(self._retries.requeued, now, delay), run, attempts)
                arrival.connection.requeue(run, delays, now)
                requeued += zip(run, attempts, strict=True)
                self.changed_at = now
            else:
                missed.update(run)
        for message_id in missed:
            self._acks.count_late(message_id)
        self.requeued += len(requeued)
        return requeued

    def _resolve_duplicates(
        self, entries: list[Entry], stamps: list[bytes], recorded: list[Arrival]
    ) -> tuple[list[Entry], bool]:
        """Keep one delivery of each message that was already in flight. See ``admit``."""
        arrival, is_after_standstill = entries[0][1], False
        window = arrival.connection.window
        window.probe.mark_miscounted()
        kept: dict[str, tuple[Entry, int]] = {}
        superseded = []
        for entry, stamp, earlier in zip(entries, stamps, recorded, strict=True):
            key, attempts = entry[0].id, frames.read_stamp(stamp)[1]
            if key not in kept and earlier is arrival:
                kept[key] = entry, attempts
                continue
            has_timed_out = attempts > (kept[key][1] if key in kept else earlier.attempts(key))
            if has_timed_out and key not in kept:  # nsqd took the earlier one back unnoticed.
                kept[key] = entry, attempts
                superseded.append(key)
                continue
            self._allocator.acknowledged(window, 1)
            if has_timed_out:
                is_after_standstill = True
            else:  # This is a copy from a disk queue that was replayed after a crash.
                window.probe.allow_for(arrival.received_at)
        is_after_standstill |= self._expire(superseded) > 0
        self.table.update(dict.fromkeys(superseded, arrival))
        return [entry for entry, _ in kept.values()], is_after_standstill

    def _expire(self, ids: list[str]) -> int:
        """Drop messages that nsqd no longer waits for, and return how many were in the buffer."""
        if not ids:
            return 0
        chosen = set(ids)
        unread = self._buffer.withdraw(lambda message, _: message.id in chosen)
        self._remove(ids)
        for message_id in ids:
            self._held.expire(message_id, self._acks)
        return len(unread)
