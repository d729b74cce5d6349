"""The ``rate`` of a subscription. The rule is pure, and the clock is passed in.

Messages are spaced evenly, and a quiet period earns no burst. Timers are never exact, so the loop
may catch up by a hundredth of a second. The spacing is wider by the same share, which keeps every
period of one second within the rate.
"""

from __future__ import annotations

import math

_CATCH_UP = 0.01


class RateLimit:
    def __init__(self, rate: float) -> None:
        self._spacing = (1 + _CATCH_UP) / rate
        self.next_at = -math.inf
        """When the loop may take its next message."""

    def allowance(self, now: float, ahead: float = 0) -> int:
        """Return how many messages the loop may take from now until ``ahead`` seconds later."""
        return max(math.floor((now + ahead - self._start(now)) / self._spacing) + 1, 0)

    def due(self, now: float) -> float:
        """Return when to look again. At a high rate, several messages then share one turn."""
        return max(self.next_at, now + _CATCH_UP / 2)

    def taken(self, now: float) -> None:
        self.next_at = self._start(now) + self._spacing

    def _start(self, now: float) -> float:
        return max(self.next_at, now - _CATCH_UP)
