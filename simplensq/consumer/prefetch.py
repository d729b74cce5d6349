"""How many messages to fetch ahead of the loop. The rules are pure, and the clock is passed in.

A prefetched message is one that no other consumer can have, and handing it back uses up one of
its attempts. So the depth is the smallest of three limits:

* What the loop gets through in a tenth of a second of *working* time. A loop that needs longer
  than that for one message gets nothing spare.
* Four times what it has got through lately, or more if round trips are long. After a quiet period,
  a burst of slow jobs is therefore shared with other consumers, however quick earlier jobs were.
* What it has earned. Each message that it gets through earns a fraction of one, and a hand-back
  loses it all. From then on the fraction is small, which bounds the share of messages that are
  handed back.
"""

from __future__ import annotations

import math

from simplensq.consumer.rdy import growth

HORIZON = 0.1
EARNING_AFTER_HAND_BACK = 1 / 64
EPHEMERAL_SLOTS = 200

LONGEST_WAIT = 1.0  # Seconds that a prefetched message may wait before it is handed back.
LONGEST_SURPLUS_WAIT = 0.1  # The same, if it came only because several nodes sent at once.
SURPLUS_SPACING = 0.01  # Those go back one by one, or another consumer would get them all.


class Prefetch:
    def __init__(self, most: int) -> None:
        self.depth = 0
        self.capacity = 0.0
        """How many messages the loop gets through in the horizon, when it has any."""
        self._most = most
        self._updated_at = self._surplus_returns_at = -math.inf
        self._recent = self._earned = self._delay = 0.0
        self._has_handed_back = False
        self._count = self._seconds = 0.0  # Messages and their working time; old ones fade.
        self._unfinished = 0.0  # Working time since the loop last got through a message.

    def update(self, now: float, done: int, worked: float, delay: float, lag: float) -> None:
        """Take the messages got through and the seconds worked since the last call.

        :param delay: Seconds that it takes to fetch more.
        :param lag: The part of those that is spent in this process.
        """
        horizon = HORIZON + 2 * delay
        self._recent = self._recent * math.exp((self._updated_at - now) / horizon) + done
        self._updated_at, self._delay = now, delay
        self._unfinished += worked
        fade = math.exp(-self._unfinished / horizon)
        if done:
            self._count = self._count * fade + done
            # A loop that competes for the GIL spends part of its time waiting for that.
            self._seconds = self._seconds * fade + max(self._unfinished - lag, self._unfinished / 8)
            self._unfinished, fade = 0.0, 1.0
            # Slow growth costs little where a round trip is short.
            earning = min(max(delay / 0.004, 0.1), growth(delay))
            self._earned += done * (EARNING_AFTER_HAND_BACK if self._has_handed_back else earning)
        self.capacity = horizon * self._count * fade / (self._seconds + 1e-9)
        self.depth = int(min(self.capacity, growth(delay) * self._recent, self._earned, self._most))

    def ephemeral_slots(self, has_been_empty: bool) -> int:
        """Return the free slots to keep on each connection to an ephemeral channel.

        Without a memory queue, nsqd drops a message that finds no free slot there. A slow loop
        gets none spare all the same, and neither does a new one that may be facing a backlog:
        other consumers may share the channel.
        """
        if not self._count:
            return EPHEMERAL_SLOTS if has_been_empty and self._unfinished < HORIZON else 0
        return min(EPHEMERAL_SLOTS, 10 * int(self.capacity))

    def handed_back(self) -> None:
        """Note that the loop did not get to the messages that were fetched for it in time."""
        self.depth, self._earned, self._has_handed_back = 0, 0.0, True

    def return_time(self, now: float, is_surplus: bool) -> float:
        """Return when to hand back messages that arrive now, if the loop has not taken them."""
        if not is_surplus:
            return now + LONGEST_WAIT + 2 * self._delay
        spaced = max(now + LONGEST_SURPLUS_WAIT, self._surplus_returns_at + SURPLUS_SPACING)
        self._surplus_returns_at = min(spaced, now + LONGEST_WAIT)
        return self._surplus_returns_at
