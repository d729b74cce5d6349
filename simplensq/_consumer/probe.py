"""Whether nsqd counts more messages in flight on a connection than the client does.

With one free slot, any such difference stops delivery. A message that has timed out counts until
nsqd notices, so RDY allows for it for a while. To find any other difference, a silent connection
is *probed*: RDY goes up in steps, and comes down again. If that brings a message, the connection
must be replaced, as nothing else resets the count. The rules are pure, and the clock is passed in.
"""

from __future__ import annotations

import math

from simplensq._wire.commands import LATEST_SCAN

_GROWTH = 8  # Each step adds this many times the slots of the one before.


class Probe:
    def __init__(self) -> None:
        self.is_miscounted = False
        """There is a sign that nsqd counts more in flight than we do."""
        self.is_wanted = False
        """A probe is running, or will run once the connection is idle."""
        self.checked_at = -math.inf
        """When a message or a probe last showed that nsqd could send."""
        self.due = math.inf
        """When the present step ends."""
        self.unsure = 0
        """Messages that nsqd may count as in flight, and we do not."""
        self.slots: int | None = None
        """What the present step adds to RDY, if a probe is running."""
        self._unsure_until = -math.inf

    def allow_for(self, now: float, count: int = 1) -> None:
        """Note that nsqd may still count so many messages that we have dropped."""
        self.unsure += count
        self._unsure_until = now + LATEST_SCAN

    def released(self, count: int) -> None:
        """Note that nsqd no longer counts so many of those."""
        self.unsure = max(self.unsure - count, 0)

    def review(self, now: float) -> None:
        if now > self._unsure_until:
            self.unsure = 0

    def mark_miscounted(self) -> None:
        self.is_miscounted = True

    def request(self) -> None:
        self.is_wanted = True

    def received(self, now: float) -> None:
        """Note that messages, or some bytes of one, have come."""
        self.is_miscounted |= self.slots is not None
        self.checked_at, self.is_wanted, self.slots, self.due = now, False, None, math.inf

    def interrupt(self) -> None:
        """Start again later, as the connection has lost its slots."""
        self.slots, self.due = None, math.inf

    def step(self, now: float, seconds: float, most: int) -> None:
        """Add more and more slots, then none, so that nsqd flushes whatever they brought.

        :param seconds: How long a step needs to bring a message.
        :param most: The largest difference that there can be.
        """
        if self.slots == 0:
            self.checked_at, self.is_wanted, self.slots, self.due = now, False, None, math.inf
            return
        self.due = now + seconds
        if self.slots is None:
            self.slots = 1
        else:
            self.slots = 0 if self.slots >= most else self.slots * _GROWTH
