"""Touching the messages that are to be kept alive, and noticing those that time out.

A message in the buffer is always kept alive. With ``auto_touch``, so is one that the loop body is
working on, and one that the loop has passed if ``keepalive`` says so.
"""

from __future__ import annotations

import math
import sys
import traceback
from itertools import filterfalse
from operator import attrgetter

from simplensq._consumer.acks import Acks
from simplensq._consumer.buffer import Arrival, Buffer, Reader, Turn
from simplensq._consumer.in_flight import InFlight

_BUFFERING = 0.05  # Seconds that a message may spend in nsqd's buffer after its timeout has begun.
_TOUCH_AFTER = 1 / 3  # Of its timeout. A TOUCH that is delayed by as much again is still in time.
_REVIEWS = 8  # A message is looked at so many times in one timeout, once it is old enough to touch.
_LONGEST_SPACING = 1.0  # Seconds between sweeps. Each also gives the other rules a turn.
_SHORTEST_SPACING = 0.02  # Seconds for which other subscriptions have the thread between sweeps.
_SWEEP_COUNT = 20_000  # One sweep ends after about so many messages, for the same reason.
_REVIEW_SPACING = 1e-5  # Seconds between two reviews of all passed messages, for each of them.


class Timeouts:
    """It belongs to the I/O thread."""

    def __init__(self, in_flight: InFlight, acks: Acks, buffer: Buffer, auto_touch: bool) -> None:
        self._in_flight = in_flight
        self._table = in_flight.table
        self._keep_alive = in_flight.keep_alive
        self._held = acks.held
        self._log = acks.log
        self._buffer = buffer
        self._auto_touch = auto_touch
        self.due = -math.inf
        """When to call ``sweep``, if any message is in flight."""
        self.abandoned_at = -math.inf
        """When passed messages last timed out with nothing acknowledged since they came."""
        self._passed: dict[str, Arrival] = {}  # As of the last review, like the next.
        self._adopted: dict[str, float] = {}
        self._passed_due = -math.inf

    def sweep(self, turn: Turn, msg_timeout: float) -> None:
        now, was_active = turn.now, self._keep_alive.is_active
        if now >= self._passed_due:
            self._review_passed(turn, msg_timeout)
        arrivals = dict.fromkeys(self._table.values())
        for arrival in arrivals:
            if arrival.review_at == -math.inf or (self._keep_alive.is_active and not was_active):
                arrival.review_at = arrival.received_at + _TOUCH_AFTER * msg_timeout
        due = [arrival for arrival in arrivals if now >= arrival.review_at]
        # In this order, a message that a reader takes meanwhile is in one of the two.
        buffered = self._buffer.ids() if due else set()
        in_hand = _in_hand(turn) if due else {}
        timed_out, count = [], 0
        for arrival in due:
            timed_out += self._review(now, arrival, buffered, in_hand)
            if (count := count + len(arrival.ids)) > _SWEEP_COUNT:
                break
        latest = now + min(msg_timeout / _REVIEWS, _LONGEST_SPACING)
        next_review = min(latest, *(arrival.review_at for arrival in arrivals))
        self.due = max(next_review, now + _SHORTEST_SPACING)
        self._time_out([*dict.fromkeys(timed_out)], now, in_hand)

    def _review_passed(self, turn: Turn, msg_timeout: float) -> None:
        """Find the messages that the loop has moved on from. There can be millions."""
        now, in_flight, passed = turn.now, self._in_flight, self._passed
        is_held = self._held.messages.__contains__
        for key in [*filterfalse(is_held, passed)]:
            if key not in self._held.expired:
                received_at = self._adopted.get(key, passed.pop(key).received_at)
                self._keep_alive.acknowledged(now, received_at)
        in_flight.forget_overdue(now)
        self._adopted = in_flight.adopted()
        oldest = min(map(attrgetter("received_at"), passed.values()), default=now)
        oldest = min([oldest, *(time for key, time in self._adopted.items() if key in passed)])
        acknowledged = in_flight.finished + in_flight.requeued
        self._keep_alive.review(now, acknowledged, now - oldest, msg_timeout)
        self._passed = self._table.copy()
        # The second look at what is held leaves out what was in hand at the first, and is done now.
        others = [*filterfalse(is_held, self._table)]
        in_hand = _in_hand(turn)
        for key in (*others, *filterfalse(is_held, self._table), *in_hand):
            if key in in_hand or key not in self._adopted:
                self._passed.pop(key, None)
        self._passed_due = now + min(_REVIEW_SPACING * len(self._passed), msg_timeout / _REVIEWS)

    def _review(
        self, now: float, arrival: Arrival, buffered: set[str], in_hand: dict[str, Reader]
    ) -> list[str]:
        """Touch those of an arrival's messages that need it, and return those that timed out."""
        connection, timed_out = arrival.connection, []
        timeout = connection.terms.msg_timeout
        # nsqd began the timeout before the message set out, and a TOUCH takes time to reach it.
        round_trip = connection.window.size.round_trip.seconds
        transit = _BUFFERING + min(round_trip, _TOUCH_AFTER * timeout)
        passed = self._passed if self._keep_alive.is_active else ()
        arrival.review_at = now + timeout / _REVIEWS
        for key in arrival.ids:
            if self._table.get(key) is not arrival:
                continue
            deadline = arrival.deadline(key)
            if now >= deadline - transit:
                timed_out.append(key)
                continue
            is_kept = key in buffered or (self._auto_touch and (key in in_hand or key in passed))
            if is_kept and now >= deadline - (1 - _TOUCH_AFTER) * timeout:
                self._in_flight.touch(key, now)
                deadline = arrival.deadline(key)
            arrival.review_at = min(arrival.review_at, deadline - transit)
        return timed_out

    def _time_out(self, ids: list[str], now: float, in_hand: dict[str, Reader]) -> None:
        passed = []
        for key in ids:
            received_at = self._table[key].received_at
            if key in self._passed and key not in self._adopted:
                passed.append(key)
                if self._in_flight.acknowledged_at <= received_at:
                    self.abandoned_at = now
            elif key in in_hand and key in self._held.messages:
                self._warn_of_long_job(key, in_hand[key], now - received_at)
        self._in_flight.time_out(ids, now)
        if passed:
            self._log.warning(
                "%d message(s), such as %s, timed out with no finish or requeue, and nsqd will "
                "deliver them again. Call finish() on each message that has been dealt with",
                len(passed),
                passed[0],
            )

    def _warn_of_long_job(self, message_id: str, reader: Reader, seconds: float) -> None:
        frame = sys._current_frames().get(reader.thread)
        self._log.warning(
            "nsqd is taking %s back after %.0f s, while the loop is still working on it. "
            "Shorten the job, or %s. The loop is at:\n%s",
            message_id,
            seconds,
            "raise nsqd's --max-msg-timeout"
            if self._auto_touch
            else "touch the message in time, within nsqd's --max-msg-timeout",
            "".join(traceback.format_stack(frame)).rstrip() if frame else "(its thread has ended)",
        )


def _in_hand(turn: Turn) -> dict[str, Reader]:
    return {message[0]: reader for reader in turn.readers for message in reader.in_hand}
