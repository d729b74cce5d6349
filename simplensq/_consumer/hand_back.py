"""When a prefetched message is *handed back*, which means requeued without being tried.

A message goes back if there is no room for it, if the loop has not taken it in time, or if the loop
is ending. After a standstill, everything that is here or on its way is *stale*, and goes back too:
nsqd may have timed it out and given it to another consumer.

nsqd destroys a requeued message that it cannot store. So messages go back in growing steps, and
each step waits until a ping has shown that the one before caused no error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

from simplensq._consumer.buffer import Arrival, Buffer, Entry, Turn
from simplensq._consumer.connection import Connection
from simplensq._consumer.in_flight import InFlight
from simplensq._consumer.prefetch import LONGEST_WAIT, Prefetch
from simplensq.message import Message

_SURPLUS_WAIT = 0.1  # Seconds that a message waits if a loop with no prefetch did not ask for it.
_SURPLUS_SPACING = 0.01  # Those go back one by one, or one other consumer would get them all.
_REPLY_TIME = 0.05  # Seconds that nsqd may need to act on a command, besides the round trips.
_STEP_GROWTH = 4
_LARGEST_STEP = 128  # The most messages that a disk which fills just then can destroy.


class _Steps:
    """How many messages may go back on one connection before the next ping."""

    def __init__(self) -> None:
        self._size = self._left = 1
        self._used_at = -math.inf

    def allow(self, connection: Connection, now: float) -> bool:
        """Tell whether one more message may go back now, and count it if so."""
        if connection.pong_at == math.inf:
            return False
        pause = _REPLY_TIME + 2 * connection.window.size.round_trip.seconds
        if now > max(self._used_at, connection.pong_at) + pause:
            self._size = self._left = 1
        self._used_at = now
        self._left -= 1
        return self._left >= 0

    def ask_for_next(self, connection: Connection, now: float) -> None:
        if self._left < 0:
            self._size = self._left = min(_STEP_GROWTH * self._size, _LARGEST_STEP)
            connection.ping(now, must_reply=False)


class HandBack:
    """It belongs to the I/O thread.

    :param is_retry: With ``max_attempts``, it tells which messages must wait for a reader.
    """

    def __init__(
        self,
        buffer: Buffer,
        in_flight: InFlight,
        prefetch: Prefetch,
        is_retry: Callable[[Entry], bool] | None,
    ) -> None:
        self._buffer = buffer
        self._in_flight = in_flight
        self._prefetch = prefetch
        self._is_retry = is_retry or (lambda entry: False)
        self._steps: WeakKeyDictionary[Connection, _Steps] = WeakKeyDictionary()
        self._surplus_returns_at = -math.inf
        self.due = math.inf
        """No message in the buffer is due to go back before this."""
        self.stale_until = -math.inf
        """What arrives before this was on its way during a standstill."""

    def receive(self, turn: Turn, entries: list[Entry], room: int, is_surplus: bool) -> list[Entry]:
        """Plan when the messages of one read go back, and return those that are for the loop."""
        now, arrival = turn.now, entries[0][1]
        if now < self.stale_until:
            self._buffer.add(entries, self._buffer.stale)
            self.review()
            return []
        return_at = now + self._prefetch.longest_wait
        if is_surplus:
            spaced = max(now + _SURPLUS_WAIT, self._surplus_returns_at + _SURPLUS_SPACING)
            self._surplus_returns_at = min(spaced, now + LONGEST_WAIT)
            arrival.is_surplus, return_at = True, self._surplus_returns_at + 2 * turn.round_trip
        return_at = min(return_at, now + arrival.connection.terms.msg_timeout / 3)
        arrival.return_at = max(return_at, now + self._buffer.hold_for)
        self.due = min(self.due, arrival.return_at)
        if len(entries) <= room:
            return entries
        # RDY is only a request: timeouts, and slots that moved between nodes, can overshoot it.
        entries.sort(key=self._is_retry, reverse=True)
        room = max(room, sum(map(self._is_retry, entries)))
        self._in_flight.hand_back(entries[room:], now)
        return entries[:room]

    def after_standstill(self, now: float, round_trip: float) -> None:
        self.stale_until = now + _REPLY_TIME + 2 * round_trip
        self._buffer.make_all_stale()
        self.review()

    def review(self) -> None:
        """Look at the buffer in the next turn, as a pong has come or a reader may have left."""
        self.due = -math.inf

    def run(self, turn: Turn, is_ending: bool) -> None:
        """Hand back what is due, as far as the steps allow."""
        buffer, now, self.due = self._buffer, turn.now, math.inf
        is_reading = bool(turn.readers) and not is_ending
        keeps_all = self._prefetch.least_slots > 1

        def is_due(message: Message, arrival: Arrival) -> bool:
            if arrival.connection.write_error:
                return False
            if is_reading and (keeps_all or self._is_retry((message, arrival))):
                return False
            if now >= arrival.return_at or is_ending:
                return self._allow(arrival.connection, now)
            self.due = min(self.due, arrival.return_at)
            return False

        def may_leave(message: Message, arrival: Arrival) -> bool:
            return bool(arrival.connection.write_error) or self._allow(arrival.connection, now)

        stale = buffer.withdraw(may_leave, buffer.stale)
        untaken = buffer.withdraw(is_due, buffer.messages, buffer.withheld)
        self._in_flight.hand_back(stale + untaken, now)
        for connection, steps in self._steps.items():
            steps.ask_for_next(connection, now)
        if is_reading and (unused := [it.received_at for _, it in untaken if not it.is_surplus]):
            self._prefetch.handed_back(now, len(unused), max(unused) - 2 * turn.round_trip)

    def _allow(self, connection: Connection, now: float) -> bool:
        if connection not in self._steps:
            self._steps[connection] = _Steps()
        return self._steps[connection].allow(connection, now)
