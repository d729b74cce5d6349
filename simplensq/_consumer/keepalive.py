"""Deciding whether held messages have been abandoned. The rules are pure; the clock is passed in.

A message is *passed* if the loop has moved on from it and it has not been acknowledged. It may be
waiting in a thread pool or a list, or it may have been forgotten. The evidence against that is
that other passed messages are being acknowledged. While they are, all of them are kept alive.

A loop that only feeds a pool looks very quick. So once passed messages are queueing, which is
when some are acknowledged while others grow old, the subscription holds no more than were
acknowledged in about one message timeout. A loop that collects messages and then finishes them all
is not limited.
"""

from __future__ import annotations

import math

LEAST_LIMIT = 32  # This many messages keep Python's largest default thread pool busy.


class KeepAlive:
    def __init__(self) -> None:
        self.is_active = False
        """Passed messages are to be kept alive."""
        self.limit = math.inf
        """The most messages that should be in flight."""
        self._acknowledged_at = self._reviewed_at = -math.inf
        self._shortest_hold: float | None = None
        self._reached = -math.inf  # The latest arrival among those that have been acknowledged.
        self._recent = 0.0
        self._total = 0

    def acknowledged(self, now: float, received_at: float) -> None:
        """Note that a passed message was acknowledged."""
        self._acknowledged_at, held_for = now, now - received_at
        self._reached = max(self._reached, received_at)
        self._shortest_hold = min(self._shortest_hold or held_for, held_for)

    def is_still_queued(self, received_at: float) -> bool:
        """Tell whether an expired message is probably waiting its turn, and not forgotten."""
        return self.is_active and received_at >= self._reached

    def review(self, now: float, total: int, oldest_age: float, msg_timeout: float) -> None:
        """Update ``is_active`` and ``limit``.

        :param total: How many messages have been acknowledged so far.
        :param oldest_age: The age of the oldest message that was passed at the last review too.
        """
        # Jobs that all take longer than the timeout are acknowledged further apart than that.
        period = max(msg_timeout, 2 * (self._shortest_hold or 0))
        self.is_active = now - self._acknowledged_at < period
        fade = math.exp((self._reviewed_at - now) / period)
        self._recent = self._recent * fade + total - self._total
        is_queueing = self._acknowledged_at > self._reviewed_at and oldest_age > msg_timeout / 3
        self._reviewed_at, self._total = now, total
        if not (self.is_active and oldest_age):
            self.limit = math.inf
        elif is_queueing or self.limit < math.inf:
            self.limit = max(int(self._recent), LEAST_LIMIT)
