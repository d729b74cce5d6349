"""How far to fetch ahead of the loop. Pure; the clock is passed in.

The answer is the number of messages that the loop gets through in a tenth of a second of
*working* time, judged by recent ones, with older ones fading out. It is never more than four
times the count seen, so it starts at nothing and grows geometrically while the loop keeps up.
It stays as it is while the loop waits, and falls away within a second when one message takes
long. A loop that needs more than that tenth for a message gets nothing spare, so its fellow
workers do.
"""

from __future__ import annotations

import math

HORIZON = 0.1
TRUST = 4


class Pace:
    def __init__(self, most: int) -> None:
        self._most = most
        self._count = 0.0
        self._seen = 0.0  # How much of the horizon, from 0 to 1, the count stands for.
        self._done = 0
        self._unrewarded = 0.0  # Working time since a message was last got through.

    def depth(self, worked: float, done: int, round_trip: float) -> int:
        """Take the seconds worked since the last call, and the total of messages got through."""
        horizon = HORIZON + 2 * round_trip
        self._unrewarded += worked
        age = self._unrewarded / horizon
        fade = math.exp(-age)
        seen = 1 - (1 - self._seen) * fade
        if done > self._done:
            # The new ones count as spread evenly over the time that they took.
            weight = (1 - fade) / age if age > 1e-9 else 1.0
            self._count = min(self._count * fade + (done - self._done) * weight, 4 * self._most)
            self._done, self._seen, self._unrewarded, fade = done, seen, 0.0, 1.0
        depth = int(self._count * fade / max(seen, 1 / TRUST))
        # Three significant bits: RDY need not follow every wobble.
        coarse = max(depth.bit_length() - 3, 0)
        return min(depth >> coarse << coarse, self._most)
