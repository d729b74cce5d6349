"""How many messages a subscription may be sent, and how many it wants."""

from __future__ import annotations

import math
from collections.abc import Sequence

from simplensq.consuming.flow import Demand
from simplensq.consuming.inbox import Inbox, Seat
from simplensq.consuming.options import Options
from simplensq.consuming.pace import Pace
from simplensq.consuming.throttle import Throttle

PREFETCH_SIZE = 64 << 20
_PREFETCH_DEPTH = 100_000


class Appetite:
    """Joins the limits (``max_in_flight``, ``limit``, memory, backoff) to the loop's pace."""

    def __init__(self, options: Options, inbox: Inbox) -> None:
        self._options = options
        self._inbox = inbox
        self._pace = Pace(min(options.max_in_flight, _PREFETCH_DEPTH))
        self.throttle = Throttle(options.backoff)
        self.fasts_until = -math.inf
        """Until then, whatever arrives is given back."""
        self._typical_size = 1.0
        self._working_since: float | None = None

    def limit_reached(self) -> bool:
        limit = self._options.limit
        return limit is not None and self._inbox.taken - self._inbox.skipped >= limit

    def allowance(self, now: float) -> int:
        """Return how many more messages may arrive, were none in flight."""
        inbox, options = self._inbox, self._options
        if not inbox.open or now < self.fasts_until or inbox.size > PREFETCH_SIZE:
            return 0
        most = options.max_in_flight
        if options.limit is not None:
            most = min(most, options.limit + inbox.skipped - inbox.added)
        return self.throttle.allowance(now, most)

    def room(self, now: float, in_flight: int) -> int:
        return max(min(self.allowance(now), self._options.max_in_flight - in_flight), 0)

    def fetched(self, now: float, size_each: float) -> None:
        self._typical_size = max(size_each, self._typical_size * 0.9, 1.0)
        self.throttle.fetched(now)

    def demand(
        self, now: float, seats: Sequence[Seat], in_flight: int, round_trip: float
    ) -> Demand:
        inbox = self._inbox
        spare = inbox.count
        wants = in_hand = 0
        working = bool(spare) or not seats
        for seat in seats:
            wants += seat.wants
            in_hand += len(seat.work)
            working |= not seat.wants
        # Loops start work only when the pump wakes them, and wake it when they stop.
        worked = 0.0 if self._working_since is None else now - self._working_since
        self._working_since = now if working else None
        depth = self._pace.depth(worked, inbox.taken - in_hand, round_trip) if seats else 0

        # A quarter is kept in reserve for what is on its way when bodies suddenly grow.
        fits = int((PREFETCH_SIZE * 0.75 - inbox.size) / self._typical_size)
        wanted = min(max(depth, wants) - spare, max(fits, not spare))
        return Demand(self.room(now, in_flight), wanted, wants > spare, depth > 0)
