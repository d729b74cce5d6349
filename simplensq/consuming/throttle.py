"""Backing off when handling keeps failing. Pure; the clock is passed in.

After several different messages have failed with no success between them, fetching stops for
a while and then lets one message through. If that fails too the next wait is longer; any
success ends it.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from simplensq.backoff import Backoff

STREAK = 4
_REMEMBERED = 1000


class Throttle:
    def __init__(self, backoff: Backoff | None) -> None:
        self._backoff = backoff
        self._failed: set[str] = set()
        self._probed = False
        self.level = 0
        self.resumes_at = -math.inf

    def record(self, now: float, successes: int, failures: Collection[str]) -> bool:
        """Take the ids that failed and the count that did not; tell whether a wait has begun."""
        if successes or self._backoff is None:
            self._failed.clear()
            self.level = 0
            return False
        if self._failed.issuperset(failures):  # A message that always fails says nothing new.
            return False
        if len(self._failed) > _REMEMBERED:
            self._failed = set(list(self._failed)[:STREAK])
        self._failed.update(failures)
        if len(self._failed) < STREAK or (self.level and not self._probed):
            return False
        self.level += 1
        self._probed = False
        self.resumes_at = now + self._backoff.delay(self.level)
        return True

    def allowance(self, now: float, otherwise: int) -> int:
        """Return how many messages may be fetched."""
        return min(otherwise, int(now >= self.resumes_at)) if self.level else otherwise

    def fetched(self, now: float) -> None:
        if self.level and self._backoff:
            self._probed = True
            self.resumes_at = now + self._backoff.delay(self.level)
