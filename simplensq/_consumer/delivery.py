"""Getting messages to the loop at its own pace. It belongs to the I/O thread, and uses no socket.

``prefetch`` says how many messages the loop could use, each :class:`Rule` in use may lower that,
and ``rdy`` shares the result among the connections.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from itertools import islice

from simplensq._consumer.acks import Acks
from simplensq._consumer.attempts import MaxAttempts, RetryRule
from simplensq._consumer.buffer import Buffer, Entry, Signal, Turn
from simplensq._consumer.connection import Connection
from simplensq._consumer.failures import FailureBackoff
from simplensq._consumer.hand_back import HandBack
from simplensq._consumer.in_flight import InFlight
from simplensq._consumer.options import Options
from simplensq._consumer.prefetch import Prefetch
from simplensq._consumer.rate import RateLimit
from simplensq._consumer.rdy import Allocator, Window
from simplensq._consumer.retries import Retries
from simplensq._consumer.rule import Rule
from simplensq._consumer.timeouts import Timeouts
from simplensq._wire import frames, names, refusals
from simplensq.message import Message

_ACK_DELAY = 0.03  # Acknowledgements go out with the next turn, which comes at least this soon.
_BUFFER_SIZE = 64 << 20  # The most bytes that are prefetched.
_PLANNED_SIZE = _BUFFER_SIZE * 3 // 4  # The rest is for what is on its way when bodies grow.
_BUFFER_COUNT = 100_000  # Tiny messages take about as much memory as that.
_BODY_SIZE_FADE = 0.9  # Each read leaves this much of the memory of a larger body.


class Status(enum.Enum):
    """Why the loop has no message, at the end of a turn."""

    BUSY = enum.auto()
    """It is not waiting for one."""
    DONE = enum.auto()
    """It has reached its ``limit``."""
    THROTTLED = enum.auto()
    """It is at its ``rate``, or other workers are still busy."""
    HELD_BACK = enum.auto()
    """It is paused, or gets its messages one at a time."""
    STALLED = enum.auto()
    """None can come until some message is acknowledged."""
    EMPTY = enum.auto()
    """It may have more, and nsqd has sent none."""


class Delivery:
    """A turn is ``begin_turn``, any ``receive``, ``plan``, the writes, and ``end_turn``."""

    def __init__(
        self,
        options: Options,
        buffer: Buffer,
        acks: Acks,
        retries: Retries,
        max_attempts: MaxAttempts | None,
        rate: RateLimit | None,
        message_type: type[Message],
    ) -> None:
        self._options = options
        self._buffer = buffer
        self._acks = acks
        self.allocator = Allocator()
        self.in_flight = InFlight(acks, buffer, self.allocator, retries, max_attempts, message_type)
        self.timeouts = Timeouts(self.in_flight, acks, buffer, options.auto_touch)
        self.due = math.inf
        """When the next turn is needed, if nothing happens before."""
        is_ephemeral = options.channel.endswith(names.EPHEMERAL)
        most = min(options.max_in_flight, _BUFFER_COUNT)
        self._prefetch = Prefetch(most, is_ephemeral, buffer.taken)
        is_retry = max_attempts.is_retry if max_attempts else None
        self._hand_back = HandBack(buffer, self.in_flight, self._prefetch, is_retry)
        self._backoff = FailureBackoff(options.backoff) if options.backoff else None
        self._rules: list[Rule] = [rate] if rate else []
        if max_attempts:
            self._rules.append(
                RetryRule(max_attempts, buffer, self.allocator, self.in_flight.touch)
            )
        self._msg_timeout = math.inf  # The shortest of any connection.
        self._body_size = 1.0
        self._active_at = -math.inf  # When a message last came or was acknowledged.
        buffer.wake_on_wait = True

    @property
    def is_backing_off(self) -> bool:
        return self._backoff in self._rules

    def add(self, connection: Connection) -> None:
        self.allocator.add(connection.window)
        self._msg_timeout = min(self._msg_timeout, connection.terms.msg_timeout)

    def resumed(self, now: float, gap: float) -> None:
        if gap > self._msg_timeout / 2:
            self._hand_back.after_standstill(now, self.allocator.round_trip)

    def begin_turn(self, now: float) -> Turn:
        """Catch up with what the readers have done."""
        buffer, prefetch = self._buffer, self._prefetch
        buffer.wake_on_wait = True
        # The waits are noted first, so that all that their readers did before is seen below.
        turn = Turn(buffer, now, self.allocator.round_trip)
        buffer.update_size()
        if now >= self.timeouts.due and self.in_flight.table:
            self.timeouts.sweep(turn, self._msg_timeout)
            self.allocator.review(now)
            if buffer:
                self._hand_back.review()
        if self._acks.finished or self._acks.others:
            self._active_at, outcomes = now, self.in_flight.collect(now)
            if self._backoff and self._backoff.record(now, *outcomes):
                self._begin_or_end_backoff(self._backoff)
        if (
            now >= prefetch.due
            or (self.allocator.short and not prefetch.is_full)
            or not prefetch.depth
        ):
            prefetch.measure(turn, buffer.taken)
        return turn

    def receive(self, turn: Turn, connection: Connection, read: frames.Frames) -> None:
        """Put the messages of one read in the buffer, or hand them back if there is no room."""
        buffer, now = self._buffer, turn.now
        room, self._active_at = self._room(now), now
        entries, is_after_standstill = self.in_flight.admit(connection, read, now)
        if is_after_standstill:
            self._hand_back.after_standstill(now, self.allocator.round_trip)
        if buffer.size > _BUFFER_SIZE or not entries:
            self.in_flight.hand_back(entries, now)
            return
        self._body_size = max(entries[0][1].size_each, self._body_size * _BODY_SIZE_FADE)
        is_surplus = not self._prefetch.depth and len(buffer) + len(entries) > turn.asked
        entries = self._hand_back.receive(turn, entries, room, is_surplus)
        if self._rules:
            entries, withheld = self._split(entries)
            buffer.add(withheld, buffer.withheld)
        buffer.add(entries, buffer.messages)

    def refused(self, connection: Connection, failed: refusals.FailedAck) -> None:
        """Take nsqd's error for a FIN, REQ or TOUCH, which is also how it replies to a ping."""
        if failed.is_pong:
            self._hand_back.review()
        else:
            self.in_flight.refused(connection, failed)

    def plan(self, turn: Turn) -> tuple[Iterable[Window], list[Entry]]:
        """Return the windows whose RDY may have changed, and what ``end_turn`` is to release."""
        buffer, allocator, now = self._buffer, self.allocator, turn.now
        is_ending = bool(buffer.closed_by or (self._options.limit and self._left() <= 0))
        if (now >= self._hand_back.due or is_ending) and buffer:
            self._hand_back.run(turn, is_ending)
        released = self._choose_withheld(turn) if buffer.withheld else []
        ready = len(buffer.messages) + len(released)
        wanted, is_quick = self._prefetch.wanted(
            turn, ready, len(allocator.windows), allocator.has_been_idle
        )
        ceiling = turn.asked if buffer.withheld or not turn.readers else math.inf
        for rule in self._rules:
            ceiling = min(ceiling, rule.ceiling(turn))
        if ceiling < math.inf:
            wanted, is_quick = min(wanted, int(ceiling) - ready), False
        wanted = min(wanted, max(int((_PLANNED_SIZE - buffer.size) / self._body_size), not ready))
        room = min(self._room(now), self.in_flight.keep_alive.limit - len(self.in_flight.table))
        changed = allocator.plan(
            now,
            room=max(int(room), 0),
            wanted=wanted,
            is_waiting=turn.asked > ready,
            is_quick=is_quick,
            least_slots=self._prefetch.least_slots,
            negligible=self._prefetch.negligible,
        )
        return changed, released

    def end_turn(self, turn: Turn, released: list[Entry]) -> Status:
        """Wake the loops that have messages, set ``due``, and return why any others have none."""
        buffer, acks, table, now = self._buffer, self._acks, self.in_flight.table, turn.now
        if released:  # The acknowledgements have been written, so a crash loses none.
            buffer.release(released)
        buffer.fresh_until = now + self._msg_timeout / 3
        can_serve = buffer.messages and not buffer.closed_by and now >= buffer.opens_at
        status = self._explain_wait(turn) if turn.waits and not can_serve else Status.BUSY
        due = self.allocator.due
        for rule in self._rules:
            due = min(due, rule.due)
        if self._hand_back.due < due and buffer:
            due = self._hand_back.due
        if now < self._hand_back.stale_until < due:
            due = self._hand_back.stale_until
        if self.timeouts.due < due and table:
            due = self.timeouts.due

        # While acknowledgements are likely, a timer collects them, so they need not wake us.
        is_active = now < self._active_at + _ACK_DELAY + 2 * turn.round_trip
        if is_active and table and status is not Status.STALLED:
            acks.must_wake = False
            needs_turn = self.allocator.short or self._rules or not self._prefetch.depth
            buffer.wake_on_wait = bool(needs_turn)
            self.due = min(due, now + _ACK_DELAY)
        else:
            acks.must_wake = True
            self.due = now if acks.finished or acks.others else due
        if can_serve:  # Any earlier, and the loop would ask for a turn that it does not need.
            for wait in (turn.waits or buffer.waits())[: len(buffer.messages)]:
                wait.end(Signal.MESSAGES)
        return status

    def count_passed(self) -> int:
        """Return how many messages the loop has moved on from without acknowledging them."""
        in_hand = sum(len(reader.in_hand) for reader in self._buffer.readers.copy())
        return max(len(self.in_flight.table) - in_hand - len(self._buffer), 0)

    def close(self, now: float) -> dict[Connection, list[str]]:
        """Ask for nothing more, and return the ids that must be requeued on each connection."""
        for window in list(self.allocator.windows):
            self.allocator.remove(window, now)
        unacknowledged = self.in_flight.release_all(now)
        self._acks.close()
        for wait in self._buffer.waits():
            wait.end(Signal.END)
        return unacknowledged

    def _left(self) -> float:
        """Return how many more messages the readers may take under ``limit``."""
        limit, buffer = self._options.limit, self._buffer
        return math.inf if limit is None else limit + buffer.skipped - buffer.taken

    def _room(self, now: float) -> int:
        """Return how many more messages may come."""
        buffer, options = self._buffer, self._options
        if buffer.closed_by or now < self._hand_back.stale_until or buffer.size > _BUFFER_SIZE:
            return 0
        room = options.max_in_flight - len(self.in_flight.table)
        if options.limit is not None:
            room = min(room, options.limit + buffer.skipped - buffer.added)
        return max(room, 0)

    def _split(self, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Return the messages that every rule lets through, and the others."""
        free = entries
        for rule in self._rules:
            free = rule.let_through(free)
        if len(free) == len(entries):
            return entries, []
        identities = set(map(id, free))
        return free, [entry for entry in entries if id(entry) not in identities]

    def _choose_withheld(self, turn: Turn) -> list[Entry]:
        buffer = self._buffer
        count = int(min(turn.asked, self._left())) - len(buffer.messages)
        if count <= 0 or buffer.closed_by:
            return []
        entries: Iterable[Entry] = buffer.withheld
        for rule in self._rules:
            entries = rule.release(turn, entries, count)
        return [*islice(entries, count)]

    def _begin_or_end_backoff(self, backoff: FailureBackoff) -> None:
        buffer = self._buffer
        if backoff.is_active:
            self._rules.append(backoff)
            buffer.withhold_all()
            self._acks.log.warning(
                "new messages of %s keep failing, so they are tried one at a time until one "
                "succeeds. Check what the handler depends on",
                self._options,
            )
        else:
            self._rules.remove(backoff)
            count = int(min(self._left() - len(buffer.messages), len(buffer.withheld)))
            free = self._split([*buffer.withheld])[0]
            buffer.release(free[: max(count, 0)])

    def _explain_wait(self, turn: Turn) -> Status:
        buffer = self._buffer
        if self._options.limit is not None and self._left() <= 0:
            return Status.DONE
        if buffer.closed_by or buffer.stale or turn.now < self._hand_back.stale_until:
            return Status.HELD_BACK
        if self.allocator.is_blocked and not buffer.messages:
            return Status.STALLED
        if buffer.withheld or (self._backoff and self._backoff.due < math.inf):
            return Status.HELD_BACK
        is_busy = len(turn.waits) < min(buffer.quorum, len(turn.readers))
        return Status.THROTTLED if is_busy or turn.now < buffer.opens_at else Status.EMPTY
