"""How many free slots one connection should have. The rules are pure, and the clock is passed in.

nsqd sends on a connection while its in-flight count is below RDY. The difference is the number
of *free slots*. nsqd keeps what it sends in an output buffer, and flushes that when it is full,
on a timer of 25 ms, or when the last free slot is used. So few slots make messages prompt, and
too few let only that many through in each round trip.

**While the connection keeps up**, it gets as many slots as messages arrive in a few milliseconds
and four round trips. Near nsqd that is one slot for a trickle. Far from it, the slots never run
out, and the timer does the flushing.

**While messages are waiting**, the slots are multiplied in each *round*, which lasts from granting
some slots until the last of them is used. They grow until a round takes seconds, which means that
the link is full. That rule does not depend on the round trip being known.

There are three signs that messages are waiting:

* Their *age* drifts. That is the time of arrival minus nsqd's timestamp, and it is constant on a
  connection that keeps up, whatever the two clocks say.
* Two rounds in a row take no longer than a round trip.
* A single slot is used again and again at an even pace. That shows nothing for sure, so more
  slots are tried for one round.
"""

from __future__ import annotations

import math

BATCH_TIME = 0.0045  # Seconds of arrivals that make one read.
FLUSH_TIMER = 0.025  # nsqd flushes this often anyway.
JITTER = 1.5  # A round trip may take this many times its estimate with nothing amiss.

_HEADROOM = 4  # The slots cover this many round trips, so an estimate may be that much too low.
_PATIENCE = 3  # Slots that fill in one batch time on average seldom take this many times as long.
_MEMORY = 8  # The rate of arrivals is averaged over this many windows.
_LONGEST_ROUND = 2.5  # Seconds. Closing must read what is on its way within the default timeout.
_TURNAROUND = 0.0004  # Seconds that nsqd and this process add to the shortest round trip.
_DRIFT_MEMORY = 0.1  # A backlog shows in the ages at least this often.
_LONGEST_ESTIMATE = 2.0  # Seconds. A slower round is put down to a stall, or to a full link.
_FADE = 0.8  # What is left of a raised estimate after a round that does not confirm it.
_SLOW_ROUNDS = 3  # So many slow rounds of one slot are worth a try with more, if the ages drift.
_EVEN_ROUNDS = 8  # So many are worth it in any case.
_LONGEST_CAP = 1.0  # Seconds. Lifting a cap can delay a reply by as long as the flush timer.
_CAP_GROWTH = 4  # So a peer that waits for each reply is left in peace after a few caps.
_LEAST_GROWTH, _MOST_GROWTH = 4, 16  # With the most, three rounds reach the default window.
_NEAR = 0.001  # Seconds. Growth rises with the square of a round trip, measured in these.


def growth(round_trip: float, least: float = _LEAST_GROWTH) -> float:
    """Return by what factor fetching may grow in one round.

    Small steps cost little next to nsqd. From a round trip of 4 ms on, they are at their largest.
    """
    return min(max((round_trip / _NEAR) ** 2, least), _MOST_GROWTH)


class RoundTrip:
    """The seconds from asking for a waiting message until it has been read.

    That includes the time that this process needs to react, as when it waits for the GIL.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = self.least = seconds

    def at_most(self, seconds: float) -> None:
        """Note that a round trip took no longer than this. With jitter, others take longer."""
        self.least = min(self.least, seconds)
        self.seconds = min(self.seconds, 2 * seconds)

    def at_least(self, seconds: float) -> None:
        self.seconds = max(self.seconds, min(seconds, _LONGEST_ESTIMATE))

    def fade(self) -> None:
        """Move towards the shortest. A connection that keeps up cannot show that it is back."""
        self.seconds = max(_FADE * self.seconds, self.least)


class Cap:
    """Asks for no more messages than last waited in vain for others, for a while.

    The publisher may be waiting for replies to them. Then this happens again as soon as the cap
    is lifted, and each cap lasts longer than the one before. It does not apply while ages drift.
    """

    def __init__(self) -> None:
        self.slots = 1
        self.until = -math.inf
        self._seconds = 0.0

    def begin(self, now: float, slots: int, patience: float) -> None:
        if now >= self.until:
            is_repeat = now < self.until + 2 * patience
            self._seconds = _CAP_GROWTH * self._seconds if is_repeat else BATCH_TIME
            self._seconds = min(self._seconds, _LONGEST_CAP)
            self.slots, self.until = slots, now + self._seconds


class _Round:
    """One grant that is being timed. Slots are numbered from the start of the connection."""

    __slots__ = ("began_at", "first", "last", "slots")

    def __init__(self, began_at: float, first: int, last: int, slots: int) -> None:
        self.began_at, self.first, self.last = began_at, first, last
        self.slots = slots
        """The free slots just after the grant, including earlier ones."""


class WindowSize:
    """It is told what becomes of one connection's slots, and sets ``target`` and ``patience``.

    :param longest_wait: The most seconds that messages may spend on their way.
    """

    def __init__(self, round_trip: float, longest_wait: float) -> None:
        self.round_trip = RoundTrip(round_trip)
        self.rate = 0.0
        """The messages that arrive in a second."""
        self.target = 1
        self.patience = BATCH_TIME + JITTER * round_trip
        """Seconds of silence after which its slots are not expected to fill."""
        self.slow_round = 0.0
        """The seconds that one slot keeps taking to fill. Only two can show if the path is slow."""
        self._longest_wait = longest_wait
        self._longest_round = min(_LONGEST_ROUND + _HEADROOM * round_trip, longest_wait)
        self._cap = Cap()
        self._received = self._granted = 0
        self._round: _Round | None = None
        self._last_slots, self._last_round, self._last_silence = 0, 0.0, 0.0
        self._quick_rounds = self._slow_rounds = 0
        self._age = math.nan
        self._drifts_until = self._fills_until = -math.inf
        self._silence = 0.0
        self._taken_back_at = -math.inf

    def granted(self, now: float, slots: int) -> None:
        """Note that the connection has been given more slots, and now has this many."""
        last = self._received + slots
        if last > self._granted:
            self._round = self._round or _Round(now, self._granted + 1, last, slots)
            self._granted = last

    def taken_back(self, now: float, slots: int) -> None:
        """Note that the connection is left with this many slots."""
        self._taken_back_at = now
        if not slots:
            self._round = None

    def found_idle(self) -> None:
        self.rate /= 2
        self.target, self._quick_rounds = 1, 0

    def received(
        self, now: float, count: int, age: float, elapsed: float, silence: float, promised: int
    ) -> None:
        """Note the messages of one read. ``choose_target`` must follow.

        :param age: That of the youngest of them.
        :param elapsed: Seconds for which the connection has had slots and no message.
        :param silence: The part of those in which no byte came either.
        :param promised: The slots that may still be used.
        """
        round_trip = self.round_trip.seconds
        memory = _MEMORY * (BATCH_TIME + _HEADROOM * round_trip)
        self.rate = (self.rate * memory + count) / (memory + elapsed)
        # A message may wait in nsqd's buffer for that long on a connection that keeps up.
        if not abs(age - self._age) < FLUSH_TIMER:
            if self._received:
                self._drifts_until = now + _DRIFT_MEMORY + 2 * round_trip
            self._age = age
        self._received = received = self._received + count
        if silence > self._silence:
            self._silence = silence
        if timed := self._round:
            if received - count < timed.first <= received:
                self._time_first_slot(now, timed)
            if received >= timed.last:
                self._end_round(now, timed)
        # While messages wait, slots that were taken back may have been used all the same.
        if self._granted > received + promised and now >= self._drifts_until:
            self._granted, self._round = received + promised, None

    def received_after_flush(self, now: float, count: int) -> None:
        """Note a read on a connection that had been found idle."""
        if now < self._taken_back_at + BATCH_TIME + self.round_trip.seconds:
            self._cap.begin(now, count, self.patience)

    def choose_target(self, now: float, total_rate: float) -> None:
        """Set ``target`` and ``patience``, given the rate of the whole subscription."""
        # With several busy connections, the subscription as a whole still reads every BATCH_TIME.
        batch_time = min(BATCH_TIME * total_rate / self.rate, FLUSH_TIMER)
        headroom = _HEADROOM * self.round_trip.seconds
        size = self.rate * min(batch_time + headroom, self._longest_round)
        is_drifting = now < self._drifts_until
        is_slow = is_drifting and self._slow_rounds >= _SLOW_ROUNDS
        self.slow_round = self._last_round if is_slow else 0.0
        if is_drifting or now < self._fills_until:
            size, batch_time = max(size, self._backlog_size()), BATCH_TIME
        target = math.ceil(size) if size >= 2 else 1
        is_capped = now < self._cap.until and not is_drifting
        self.target = min(target, self._cap.slots) if is_capped else target
        if self.target > 1:
            self.patience = _PATIENCE * batch_time + headroom
        else:
            self.patience = BATCH_TIME + JITTER * self.round_trip.seconds

    def _time_first_slot(self, now: float, timed: _Round) -> None:
        """The slot took a round trip to fill if a message was waiting for it, and else longer."""
        seconds, round_trip = now - timed.began_at, self.round_trip
        if seconds < round_trip.seconds:
            round_trip.at_most(seconds)
        # The ages of deferred messages drift too, so one that came alone proves nothing.
        is_alone = self._received == timed.last - timed.slots + 1
        if now < self._drifts_until:
            round_trip.at_least(0 if is_alone else seconds)
        elif seconds > 2 * round_trip.seconds > 2 * round_trip.least:
            round_trip.fade()

    def _end_round(self, now: float, timed: _Round) -> None:
        seconds, round_trip = now - timed.began_at, self.round_trip.seconds
        is_quick = seconds < JITTER * round_trip + _TURNAROUND
        self._quick_rounds = self._quick_rounds + 1 if is_quick else 0
        # Random arrivals often come in half the time of those before. A round trip seldom does.
        is_even = seconds > self._last_round / 2 or now < self._drifts_until
        is_slow = timed.slots == 1 and is_even and not is_quick
        self._slow_rounds = (self._slow_rounds + 1) % _EVEN_ROUNDS if is_slow else 0
        if self._quick_rounds > 1 or (is_slow and not self._slow_rounds):
            self._fills_until = now + BATCH_TIME + 2 * round_trip
        self._last_slots, self._last_round, self._last_silence = timed.slots, seconds, self._silence
        self._round, self._silence = None, 0.0

    def _backlog_size(self) -> float:
        """Multiply the slots of the last round, unless that would make the next one too long."""
        # On a link that is full, bytes come all the time. So a long silence is a long round trip.
        longest = min(max(self._longest_round, _HEADROOM * self._last_silence), self._longest_wait)
        factor = min(growth(self.round_trip.seconds), longest / (self._last_round + 1e-9))
        return self._last_slots * factor
