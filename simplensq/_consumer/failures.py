"""Deciding that the handler's dependency is down.

The evidence is a run of messages that fail on their first try, with no success between them. A
retry that fails again and a dead letter say only that one message is bad, so they do not count.

A run of bad messages looks the same as an outage. So while it is backed off, the subscription goes
on trying one message at a time, and the first success ends the backoff. The next one then needs a
run that is twice as long, so a queue with a steady share of bad messages soon runs at full speed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice

from simplensq._consumer.buffer import Entry, Turn
from simplensq._consumer.rule import Rule
from simplensq.backoff import Backoff

_SHORTEST_RUN = 4  # Fewer failures in a row are common where a few messages are bad.
_LONGEST_RUN = 100  # An outage is still noticed after so many, however many messages are bad.
_CLEAN_RUN = 1000  # After this many successes in a row, the shortest run is enough again.


class FailureBackoff(Rule):
    """It is among the rules only while it is active."""

    def __init__(self, waits: Backoff) -> None:
        self.is_active = False
        self._waits = waits
        self._resumes_at = -math.inf  # The next message may be tried at this time.
        self._needed = _SHORTEST_RUN
        self._failures = self._successes = self._level = 0
        self._is_trying = False  # A message has been let through, and none has failed since.

    def record(self, now: float, successes: int, failures: int) -> bool:
        """Take the outcomes since the last call, and tell whether ``is_active`` has changed."""
        was_active = self.is_active
        self._successes = 0 if failures else self._successes + successes
        if successes:
            if self._successes >= _CLEAN_RUN:
                self._needed = _SHORTEST_RUN
            if self._failures:
                self._needed = min(max(self._needed, 2 * self._failures), _LONGEST_RUN)
                self._failures, self.is_active, self.due = 0, False, math.inf
            return self.is_active != was_active
        self._failures += failures
        if self.is_active:
            if failures and self._is_trying:
                self._level, self._is_trying = self._level + 1, False
        elif self._failures >= self._needed:
            self.is_active, self._level, self._is_trying = True, 2, False
            self._resumes_at = now + self._waits.delay(1)
        return self.is_active != was_active

    def ceiling(self, turn: Turn) -> float:
        is_resting = turn.now < self._resumes_at
        self.due = self._resumes_at if is_resting else math.inf
        return 0 if is_resting else min(turn.asked, 1)

    def let_through(self, entries: list[Entry]) -> list[Entry]:
        return []

    def release(self, turn: Turn, withheld: Iterable[Entry], count: int) -> Iterable[Entry]:
        chosen = [*islice(withheld, int(turn.now >= self._resumes_at))]
        if chosen:
            self._resumes_at, self._is_trying = turn.now + self._waits.delay(self._level), True
        return chosen
