"""Getting messages to the loop at its own pace.

This module gathers the evidence for the rules in ``prefetch``, ``rdy``, ``backoff`` and
``retries``, and acts on what they decide. It belongs to the I/O thread, and uses no socket.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

from simplensq._consumer.acks import Acks, Held
from simplensq._consumer.backoff import FailureBackoff
from simplensq._consumer.buffer import Buffer, Entry, Reader, Signal, Wait
from simplensq._consumer.connection import Connection
from simplensq._consumer.in_flight import Arrival, InFlight
from simplensq._consumer.options import Options
from simplensq._consumer.prefetch import Prefetch
from simplensq._consumer.rdy import Allocator, Demand, Window
from simplensq._consumer.retries import Retries, Verdict
from simplensq._wire import frames, names
from simplensq.message import Message

_ACK_DELAY = 0.03  # Acknowledgements go out with the next turn, which comes at least this soon.
_BUFFER_SIZE = 64 << 20
_BUFFER_COUNT = 100_000
_PACE_INTERVAL = 0.04
_SUSPECT_ALONE = 1.0  # Seconds for which other workers get no message while a suspect is running.


class Status(enum.Enum):
    """Why the loop has no message, at the end of a turn."""

    BUSY = enum.auto()
    """It is not waiting for one."""
    DONE = enum.auto()
    """It has reached its ``limit``."""
    HELD_BACK = enum.auto()
    """It is paused, backing off or at its rate, or other workers are still busy."""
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
        held: Held,
        retries: Retries,
        message_type: type[Message],
    ) -> None:
        self._options = options
        self._buffer = buffer
        self._acks = acks
        self.allocator = Allocator()
        self.in_flight = InFlight(
            acks, held, buffer, self.allocator, retries, options.auto_touch, message_type
        )
        self.due = math.inf
        """When the next turn is needed, if nothing happens before."""
        self._prefetch = Prefetch(min(options.max_in_flight, _BUFFER_COUNT))
        self._backoff = FailureBackoff(options.backoff)
        self._is_ephemeral = options.channel.endswith(names.EPHEMERAL)
        self._least_slots = 1
        self._msg_timeout = math.inf
        self._body_size = 1.0
        self._done = buffer.taken
        self._sweep_at = self._measure_at = self._active_at = -math.inf
        self._discard_until = self._suspect_began_at = -math.inf
        # These describe the present turn.
        self._readers: list[Reader] = []
        self._waits: list[Wait] = []
        self._wanted_now = 0
        self._releasing: list[Entry] = []

    @property
    def is_backing_off(self) -> bool:
        return self._backoff.is_active

    def add(self, connection: Connection) -> None:
        self.allocator.add(connection.window)
        self._msg_timeout = min(self._msg_timeout, connection.terms.msg_timeout)

    def resumed(self, now: float, gap: float) -> None:
        if gap > self._msg_timeout / 2:
            self._discard(now)

    def begin_turn(self, now: float) -> bool:
        """Catch up with the loops. Tell whether held messages timed out with none acknowledged."""
        buffer = self._buffer
        buffer.wake_on_wait = True
        # The waits are noted first, so that all that their readers did before is seen below.
        self._readers, self._waits, self._wanted_now = [*buffer.readers.copy()], [], 0
        for reader in self._readers:
            if (wait := reader.wait) and wait.outcome is None:
                self._waits.append(wait)
                self._wanted_now += wait.count
        buffer.update_size()
        is_abandoned = now >= self._sweep_at and bool(self.in_flight.table) and self._sweep(now)
        if self._acks.finished or self._acks.others:
            self._collect(now)
        # While the depth holds no connection back, it need not be exact.
        if now >= self._measure_at or self.allocator.is_short or not self._prefetch.depth:
            self._measure_pace(now)
        return is_abandoned

    def receive(self, connection: Connection, read: frames.Frames, now: float) -> None:
        """Put the messages of one read in the buffer, or hand them back if there is no room."""
        buffer, in_flight = self._buffer, self.in_flight
        room, self._active_at = self._room(now), now
        entries = in_flight.admit(connection, read, now)
        if in_flight.has_stale_messages:
            self._discard(now)
        if buffer.size > _BUFFER_SIZE or not entries:
            in_flight.hand_back(entries, now)
            return

        arrival, size_each = entries[0][1], read.size / len(read.ids)
        self._body_size = max(size_each, self._body_size * 0.9)
        if now < self._discard_until:
            arrival.is_stale, arrival.return_at = True, now
            buffer.add(entries, size_each, withhold=True)
            return
        if not (self._prefetch.depth or self._backoff.is_active):
            arrival.is_surplus = len(buffer) >= self._wanted_now
        return_at = self._prefetch.return_time(now, self.allocator.round_trip, arrival.is_surplus)
        arrival.return_at = min(return_at, now + self._msg_timeout / 3)

        if self._options.max_attempts and frames.has_redeliveries(read.stamps):
            retries = [entry for entry in entries if entry[0]._verdict]
            entries = [entry for entry in entries if not entry[0]._verdict]
            buffer.add(retries, size_each, withhold=True)
            room = max(room - len(retries), 0)
            self._touch_retries(now, (m for each in self._readers for m in each.in_hand[:1]))
        # RDY is only a request: timeouts, and slots that moved between nodes, can overshoot it.
        if len(entries) > room:
            in_flight.hand_back(entries[room:], now)
            del entries[room:]
        buffer.add(entries, size_each, withhold=self._backoff.is_active)

    def plan(self, now: float) -> Iterable[Window]:
        """Decide what to hand back and what to ask for. Return the windows that have changed."""
        buffer = self._buffer
        is_ending = not buffer.is_open or (self._options.limit and self._is_at_limit())
        if (now >= buffer.return_at or is_ending) and buffer:
            self._hand_back(now)
        verdicts = buffer.verdicts_in_use(self._readers) if self._options.max_attempts else ()
        if self._backoff.is_active or buffer.withheld or verdicts or not self._readers:
            wanted, is_quick = self._plan_one_at_a_time(now, Verdict.SUSPECT in verdicts), False
        else:
            wanted, is_quick = self._plan_prefetch()

        buffered = len(buffer.messages) + len(self._releasing)
        if buffer.rate:  # Fetch only what the loop may take by the time that it arrives.
            allowance = buffer.rate.allowance(now, self.allocator.round_trip) - buffered
            wanted, is_quick = min(wanted, allowance), False
        # A quarter is kept in reserve for what is on its way when bodies suddenly grow.
        fits = max(int((_BUFFER_SIZE * 0.75 - buffer.size) / self._body_size), not buffered)
        room = min(self._room(now), self.in_flight.keep_alive.limit - len(self.in_flight.table))
        is_waiting = self._wanted_now > buffered
        demand = Demand(
            max(int(room), 0), min(wanted, fits), is_waiting, is_quick, self._least_slots
        )
        return self.allocator.plan(now, demand)

    def end_turn(self, now: float) -> Status:
        """Wake the loops that have messages, set ``due``, and return why any others have none."""
        buffer, table = self._buffer, self.in_flight.table
        if self._releasing:  # The acknowledgements have been written, so a crash loses none.
            buffer.release(self._releasing)
            self._releasing = []
        buffer.fresh_until = now + self._msg_timeout / 3
        self.due = self.allocator.due
        status = Status.BUSY
        served: list[Wait] = []
        if buffer.messages and buffer.is_open:
            served = (self._waits or buffer.waits())[: len(buffer.messages)]
        elif buffer.is_stopped:
            self.end_waits(Signal.END)
        elif self._waits:
            status = self._explain_wait(now)

        # While acknowledgements are likely, a timer collects them, so they need not wake us.
        active_for = _ACK_DELAY + 2 * self.allocator.round_trip
        is_active = now < self._active_at + active_for and status is not Status.STALLED
        self._acks.wake_on_next(not (is_active and table))
        if is_active and table:
            buffer.wake_on_wait = self.allocator.is_short or not self._prefetch.depth
            self.due = min(self.due, now + _ACK_DELAY)
        elif self._acks.finished or self._acks.others:  # They came before they had to wake us.
            self.due = now
        if buffer.return_at < self.due and buffer:
            self.due = buffer.return_at
        if self._sweep_at < self.due and table:
            self.due = self._sweep_at
        if buffer.rate:
            buffer.wake_on_wait = True
            if buffer.is_throttled(now):
                self.due = min(self.due, buffer.rate.due(now))
                served = []
        for wait in served:  # Any earlier, and the loop would ask for a turn that it does not need.
            wait.end(Signal.MESSAGES)
        return status

    def end_waits(self, outcome: Signal | Exception) -> None:
        for wait in self._waits:
            wait.end(outcome)
        self._waits, self._wanted_now = [], 0

    def count_passed(self) -> int:
        """Return how many messages the loop has moved on from without acknowledging them."""
        in_hand = sum(len(reader.in_hand) for reader in self._readers)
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

    def _plan_prefetch(self) -> tuple[int, bool]:
        """Return how many more messages the loop could use, and whether it is quick."""
        depth, connections = self._prefetch.depth, len(self.allocator.windows)
        is_quick = self._prefetch.capacity >= connections
        if self._is_ephemeral:
            slots = self._prefetch.ephemeral_slots(self.allocator.has_been_idle)
            self._least_slots = max(slots, 1)
            # One more, so that a single buffered message does not leave a connection short.
            depth, is_quick = max(depth, slots * connections + (slots > 1)), is_quick or slots > 0
        wanted = max(depth, self._wanted_now) - len(self._buffer.messages)
        return max(wanted, connections) if is_quick and wanted > 0 else wanted, is_quick

    def _plan_one_at_a_time(self, now: float, has_suspect: bool) -> int:
        """Choose withheld messages for the waiting readers, and return how many more they need."""
        buffer, wanted = self._buffer, self._wanted_now
        if self._backoff.is_active:
            wanted = min(wanted, int(now >= self._backoff.resumes_at))
        if buffer.withheld and buffer.is_open:
            count = min(wanted, self._left_under_limit()) - len(buffer.messages)
            # A suspect that hangs must not hold up the other suspects for long.
            allow_suspect = not has_suspect or now > self._suspect_began_at + self._msg_timeout
            self._releasing = buffer.choose_withheld(int(count), allow_suspect)
        is_suspect = self._releasing and self._releasing[0][0]._verdict is Verdict.SUSPECT
        if is_suspect and not self.allocator.is_settled(now):
            self._releasing = []  # What is on its way would time out after it, and follow it again.
            return 0
        if released := [message for message, _ in self._releasing]:
            if self._backoff.is_active:
                self._backoff.tried(now)
            if released[0]._verdict is Verdict.SUSPECT:
                has_suspect, self._suspect_began_at = True, now
            if len(buffer.withheld) > len(released):
                self._touch_retries(now, released)
        if has_suspect and now < self._suspect_began_at + _SUSPECT_ALONE:
            return 0
        return wanted - len(buffer.messages) - len(released)

    def _explain_wait(self, now: float) -> Status:
        buffer, backoff = self._buffer, self._backoff
        if self._is_at_limit():
            return Status.DONE
        if now < self._discard_until:
            self.due = min(self.due, self._discard_until)
            return Status.HELD_BACK
        is_backing_off = backoff.is_active and now < backoff.resumes_at
        if is_backing_off or self.allocator.is_blocked or buffer.withheld or not buffer.is_open:
            for wait in self._waits:
                if wait.has_batch:
                    wait.end(Signal.YIELD_BATCH)
            if is_backing_off:
                self.due = min(self.due, backoff.resumes_at)
            return (
                Status.STALLED if self.allocator.is_blocked and buffer.is_open else Status.HELD_BACK
            )
        idle_readers = sum(not wait.has_batch for wait in self._waits)
        is_empty = idle_readers >= min(buffer.quorum, len(self._readers))
        return Status.EMPTY if is_empty and not buffer.is_throttled(now) else Status.HELD_BACK

    def _left_under_limit(self) -> float:
        limit, buffer = self._options.limit, self._buffer
        return math.inf if limit is None else limit + buffer.skipped - buffer.taken

    def _is_at_limit(self) -> bool:
        return self._left_under_limit() <= 0

    def _room(self, now: float) -> int:
        """Return how many more messages may come."""
        buffer, options = self._buffer, self._options
        if not buffer.is_open or now < self._discard_until or buffer.size > _BUFFER_SIZE:
            return 0
        room = options.max_in_flight - len(self.in_flight.table)
        if options.limit is not None:
            room = min(room, options.limit + buffer.skipped - buffer.added)
        return max(room, 0)

    def _collect(self, now: float) -> None:
        successes, failures, failed_retries = self.in_flight.collect(now)
        self._active_at, was_active = now, self._backoff.is_active
        if self._backoff.record(now, successes, failures, failed_retries):
            self._buffer.withhold_all()
            self._acks.log.warning(
                "new messages of %s keep failing, so they are tried one at a time until one "
                "succeeds. Check what the handler depends on",
                self._options,
            )
        elif was_active and not self._backoff.is_active:
            self._buffer.release_first_deliveries(self._left_under_limit())

    def _measure_pace(self, now: float) -> None:
        worked, done, self._measure_at = 0.0, self._buffer.taken, now + _PACE_INTERVAL
        for reader in self._readers:
            seconds, since = reader.clock
            if (seconds := seconds + max(now - since, 0)) > reader.counted:
                worked += seconds - reader.counted
                reader.counted = seconds
            done -= len(reader.in_hand)
        done = max(done - self._done, 0)
        self._done += done
        worked /= len(self._readers) or 1
        self._prefetch.update(now, done, worked, self.allocator.round_trip)

    def _sweep(self, now: float) -> bool:
        next_deadline, ignored = self.in_flight.sweep(now, self._readers, self._msg_timeout)
        self._sweep_at = max(min(next_deadline, now + self._msg_timeout / 8, now + 1), now + 0.02)
        for window in self.allocator.windows:
            self.allocator.review(window, now)
        if self._buffer:  # What was kept for the readers is due if they have gone.
            self._buffer.return_at = now
        return ignored > 0

    def _discard(self, now: float) -> None:
        """Hand back all that is here or on its way, as it may have timed out in a standstill."""
        self._discard_until = now + 0.05 + 2 * self.allocator.round_trip
        self.in_flight.has_stale_messages = False
        self._buffer.withhold_all()
        self._buffer.return_at = now
        for _, arrival in self._buffer.withheld:
            arrival.is_stale, arrival.return_at = True, now

    def _hand_back(self, now: float) -> None:
        buffer = self._buffer
        is_ending = not buffer.is_open or self._is_at_limit()
        connections: set[Connection] = set()
        buffer.return_at = math.inf

        def is_due(message: Message, arrival: Arrival) -> bool:
            connection = arrival.connection
            if connection.write_error:
                return arrival.is_stale
            is_kept = self._readers and (message._verdict or self._least_slots > 1)
            if is_kept and not (is_ending or arrival.is_stale):
                return False
            if now >= arrival.return_at or is_ending:
                connections.add(connection)
                return connection.may_hand_back(now)
            buffer.return_at = min(buffer.return_at, arrival.return_at)
            return False

        entries = buffer.withdraw(is_due)
        self.in_flight.hand_back(entries, now)
        for connection in connections:
            connection.confirm_hand_back(now)
        unused = [each.received_at for _, each in entries if not (each.is_surplus or each.is_stale)]
        if unused and self._readers and not is_ending:
            asked_at = max(unused) - 2 * self.allocator.round_trip
            self._prefetch.handed_back(now, len(unused), asked_at)

    def _touch_retries(self, now: float, running: Iterable[Message]) -> None:
        """If one of these kills the process, have it time out after those that are waiting.

        The next consumer then gets the others first, and finishes them before it dies too.
        """
        for message in running:
            if message._verdict:
                self.in_flight.touch(message.id, now)
