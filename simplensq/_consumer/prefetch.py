"""How many messages to fetch ahead of the loop. The rules are pure, and the clock is passed in.

A prefetched message is one that no other consumer can have, and handing it back uses up one of
its attempts. So the depth is the smallest of three limits:

* What the loop gets through in a tenth of a second and two round trips of *working* time. A loop
  that needs longer than that for one message gets nothing spare. But slow jobs get one message
  more if waiting a round trip for each would slow them noticeably.
* Four times what it has got through lately, or more if round trips are long. After a quiet period,
  a burst of slow jobs is therefore shared with other consumers, however quick earlier jobs were.
* What it has earned by getting through messages. After a hand-back, that is half of what went
  back.

One slow job says little, so the depth is soon earned again. If another hand-back follows before the
loop has made up for that one, the subscription turns *cautious*: a message earns only a small
fraction of one, which bounds the share that is handed back. Earning then takes many round trips.
So between the two, messages are kept for that many round trips longer.
"""

from __future__ import annotations

import math

from simplensq._consumer.window_size import growth

HORIZON = 0.1
EPHEMERAL_SLOTS = 200

LONGEST_WAIT = 1.0  # Seconds that a prefetched message may wait before it is handed back.
LONGEST_SURPLUS_WAIT = 0.1  # The same, if it came only because several nodes sent at once.
SURPLUS_SPACING = 0.01  # Those go back one by one, or another consumer would get them all.

_HAND_BACK_PRICE = 64  # The loop makes up for one hand-back by getting through so many messages.
_SHORTEST_MEASUREMENT = 0.02  # Seconds of work. A turn can come in the middle of any job.
_NEGLIGIBLE = 25  # A round trip is not worth saving beside a job that is so many times as long.


class Prefetch:
    def __init__(self, most: int) -> None:
        self.depth = 0
        self.capacity = 0.0
        """How many messages the loop gets through in the horizon, when it has any."""
        self._most = most
        self._updated_at = self._surplus_returns_at = self._handed_back_at = -math.inf
        self._recent = self._earned = 0.0
        self._debt = 0  # The messages that it takes to make up for the hand-backs so far.
        self._is_cautious = False
        self._count = self._seconds = 0.0  # Messages and their working time; old ones fade.
        self._latest_rate = self._latest_count = self._latest_seconds = 0.0
        self._unfinished = 0.0  # Working time since the loop last got through a message.
        self._slow_job = 0.0  # The seconds of a job, if it is slow and yet gets one spare message.

    def update(self, now: float, done: int, worked: float, round_trip: float) -> None:
        """Take the messages got through and the seconds worked since the last call."""
        horizon = HORIZON + 2 * round_trip
        self._recent = self._recent * math.exp((self._updated_at - now) / horizon) + done
        self._updated_at = now
        self._unfinished += worked
        fade = math.exp(-self._unfinished / horizon)
        if done:
            self._count = self._count * fade + done
            self._seconds = self._seconds * fade + self._unfinished
            self._measure_latest(done, self._unfinished)
            self._unfinished, fade = 0.0, 1.0
            self._debt = max(self._debt - done, 0)
            self._is_cautious &= self._debt > 0
            earning = growth(round_trip, least=0.1)
            self._earned += done * (1 / _HAND_BACK_PRICE if self._is_cautious else earning)
            job = self._seconds / self._count
            self._slow_job = job if horizon / 3 < job < _NEGLIGIBLE * round_trip else 0.0
        mean_rate = self._count / (self._seconds + 1e-9)
        # One slow job lowers the mean for long, and the quick ones after it must not starve.
        self.capacity = fade * max(horizon * mean_rate, 1.5 * round_trip * self._latest_rate)
        useful = min(self.capacity, growth(round_trip) * self._recent) + (self._slow_job > 0)
        self.depth = int(min(useful, self._earned, self._most))

    def ephemeral_slots(self, has_been_empty: bool) -> int:
        """Return the free slots to keep on each connection to an ephemeral channel.

        Without a memory queue, nsqd drops a message that finds no free slot there. A slow loop
        gets none spare all the same, and neither does a new one that may be facing a backlog:
        other consumers may share the channel.
        """
        if not self._count:
            return EPHEMERAL_SLOTS if has_been_empty and self._unfinished < HORIZON else 0
        return min(EPHEMERAL_SLOTS, 10 * int(self.capacity))

    def handed_back(self, now: float, count: int, asked_at: float) -> None:
        """Note that the loop did not get in time to messages that were fetched for it.

        :param asked_at: When they were asked for, which tells one slow job from the next.
        """
        if asked_at > self._handed_back_at:
            self._handed_back_at, self._is_cautious, self._earned = now, self._debt > 0, 0.0
        self._debt += count * _HAND_BACK_PRICE
        self._earned += count / 2
        self.depth = 0

    def return_time(self, now: float, round_trip: float, is_surplus: bool) -> float:
        """Return when to hand back messages that arrive now, if the loop has not taken them."""
        if not is_surplus:
            round_trips = _HAND_BACK_PRICE if self._debt else 2
            return now + LONGEST_WAIT + 2 * self._slow_job + round_trips * round_trip
        spaced = max(now + LONGEST_SURPLUS_WAIT, self._surplus_returns_at + SURPLUS_SPACING)
        self._surplus_returns_at = min(spaced, now + LONGEST_WAIT)
        return self._surplus_returns_at + 2 * round_trip

    def _measure_latest(self, done: int, seconds: float) -> None:
        self._latest_count += done
        self._latest_seconds += seconds
        if self._latest_seconds > _SHORTEST_MEASUREMENT:
            self._latest_rate = self._latest_count / self._latest_seconds
            self._latest_count = self._latest_seconds = 0.0
