"""The messages that nsqd is waiting to hear about, and the FIN, REQ and TOUCH commands for them."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Collection
from itertools import filterfalse, groupby, repeat, takewhile
from operator import attrgetter

from simplensq._consumer.acks import Ack, Acks, Action, Held
from simplensq._consumer.buffer import Buffer, Entry, Reader
from simplensq._consumer.connection import Connection
from simplensq._consumer.keepalive import KeepAlive
from simplensq._consumer.rdy import Allocator
from simplensq._consumer.retries import Retries, Verdict
from simplensq._runtime.logs import log
from simplensq._wire import commands, frames, refusals
from simplensq.message import Message

_BUFFERING = 0.05  # Seconds that a message may spend in nsqd's buffer after its timeout has begun.
_SWEEP_COUNT = 20_000  # One sweep ends after about so many messages, so that others get a turn.
_REVIEW_SPACING = 1e-5  # Seconds between two reviews of all passed messages, for each of them.


class Arrival:
    """What the messages of one read share, so that each costs little more than its pair."""

    is_surplus = False
    """Its messages came although the loop had enough, because several nodes sent at once."""
    is_stale = False
    """Its messages may have timed out in a standstill, so they must not be yielded."""
    return_at = math.inf
    """When its messages are handed back, if no reader has taken them."""

    def __init__(
        self, connection: Connection, acks: Acks, ids: list[str], stamps: list[bytes], now: float
    ) -> None:
        self.connection = connection
        self.acks = acks
        self.received_at = now
        self.review_at = now + connection.terms.msg_timeout / 3
        """None of its messages needs a TOUCH or times out before this."""
        self.ids = ids
        self._stamps = stamps
        self._index: dict[str, bytes] | None = None

    def attempts(self, message_id: str) -> int:
        return self._stamp(message_id)[1]

    def timestamp(self, message_id: str) -> float:
        return self._stamp(message_id)[0] / 1e9

    def _stamp(self, message_id: str) -> tuple[int, int]:
        if self._index is None:
            self._index = dict(zip(self.ids, self._stamps, strict=True))
        return frames.read_stamp(self._index[message_id])


class InFlight:
    """One subscription's messages, over all its connections. It belongs to the I/O thread.

    Each is in ``table`` from when it is read until it is acknowledged or times out. It may be in
    the buffer, or held by the user, or neither if an interrupt struck just as a reader took it.
    """

    def __init__(
        self,
        acks: Acks,
        held: Held,
        buffer: Buffer,
        allocator: Allocator,
        retries: Retries,
        auto_touch: bool,
        message_type: type[Message] = Message,
    ) -> None:
        self._acks = acks
        self._held = held
        self._buffer = buffer
        self._allocator = allocator
        self._retries = retries
        self._auto_touch = auto_touch
        self._message_type = message_type
        self.table: dict[str, Arrival] = {}
        self.keep_alive = KeepAlive()
        self.finished = self.requeued = self.dead_lettered = self.returned = 0
        self.acknowledged_at = -math.inf
        self.changed_at = -math.inf
        """When a message last came from nsqd's queue, or went back to it."""
        self.has_stale_messages = False
        """Messages have timed out before they could be read, so the network was stalled."""
        self._touched_until: dict[str, float] = {}
        self._passed: dict[str, Arrival] = {}  # As of the last review. See ``keepalive``.
        self._passed_reviewed_at = -math.inf
        # These were delivered again and not yielded again. Each has when the user's delivery came.
        self._adopted: dict[str, float] = {}
        self._timed_out: dict[str, tuple[Connection, float]] = {}  # nsqd may still take a FIN.
        self._finished_late: set[str] = set()

    def admit(self, connection: Connection, read: frames.Frames, now: float) -> list[Entry]:
        """Record the messages of one read, and return those that are for the loop."""
        ids, self.changed_at = message_ids(connection, read), now
        arrival = Arrival(connection, self._acks, ids, read.stamps, now)
        messages = map(self._message_type, zip(ids, read.bodies, strict=True))
        entries = list(zip(messages, repeat(arrival)))
        self._allocator.received(connection.window, now, len(ids), now - frames.newest(read.stamps))
        count = len(self.table)
        recorded = list(map(self.table.setdefault, ids, repeat(arrival)))
        if len(self.table) < count + len(ids):
            entries = self._resolve_duplicates(entries, read.stamps, recorded)
        if self._retries.watches_redeliveries and frames.has_redeliveries(read.stamps):
            for message, _ in entries:
                if (attempts := arrival.attempts(message.id)) != 1:
                    message._verdict = self._retries.redelivered(message.id, attempts)
        if self._held.expired and not self._held.expired.keys().isdisjoint(ids):
            entries = self._without_unfinished_jobs(entries)
        return entries

    def collect(self, now: float) -> tuple[int, int, int]:
        """Turn the user's acknowledgements into commands.

        Return the counts of successes, of first tries that failed, and of retries that failed.
        """
        acks = self._acks
        successes = len(acks.finished)
        if successes:
            self._finish(acks.finished[:successes])
            del acks.finished[:successes]
            self.acknowledged_at = now
        if not acks.others:
            return successes, 0, 0
        others = [acks.others.popleft() for _ in range(len(acks.others))]
        if late_ids := {ack.message_id for ack in others if ack.expired}:
            self._buffer.withdraw(lambda message, _: message.id in late_ids)
        failures = failed_retries = 0
        for ack in others:
            if ack.action is Action.TOUCH:
                self.touch(ack.message_id, now)
                continue
            self.acknowledged_at = now
            if ack.expired:
                self.keep_alive.acknowledged(now, ack.expired.received_at)
            if ack.action is not Action.REQUEUE:
                successes += ack.action is Action.FINISH
                self.dead_lettered += ack.action is Action.DEAD_LETTER
                self._finish([ack.message_id])
            elif (tries := self._requeue_for_user(ack, now)) and ack.is_failure:
                failures += tries == 1
                failed_retries += tries > 1
        return successes, failures, failed_retries

    def hand_back(self, entries: list[Entry], now: float) -> None:
        """Requeue messages that the user has not seen, or let them time out if that is safer."""
        for message, _ in entries:
            if not (arrival := self._remove(message.id)):
                continue
            self.returned += 1
            if arrival.connection.write_error:
                arrival.connection.window.probe.allow_for(now)
            else:
                arrival.connection.send(commands.req(message.id, 0))

    def touch(self, message_id: str, now: float) -> None:
        """Restart a message's timeout, unless ``--max-msg-timeout`` would make that earlier."""
        if arrival := self.table.get(message_id):
            terms = arrival.connection.terms
            until = min(now + terms.msg_timeout, arrival.received_at + terms.max_msg_timeout)
            if until >= self._deadline(message_id, arrival):
                self._touched_until[message_id] = until
                arrival.connection.send(commands.touch(message_id))

    def sweep(self, now: float, readers: list[Reader], msg_timeout: float) -> tuple[float, int]:
        """Touch the messages that are to be kept alive, and drop those that have timed out.

        Return the next deadline, and how many timed out with nothing acknowledged meanwhile.
        """
        self._forget_timed_out(now)
        was_active = self.keep_alive.is_active
        spacing = min(_REVIEW_SPACING * len(self._passed), msg_timeout / 8)
        if now >= self._passed_reviewed_at + spacing:
            self._review_passed(now, readers, msg_timeout)
        arrivals = dict.fromkeys(self.table.values())
        if self.keep_alive.is_active and not was_active:
            for arrival in arrivals:
                arrival.review_at = min(arrival.review_at, now)
        due = [arrival for arrival in arrivals if now >= arrival.review_at]
        # In this order, a message that a reader takes meanwhile is in one of the two.
        buffered = self._buffer.ids() if due else set()
        in_hand = _in_hand(readers) if due else {}
        timed_out, count = [], 0
        for arrival in due:
            timed_out += self._review(now, arrival, buffered, in_hand)
            if (count := count + len(arrival.ids)) > _SWEEP_COUNT:
                break
        next_review = min((arrival.review_at for arrival in arrivals), default=math.inf)
        return next_review, self._time_out([*dict.fromkeys(timed_out)], now, in_hand)

    def refused(self, connection: Connection, error: bytes) -> None:
        """Take nsqd's error for a FIN, REQ or TOUCH."""
        if (failed := refusals.failed_ack(error)) is None:
            return
        message_id = failed.nsqd_id + connection.id_suffix
        self.finished -= failed.verb == "FIN"
        if failed.verb == "FIN" and message_id in self._finished_late:
            self._finished_late.remove(message_id)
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
        for key in list(self.table):
            if arrival := self._remove(key):
                unacknowledged.setdefault(arrival.connection, []).append(key)
        return unacknowledged

    def oldest_work_began_at(self) -> float:
        """Return since when the user has had the oldest message, or infinity if there is none.

        Nothing notes when a message is taken. That was no earlier than its arrival, and no earlier
        than the end of its loop's last wait.
        """
        held = self._held.messages
        began_at = {key: each.received_at for key, each in self.table.copy().items() if key in held}
        began_at.update(self._adopted.copy())
        for reader in self._buffer.readers.copy():
            for message in reader.in_hand:
                if held.get(message.id) is message or message._expired:
                    began_at[message.id] = max(message._arrival.received_at, reader.clock[1])
        return min(began_at.values(), default=math.inf)

    def _review_passed(self, now: float, readers: list[Reader], msg_timeout: float) -> None:
        """Find the messages that the loop has moved on from. There can be millions."""
        is_held = self._held.messages.__contains__
        passed, keep_alive = self._passed, self.keep_alive
        for key in [*filterfalse(is_held, passed)]:
            if key not in self._held.expired:
                keep_alive.acknowledged(now, self._adopted.get(key, passed.pop(key).received_at))
        oldest = min(map(attrgetter("received_at"), passed.values()), default=now)
        oldest = min([oldest, *(time for key, time in self._adopted.items() if key in passed)])
        keep_alive.review(now, self.finished + self.requeued, now - oldest, msg_timeout)
        self._adopted = {key: time for key, time in self._adopted.items() if key in self.table}
        self._passed, self._passed_reviewed_at = self.table.copy(), now
        # The second look at what is held leaves out what was in hand at the first, and is done now.
        others = [*filterfalse(is_held, self.table)]
        in_hand = _in_hand(readers)
        for key in (*others, *filterfalse(is_held, self.table), *in_hand):
            if key in in_hand or key not in self._adopted:
                self._passed.pop(key, None)

    def _review(
        self, now: float, arrival: Arrival, buffered: set[str], in_hand: dict[str, Reader]
    ) -> list[str]:
        """Touch those of an arrival's messages that need it, and return those that timed out."""
        connection, timed_out = arrival.connection, []
        timeout = connection.terms.msg_timeout
        # nsqd began the timeout before the message set out, and a TOUCH takes time to reach it.
        transit = _BUFFERING + min(connection.window.size.round_trip.seconds, timeout / 3)
        passed = self._passed if self.keep_alive.is_active else ()
        arrival.review_at = now + timeout / 8
        for key in arrival.ids:
            if self.table.get(key) is not arrival:
                continue
            deadline = self._deadline(key, arrival)
            if now >= deadline - transit:
                timed_out.append(key)
                continue
            is_kept = key in buffered or (self._auto_touch and (key in in_hand or key in passed))
            if is_kept and now >= deadline - timeout * 2 / 3:
                self.touch(key, now)
                deadline = self._deadline(key, arrival)
            arrival.review_at = min(arrival.review_at, deadline - transit)
        return timed_out

    def _without_unfinished_jobs(self, entries: list[Entry]) -> list[Entry]:
        """Leave out each message whose expired delivery the user is still going to acknowledge.

        That acknowledgement then counts for the new delivery, and the job does not run twice.
        """
        running = {m.id for each in self._buffer.readers.copy() for m in each.in_hand if m._expired}
        others = []
        for message, arrival in entries:
            earlier = self._held.expired.get(message.id)
            if (
                earlier
                and earlier.acks is self._acks
                and message._verdict is not Verdict.HOPELESS
                and (message.id in running or self.keep_alive.is_still_queued(earlier.received_at))
            ):
                self._adopted[message.id] = earlier.received_at
            else:
                others.append((message, arrival))
        return others

    def _deadline(self, message_id: str, arrival: Arrival) -> float:
        first = arrival.received_at + arrival.connection.terms.msg_timeout
        return self._touched_until.get(message_id, first)

    def _remove(self, message_id: str) -> Arrival | None:
        self._touched_until.pop(message_id, None)
        if arrival := self.table.pop(message_id, None):
            self._allocator.acknowledged(arrival.connection.window, 1)
        return arrival

    def _finish(self, ids: list[str]) -> None:
        start = 0
        for arrival, group in groupby(map(self.table.pop, ids, repeat(None))):
            run = ids[start : (start := start + len(list(group)))]
            if arrival is None:
                for message_id in run:
                    self._finish_late(message_id)
            else:
                arrival.connection.send(commands.fin(run))
                self._allocator.acknowledged(arrival.connection.window, len(run))
                self.finished += len(run)
        if self._touched_until:
            for message_id in ids:
                self._touched_until.pop(message_id, None)

    def _finish_late(self, message_id: str) -> None:
        """Send the FIN if nsqd may not have noticed the timeout yet. It says so if it has."""
        connection, _ = self._timed_out.get(message_id, (None, 0))
        if connection and connection.is_open:
            connection.send(commands.fin([message_id]))
            self._allocator.acknowledged_late(connection.window)
            self._finished_late.add(message_id)
            self.finished += 1
        else:
            self._acks.count_late(message_id)

    def _requeue_for_user(self, ack: Ack, now: float) -> int:
        """Return how often the message has been tried, or 0 if the requeue is too late."""
        message_id = ack.message_id
        is_yielded_again = ack.expired and message_id in self._held.messages
        if is_yielded_again or not (arrival := self._remove(message_id)):
            self._acks.count_late(message_id)
            return 0
        attempts = arrival.attempts(message_id)
        delay = self._retries.requeued(now, message_id, attempts, ack.delay)
        arrival.connection.send(commands.req(message_id, delay))
        self.requeued += 1
        self.changed_at = now
        return max(self._retries.tries(message_id, attempts), 1)

    def _resolve_duplicates(
        self, entries: list[Entry], stamps: list[bytes], recorded: list[Arrival]
    ) -> list[Entry]:
        """Keep one delivery of each message that was already in flight."""
        arrival = entries[0][1]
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
                self.has_stale_messages = True
            else:  # This is a copy from a disk queue that was replayed after a crash.
                window.probe.allow_for(arrival.received_at)
        self.has_stale_messages |= self._expire(superseded) > 0
        self.table.update(dict.fromkeys(superseded, arrival))
        return [entry for entry, _ in kept.values()]

    def _expire(self, ids: Collection[str]) -> int:
        """Drop messages that nsqd no longer waits for, and return how many were in the buffer."""
        if not ids:
            return 0
        chosen = set(ids)
        unread = self._buffer.withdraw(lambda message, _: message.id in chosen)
        for message_id in ids:
            self._remove(message_id)
            self._held.expire(message_id, self._acks)
        return len(unread)

    def _time_out(self, ids: list[str], now: float, in_hand: dict[str, Reader]) -> int:
        """Return how many of these the user held while acknowledging nothing."""
        passed, ignored = [], 0
        for key in ids:
            arrival = self.table[key]
            self._timed_out.pop(key, None)
            self._timed_out[key] = arrival.connection, now + commands.LATEST_SCAN
            arrival.connection.window.probe.allow_for(now)
            if key in self._passed and key not in self._adopted:
                passed.append(key)
                ignored += self.acknowledged_at <= arrival.received_at
            elif key in in_hand and key in self._held.messages:
                self._warn_of_long_job(key, in_hand[key], now - arrival.received_at)
        self._expire(ids)
        if passed:
            self._acks.log.warning(
                "%d message(s), such as %s, timed out with no finish or requeue, and nsqd will "
                "deliver them again. Call finish() on each message that has been dealt with",
                len(passed),
                passed[0],
            )
        return ignored

    def _warn_of_long_job(self, message_id: str, reader: Reader, seconds: float) -> None:
        frame = sys._current_frames().get(reader.thread)
        self._acks.log.warning(
            "nsqd is taking %s back after %.0f s, while the loop is still working on it. "
            "Shorten the job, or %s. The loop is at:\n%s",
            message_id,
            seconds,
            "raise nsqd's --max-msg-timeout"
            if self._auto_touch
            else "touch the message in time, within nsqd's --max-msg-timeout",
            "".join(traceback.format_stack(frame)).rstrip() if frame else "(its thread has ended)",
        )

    def _forget_timed_out(self, now: float) -> None:
        timed_out = self._timed_out
        for key in [*takewhile(lambda key: now >= timed_out[key][1], timed_out)]:
            del timed_out[key]
            self._finished_late.discard(key)


def _in_hand(readers: list[Reader]) -> dict[str, Reader]:
    return {message[0]: reader for reader in readers for message in reader.in_hand}


def message_ids(connection: Connection, read: frames.Frames) -> list[str]:
    """Add the origin to nsqd's ids. One join and one split cost far less than a loop."""
    suffix = connection.id_suffix
    return (f"{suffix} ".encode().join(read.ids).decode() + suffix).split(" ")
