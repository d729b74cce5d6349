"""The ``rate`` of a subscription.

Messages are spaced evenly, and a quiet period earns no burst. Timers are never exact, so the loop
may catch up by a hundredth of a second. The spacing is wider by the same share, which keeps every
period of one second within the rate.
"""

from __future__ import annotations

import math

from simplensq._consumer.buffer import Buffer, Entry, Turn
from simplensq._consumer.rule import Rule
from simplensq._runtime.clock import monotonic

_CATCH_UP = 0.01
_TICK = _CATCH_UP / 2  # A reader is woken this late, so that several messages share one turn.


class RateLimit(Rule):
    def __init__(self, rate: float, buffer: Buffer) -> None:
        self._spacing = (1 + _CATCH_UP) / rate
        self._buffer = buffer
        self._next_at = -math.inf  # When the loop may take its next message.

    def take(self) -> Entry:
        """Pop a message, or raise IndexError if none may be taken. The reader holds the lock."""
        if (now := monotonic()) < self._next_at:
            raise IndexError
        entry = self._buffer.messages.popleft()
        self._next_at = max(self._next_at, now - _CATCH_UP) + self._spacing
        self._buffer.opens_at = self._next_at + _TICK
        return entry

    def ceiling(self, turn: Turn) -> float:
        """Fetch only what the loop may take when it is next woken, or when that arrives."""
        now, round_trip, next_at = turn.now, turn.round_trip, self._next_at
        if now + round_trip < next_at - _TICK:
            self.due = next_at - _TICK - round_trip / 2
            return 0
        opens_at = next_at + _TICK
        self.due = opens_at if now < opens_at else math.inf
        seconds = max(opens_at, now + round_trip) - max(next_at, now - _CATCH_UP)
        return math.floor(seconds / self._spacing) + 1
