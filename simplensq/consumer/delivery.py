"""Getting messages to the loop at its own pace, and telling it when to end.

This module gathers the evidence for the rules in ``prefetch``, ``rdy``, ``backoff``, ``retries``
and ``idle``, and acts on what they decide. It belongs to the I/O thread, and uses no socket.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import cast

from simplensq.consumer.acks import Acks, Held
from simplensq.consumer.backoff import FailureBackoff
from simplensq.consumer.buffer import Buffer, Entry, Reader, Signal, Wait
from simplensq.consumer.connection import Connection, Target
from simplensq.consumer.discovery import Discovery
from simplensq.consumer.idle import IdleCheck
from simplensq.consumer.in_flight import Arrival, InFlight
from simplensq.consumer.options import Options
from simplensq.consumer.prefetch import Prefetch
from simplensq.consumer.rdy import LATEST_SCAN, Allocator, Demand, Window
from simplensq.consumer.retries import Retries, Verdict
from simplensq.errors import ConnectError, NSQError
from simplensq.logs import log
from simplensq.message import Message
from simplensq.wire import frames, names

_ACK_DELAY = 0.03  # Acknowledgements go out with the next turn, which comes at least this soon.
_BUFFER_SIZE = 64 << 20
_BUFFER_COUNT = 100_000
_PACE_INTERVAL = 0.04
_STALL = 1.0
_SUSPECT_ALONE = 1.0  # Seconds for which other workers get no message while a suspect is running.


class Delivery:
    """A turn is ``begin_turn``, any ``receive``, ``plan``, the writes, and ``end_turn``."""

    def __init__(
        self,
        options: Options,
        buffer: Buffer,
        acks: Acks,
        held: Held,
        retries: Retries,
        timeout: float,
    ) -> None:
        self._options = options
        self._buffer = buffer
        self._acks = acks
        self._retries = retries
        self._is_ephemeral = options.channel.endswith(names.EPHEMERAL)
        self.allocator = Allocator()
        self.in_flight = InFlight(acks, held, buffer, self.allocator, retries, options.auto_touch)
        self._prefetch = Prefetch(min(options.max_in_flight, _BUFFER_COUNT))
        self._backoff = FailureBackoff(options.backoff)
        self._idle: IdleCheck | None = None
        if options.idle_timeout is not None:
            self._idle = IdleCheck(self.allocator, options.idle_timeout, timeout)
        self._idle_state = False, 0
        self._msg_timeout = math.inf
        self._body_size = 1.0
        self._done = buffer.taken
        self._readers: list[Reader] = []
        self._waits: list[Wait] = []
        self._wanted_now, self._least_slots = 0, 1
        self._releasing: list[Entry] = []
        self._sweep_at = self._active_at = self._discard_until = -math.inf
        self._measure_at = self._suspect_began_at = -math.inf
        self._stalled_since = math.inf
        self._has_warned_of_stall = self._has_ended = False

    @property
    def is_checking_idle(self) -> bool:
        return self._idle is not None and self._idle.began_at < math.inf

    def add(self, connection: Connection) -> None:
        self.allocator.add(connection.window)
        self._msg_timeout = min(self._msg_timeout, connection.terms.msg_timeout)

    def restart_idle_timeout(self) -> None:
        if self._idle:
            self._idle.reset()

    def lost(self, connection: Connection, now: float) -> None:
        """Note a connection that has failed while it may have had messages."""
        if self._idle:
            until = now + connection.terms.msg_timeout + LATEST_SCAN
            self._idle.stranded_until[connection.target] = until

    def forget_losses(self, is_restarted: Callable[[Target], bool]) -> None:
        """Note the nodes that have gone down: a restart ends all that was in flight."""
        if self._idle:
            stranded = self._idle.stranded_until
            for target in [each for each in stranded if is_restarted(cast(Target, each))]:
                del stranded[target]

    def resumed(self, now: float, gap: float) -> None:
        if gap > self._msg_timeout / 2:
            self._discard(now)

    def begin_turn(self, now: float) -> None:
        buffer = self._buffer
        buffer.wake_on_wait = True
        # The waits are noted first, so that all that their readers did before is seen below.
        self._readers, self._waits, self._wanted_now = [*buffer.readers.copy()], [], 0
        for reader in self._readers:
            if (wait := reader.wait) and wait.outcome is None:
                self._waits.append(wait)
                self._wanted_now += wait.count
        buffer.update_size()
        if now >= self._sweep_at and self.in_flight.table:
            self._sweep(now)
        if self._acks.finished or self._acks.others:
            self._collect(now)
        # While the depth holds no connection back, it need not be exact.
        if now >= self._measure_at or self.allocator.is_short or not self._prefetch.depth:
            self._measure_pace(now)

    def receive(self, connection: Connection, read: frames.Frames, now: float) -> None:
        """Put the messages of one read in the buffer, or hand them back if there is no room."""
        buffer, in_flight = self._buffer, self.in_flight
        room, is_full = self._room(now), buffer.size > _BUFFER_SIZE
        entries = in_flight.admit(connection, read, now)
        self._active_at = now
        self.restart_idle_timeout()
        if in_flight.has_stale_messages:
            self._discard(now)
        if is_full:
            in_flight.hand_back(entries, now)
        if is_full or not entries:
            return

        size_each = read.size / len(read.ids)
        self._body_size = max(size_each, self._body_size * 0.9)
        arrival = entries[0][1]
        if not (self._prefetch.depth or self._backoff.is_active):
            arrival.is_surplus = len(buffer) >= self._wanted_now
        return_at = self._prefetch.return_time(now, arrival.is_surplus)
        arrival.return_at = min(return_at, now + self._msg_timeout / 3)
        if now < self._discard_until:
            arrival.is_stale, arrival.return_at = True, now
            buffer.add(entries, size_each, withhold=True)
            return
        if self._options.max_attempts and frames.has_redeliveries(read.stamps):
            retries = [entry for entry in entries if entry[0]._verdict]
            entries = [entry for entry in entries if not entry[0]._verdict]
            buffer.add(retries, size_each, withhold=True)
            room = max(room - len(retries), 0)
            self._touch_retries(now, (m for each in self._readers for m in each.in_hand[:1]))
        # RDY is only a request: timeouts, and slots that moved between nodes, can overshoot it.
        if len(entries) > room:
            if connection.write_error:
                buffer.add(entries[room:], size_each, withhold=True)
            else:
                in_flight.hand_back(entries[room:], now)
            del entries[room:]
        buffer.add(entries, size_each, withhold=self._backoff.is_active)

    def plan(self, now: float, lag: float) -> Iterable[Window]:
        """Decide what to hand back and what to ask for. Return the windows that have changed."""
        buffer = self._buffer
        is_ending = not buffer.is_open or (self._options.limit and self._is_at_limit())
        if (now >= buffer.return_at or is_ending) and buffer:
            self._hand_back(now)
        wanted_now, depth = self._wanted_now, self._prefetch.depth
        connections = len(self.allocator.windows)
        is_quick = self._prefetch.capacity >= connections
        if self._is_ephemeral:
            slots = self._prefetch.ephemeral_slots(self.allocator.has_been_idle)
            self._least_slots = max(slots, 1)
            depth, is_quick = max(depth, slots * connections), is_quick or slots > 0

        verdicts = buffer.verdicts_in_use(self._readers) if self._options.max_attempts else ()
        if self._backoff.is_active:
            wanted_now = min(wanted_now, int(now >= self._backoff.resumes_at))
        if self._backoff.is_active or buffer.withheld or verdicts or not self._readers:
            depth, is_quick = 0, False
        if buffer.withheld and buffer.is_open:
            self._choose_withheld(now, wanted_now, Verdict.SUSPECT in verdicts)

        buffered = len(buffer.messages) + len(self._releasing)
        wanted = max(depth, wanted_now) - buffered
        if now < self._suspect_began_at + _SUSPECT_ALONE and (
            Verdict.SUSPECT in verdicts or self._releasing
        ):
            wanted = 0
        if is_quick and wanted > 0:
            wanted = max(wanted, connections)
        # A quarter is kept in reserve for what is on its way when bodies suddenly grow.
        fits = int((_BUFFER_SIZE * 0.75 - buffer.size) / self._body_size)
        room = min(self._room(now), self.in_flight.keep_alive.limit - len(self.in_flight.table))
        wanted, is_waiting = min(wanted, max(fits, not buffered)), wanted_now > buffered
        demand = Demand(max(int(room), 0), wanted, is_waiting, is_quick, self._least_slots)
        return self.allocator.plan(now, demand, lag)

    def end_turn(
        self, now: float, discovery: Discovery, connections: Collection[Connection]
    ) -> float:
        """Wake the loops for which there is news, and return when the next turn is due."""
        buffer, table = self._buffer, self.in_flight.table
        if self._releasing:  # The acknowledgements have been written, so a crash loses none.
            buffer.release(self._releasing)
            self._releasing = []
        buffer.fresh_until = now + self._msg_timeout / 3
        due = self.allocator.due
        if buffer.messages and buffer.is_open:
            for wait in (self._waits or buffer.waits())[: len(buffer.messages)]:
                wait.end(Signal.MESSAGES)
            self._waits = []
        is_stalled = False
        if self._waits:
            is_stalled = self.allocator.is_blocked and buffer.is_open
            due = min(due, self._conclude(now, discovery, connections))
        else:
            self.restart_idle_timeout()
        self._stalled_since = min(self._stalled_since, now) if is_stalled else math.inf

        expects_acks = bool(table) and now < self._active_at + _ACK_DELAY and not is_stalled
        self._acks.wake_on_next(not expects_acks)
        if expects_acks:
            buffer.wake_on_wait = self.allocator.is_short or not self._prefetch.depth
            due = min(due, now + _ACK_DELAY)
        elif self._acks.finished or self._acks.others:  # They came before they had to wake us.
            due = now
        if buffer.return_at < due and buffer:
            due = buffer.return_at
        return self._sweep_at if table and self._sweep_at < due else due

    def close(self, now: float) -> dict[Connection, list[str]]:
        """Ask for nothing more, and return the ids that must be requeued on each connection."""
        for window in list(self.allocator.windows):
            self.allocator.remove(window, now)
        in_flight = self.in_flight
        unacknowledged = in_flight.release_all(now)
        self._acks.close()
        if self._has_ended and self._buffer.taken and in_flight.acknowledged_at == -math.inf:
            log.warning(
                "the loop over %s took %d message(s) and finished none, so nsqd will deliver "
                "them again. Call finish() on each message that has been dealt with",
                self._options,
                self._buffer.taken,
            )
        for wait in self._buffer.waits():
            wait.end(Signal.END)
        return unacknowledged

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
        requeued = self.in_flight.requeued
        successes, failures, failed_retries = self.in_flight.collect(now)
        if self.in_flight.requeued > requeued:
            self.restart_idle_timeout()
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
        self._prefetch.update(now, done, worked, self.allocator.delay, 2 * self.allocator.lag)

    def _sweep(self, now: float) -> None:
        next_deadline, ignored = self.in_flight.sweep(now, self._readers, self._msg_timeout)
        self._sweep_at = max(min(next_deadline, now + self._msg_timeout / 8, now + 1), now + 0.02)
        for window in self.allocator.windows:
            self.allocator.review(window, now)
        if self._buffer:  # What was kept for the readers is due if they have gone.
            self._buffer.return_at = now
        if ignored and self._idle and self._stalled_since < now:
            error = NSQError(
                f"the loop holds as many messages as it may ({self._options.max_in_flight}, or "
                "nsqd's --max-rdy-count), and they have timed out with none finished. Finish each "
                "message as you go, or take many at a time with batches()"
            )
            self._end_waits(error)

    def _discard(self, now: float) -> None:
        """Hand back all that is here or on its way, as it may have timed out in a standstill."""
        self._discard_until = now + 0.05 + 2 * self.allocator.delay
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
            connection.confirm_hand_back()
        is_unused_prefetch = not all(each.is_surplus or each.is_stale for _, each in entries)
        if is_unused_prefetch and self._readers and not is_ending:
            self._prefetch.handed_back()

    def _choose_withheld(self, now: float, wanted_now: int, has_suspect: bool) -> None:
        buffer = self._buffer
        count = min(wanted_now, self._left_under_limit()) - len(buffer.messages)
        # A suspect that hangs must not hold up the other suspects for long.
        allow_suspect = not has_suspect or now > self._suspect_began_at + self._msg_timeout
        self._releasing = buffer.choose_withheld(int(count), allow_suspect)
        if self._releasing and self._backoff.is_active:
            self._backoff.tried(now)
        released = [message for message, _ in self._releasing]
        if released and released[0]._verdict is Verdict.SUSPECT:
            self._suspect_began_at = now
        if len(buffer.withheld) > len(released):
            self._touch_retries(now, released)

    def _touch_retries(self, now: float, running: Iterable[Message]) -> None:
        """If one of these kills the process, have it time out after those that are waiting.

        The next consumer then gets the others first, and finishes them before it dies too.
        """
        for message in running:
            if message._verdict:
                self.in_flight.touch(message.id, now)

    def _conclude(
        self, now: float, discovery: Discovery, connections: Collection[Connection]
    ) -> float:
        """Decide what to tell the waiting loops, as there is no message for them."""
        buffer, backoff, due = self._buffer, self._backoff, math.inf
        is_backing_off = backoff.is_active and now < backoff.resumes_at
        if buffer.is_stopped or self._is_at_limit():
            self._has_ended |= not buffer.is_stopped
            self._end_waits(Signal.END)
        elif discovery.failure:
            self._end_waits(discovery.failure)
        elif now < self._discard_until:
            due = self._discard_until
        elif is_backing_off or self.allocator.is_blocked or buffer.withheld or not buffer.is_open:
            for wait in self._waits:
                if wait.has_batch:
                    wait.end(Signal.YIELD_BATCH)
            due = backoff.resumes_at if is_backing_off else self._warn_of_stall(now)
        elif self._idle:
            idle_readers = sum(not wait.has_batch for wait in self._waits)
            if idle_readers >= min(buffer.quorum, len(self._readers)):
                return self._check_idle(self._idle, now, discovery, connections)
        self.restart_idle_timeout()
        return due

    def _warn_of_stall(self, now: float) -> float:
        in_flight = self.in_flight
        if self._has_warned_of_stall or not self.allocator.is_blocked or self._buffer.is_paused:
            return math.inf
        if now < (due := max(min(self._stalled_since, now), in_flight.acknowledged_at) + _STALL):
            return due
        in_hand = sum(len(reader.in_hand) for reader in self._readers)
        if (
            len(in_flight.table) > in_hand + len(self._buffer)
            and not in_flight.keep_alive.is_active
        ):
            self._has_warned_of_stall = True
            log.warning(
                "the loop is stalled: %d unacknowledged messages fill max_in_flight (%d) or "
                "nsqd's --max-rdy-count. Finish or requeue each message",
                len(in_flight.table),
                self._options.max_in_flight,
            )
        return math.inf

    def _check_idle(
        self, idle: IdleCheck, now: float, discovery: Discovery, connections: Collection[Connection]
    ) -> float:
        # A new node gets the whole timeout to send something, and an outage gets it to end.
        state = bool(connections), len(discovery.joined)
        if state != self._idle_state:
            self._idle_state = state
            idle.reset()
        is_empty = idle.update(now, connections)
        if idle.began_at == now:
            discovery.check_all(now)
        elif is_empty and discovery.is_settled(idle.began_at):
            waited = now - idle.waiting_since
            idle.reset()
            if not (unchecked := " | ".join(discovery.take_unchecked())):
                self._end_as_idle(now, discovery.unknown_topics())
            elif connections:
                self._end_waits(ConnectError(f"the queue may not be empty: {unchecked}"))
            else:
                reason = f"no nsqd could be reached for {waited:.1f} s: {unchecked}"
                self._end_waits(ConnectError(reason))
        return idle.due

    def _end_as_idle(self, now: float, unknown_topics: list[str]) -> None:
        if unknown_topics:
            self._acks.log.warning(
                "the loop ended as idle, but no nsqd has had the topic %s. Check the name",
                " or ".join(unknown_topics[:3]),
            )
        if count := self._retries.count_scheduled(now):
            self._acks.log.warning(
                "the loop over %s ended as idle, but up to %d requeued message(s) are still to "
                "come. Run it again later, or raise idle_timeout",
                self._options,
                count,
            )
        self._has_ended = True
        self._end_waits(Signal.END)

    def _end_waits(self, outcome: Signal | Exception) -> None:
        for wait in self._waits:
            wait.end(outcome)
        self._waits, self._wanted_now = [], 0
