"""How far to fetch ahead of the loop. Pure; the clock is passed in.

The answer is the number of messages that the loop got through in the last tenth of a second
of *working* time, with older ones fading out. That starts at nothing, doubles with each round
trip while the loop keeps up, stays as it is while the loop waits, and falls away within a
second when one message takes long. A loop that needs more than that tenth for a message gets
nothing spare, so its fellow workers do.
"""

from __future__ import annotations

import math

HORIZON = 0.1


class Pace:
    def __init__(self, most: int) -> None:
        self._most = most
        self._count = 0.0
        self._done = 0
        self._unrewarded = 0.0  # Working time since a message was last got through.

    def depth(self, worked: float, done: int, round_trip: float) -> int:
        """Take the seconds worked since the last call, and the total of messages got through."""
        horizon = HORIZON + 2 * round_trip
        self._unrewarded += worked
        age = self._unrewarded / horizon
        fade = math.exp(-age)
        if done > self._done:
            # The new ones count as spread evenly over the time that they took.
            weight = (1 - fade) / age if age > 1e-9 else 1.0
            self._count = min(self._count * fade + (done - self._done) * weight, 4 * self._most)
            self._done, self._unrewarded, fade = done, 0.0, 1.0
        depth = int(self._count * fade)
        # Three significant bits: RDY need not follow every wobble.
        coarse = max(depth.bit_length() - 3, 0)
        return min(depth >> coarse << coarse, self._most)
