"""Deciding that the handler's dependency is down. The rules are pure, and the clock is passed in.

The evidence is a run of messages that fail on their first try, with no success between them. A
retry that fails again and a dead letter say only that one message is bad, so they do not count.

A run of bad messages looks the same as an outage. So while it is backed off, the subscription goes
on trying one message at a time, and the first success ends the backoff. The next one then needs a
run that is twice as long, so a queue with a steady share of bad messages soon runs at full speed.
"""

from __future__ import annotations

import math

from simplensq.backoff import Backoff

SHORTEST_RUN = 4
LONGEST_RUN = 100
CLEAN_RUN = 1000  # After this many successes in a row, the shortest run is enough again.


class FailureBackoff:
    def __init__(self, waits: Backoff | None) -> None:
        self.is_active = False
        self.resumes_at = -math.inf
        """While it is active, the next message may be tried at this time."""
        self._waits = waits
        self._needed = SHORTEST_RUN
        self._failures = self._successes = self._level = 0
        self._wait = 0.0  # The wait that follows the message being tried, until that has failed.

    def record(self, now: float, successes: int, failures: int, failed_retries: int) -> bool:
        """Take the outcomes since the last call, and tell whether a backoff has just begun."""
        self._successes = 0 if failures else self._successes + successes
        if successes or self._waits is None:
            if self._successes >= CLEAN_RUN:
                self._needed = SHORTEST_RUN
            if self._failures:
                self._needed = min(max(self._needed, 2 * self._failures), LONGEST_RUN)
                self._failures, self.is_active = 0, False
            return False
        self._failures += failures
        if self.is_active:
            if failures:
                self._level += self._wait > 0
            elif failed_retries:  # Retries must not use up the tries of new messages.
                self.resumes_at -= self._wait / 2
            if failures or failed_retries:
                self._wait = 0.0
        elif self._failures >= self._needed:
            self.is_active, self._level, self._wait = True, 2, 0.0
            self.resumes_at = now + self._waits.delay(1)
            return True
        return False

    def tried(self, now: float) -> None:
        """Note that a message is going to the loop while the backoff is active."""
        if self._waits:
            self._wait = self._waits.delay(self._level)
            self.resumes_at = now + self._wait
