"""How many messages to fetch ahead of the loop.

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

Without a memory queue, nsqd drops a message that finds no free slot on an ephemeral channel. So a
quick loop keeps many slots free there. A slow loop gets none spare all the same, and neither does a
new one that may be facing a backlog: other consumers may share the channel.
"""

from __future__ import annotations

import math

from simplensq._consumer.buffer import Reader, Turn
from simplensq._consumer.window_size import JITTER, growth

LONGEST_WAIT = 1.0  # Seconds that a prefetched message may wait before it is handed back.

_HORIZON = 0.1  # Seconds of work to have ready. It covers a turn that is late, as for the GIL.
_EPHEMERAL_SLOTS = 200  # A burst of this size is not dropped. More would starve other consumers.
_HAND_BACK_PRICE = 64  # The loop makes up for one hand-back by getting through so many messages.
_LEAST_EARNING = 0.1  # Next to nsqd, a message earns this much depth, so slow jobs show in time.
_PACE_INTERVAL = 0.04  # Seconds between updates while the depth holds no connection back.
_SHORTEST_MEASUREMENT = 0.02  # Seconds of work. A turn can come in the middle of any job.
_NEGLIGIBLE = 25  # A round trip is not worth saving beside a job that is so many times as long.


class Prefetch:
    """It belongs to the I/O thread.

    :param taken: How many messages readers have taken so far.
    """

    def __init__(self, most: int, is_ephemeral: bool, taken: int) -> None:
        self.depth = 0
        self.is_full = False
        """The depth is at its most, so no measurement can raise it."""
        self.longest_wait = LONGEST_WAIT
        """Seconds for which a message that arrives now is kept for the loop."""
        self.negligible = 0.0
        """Seconds that are not worth saving beside one job."""
        self.least_slots = 1
        """The free slots that an idle connection keeps."""
        self.due = -math.inf
        """When ``measure`` is next needed, unless the depth is holding a connection back."""
        self._most = most
        self._is_ephemeral = is_ephemeral
        self._done = taken
        self._worked: dict[Reader, float] = {}  # The seconds that have been counted for each.
        self._capacity = 0.0  # How many messages the loop gets through in the horizon.
        self._updated_at = self._handed_back_at = -math.inf
        self._recent = self._earned = 0.0
        self._debt = 0  # The messages that it takes to make up for the hand-backs so far.
        self._is_cautious = False
        self._count = self._seconds = 0.0  # Messages and their working time; old ones fade.
        self._latest_rate = self._latest_count = self._latest_seconds = 0.0
        self._unfinished = 0.0  # Working time since the loop last got through a message.
        self._slow_job = 0.0  # The seconds of a job, if it is slow and yet gets one spare message.

    def measure(self, turn: Turn, taken: int) -> None:
        """Update the depth from what the readers have done since the last call."""
        counted, self._worked, worked = self._worked, {}, 0.0
        for reader in turn.readers:
            seconds, since = reader.clock
            earlier = counted.get(reader, 0.0)
            self._worked[reader] = max(seconds + max(turn.now - since, 0), earlier)
            worked += self._worked[reader] - earlier
            taken -= len(reader.in_hand)
        done = max(taken - self._done, 0)
        self._done, self.due = self._done + done, turn.now + _PACE_INTERVAL
        self._update(turn.now, done, worked / (len(turn.readers) or 1), turn.round_trip)

    def wanted(self, turn: Turn, ready: int, connections: int, was_empty: bool) -> tuple[int, bool]:
        """Return how many messages the loop could use beyond those ready, and whether it is quick.

        :param was_empty: Some connection has been found to have no backlog.
        """
        depth, is_quick = self.depth, self._capacity >= connections
        if self._is_ephemeral:
            slots = self._ephemeral_slots(was_empty)
            self.least_slots = max(slots, 1)
            # One more, so that a single buffered message does not leave a connection short.
            depth, is_quick = max(depth, slots * connections + (slots > 1)), is_quick or slots > 0
        wanted = max(depth, turn.asked) - ready
        return max(wanted, connections) if is_quick and wanted > 0 else wanted, is_quick

    def handed_back(self, now: float, count: int, asked_at: float) -> None:
        """Note that the loop did not get in time to messages that were fetched for it.

        :param asked_at: When they were asked for, which tells one slow job from the next.
        """
        if asked_at > self._handed_back_at:
            self._handed_back_at, self._is_cautious, self._earned = now, self._debt > 0, 0.0
        self._debt += count * _HAND_BACK_PRICE
        self._earned += count / 2
        self.depth = 0

    def _update(self, now: float, done: int, worked: float, round_trip: float) -> None:
        horizon = _HORIZON + 2 * round_trip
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
            earning = growth(round_trip, least=_LEAST_EARNING)
            self._earned += done * (1 / _HAND_BACK_PRICE if self._is_cautious else earning)
            job = self._seconds / self._count
            self.negligible = job / _NEGLIGIBLE
            self._slow_job = job if job > horizon / 3 and round_trip > self.negligible else 0.0
        mean_rate = self._count / (self._seconds + 1e-9)
        # One slow job lowers the mean for long, and the quick ones after it must not starve.
        self._capacity = fade * max(horizon * mean_rate, JITTER * round_trip * self._latest_rate)
        useful = min(self._capacity, growth(round_trip) * self._recent) + (self._slow_job > 0)
        self.depth = int(min(useful, self._earned, self._most))
        self.is_full = self.depth == self._most
        round_trips = _HAND_BACK_PRICE if self._debt else 2
        self.longest_wait = LONGEST_WAIT + 2 * self._slow_job + round_trips * round_trip

    def _ephemeral_slots(self, was_empty: bool) -> int:
        if not self._count:
            return _EPHEMERAL_SLOTS if was_empty and self._unfinished < _HORIZON else 0
        return min(_EPHEMERAL_SLOTS, int(self._capacity) * round(LONGEST_WAIT / _HORIZON))

    def _measure_latest(self, done: int, seconds: float) -> None:
        self._latest_count += done
        self._latest_seconds += seconds
        if self._latest_seconds > _SHORTEST_MEASUREMENT:
            self._latest_rate = self._latest_count / self._latest_seconds
            self._latest_count = self._latest_seconds = 0.0
