"""Deciding how often a message has really been tried. The rules are pure.

nsqd counts deliveries, and a delivery that is handed back untried counts too. So with
``max_attempts``, a consumer hands a message back only on its first delivery, and keeps later ones
until it gets to them. The real tries are then the attempts, or one fewer. It is known which if
this subscription saw the first delivery fail. Otherwise the lower number is assumed, which may
give the message one try more than ``max_attempts``.

A message that is delivered more often than that was never acknowledged: it may be killing the
process. Those that were in flight beside it have the same count, so each such *suspect* is run
with nothing else at risk. One that is still not acknowledged after that is *hopeless*.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from typing import TypeVar

from simplensq._wire.commands import LATEST_SCAN
from simplensq.backoff import Backoff

REQUEUE_DELAY = Backoff(initial=1, maximum=600)

_REMEMBERED = 20_000

_T = TypeVar("_T")


class Verdict(enum.Enum):
    """How to treat one delivery, in a subscription that has ``max_attempts``."""

    RETRY = enum.auto()
    """It must not be handed back untried."""
    LAST_TRY = enum.auto()
    """It also comes in a batch of its own."""
    SUSPECT = enum.auto()
    """It also does not run beside another suspect."""
    HOPELESS = enum.auto()
    """It becomes a dead letter without being run."""
    SHARED_BATCH = enum.auto()
    """It is a first delivery in a batch with others, so a failure may not be its own."""


class Retries:
    """Only the I/O thread calls the methods that change it."""

    def __init__(self, max_attempts: int | None, delays: Backoff = REQUEUE_DELAY) -> None:
        self.max_attempts = max_attempts
        self.delays = delays
        self._failed_first: OrderedDict[str, None] = OrderedDict()
        self._scheduled: OrderedDict[str, float] = OrderedDict()

    @property
    def watches_redeliveries(self) -> bool:
        return bool(self.max_attempts or self._scheduled)

    def tries(self, message_id: str, attempts: int) -> int:
        """Return how often the message has certainly been tried, this delivery included."""
        return attempts if attempts <= 1 or message_id in self._failed_first else attempts - 1

    def is_last_try(self, message_id: str, attempts: int) -> bool:
        """Tell whether the message becomes a dead letter if this delivery fails."""
        most = self.max_attempts
        return most is not None and self.tries(message_id, attempts) >= most

    def redelivered(self, message_id: str, attempts: int) -> Verdict | None:
        """Note a delivery other than the first, and say how to treat it."""
        self._scheduled.pop(message_id, None)
        if self.max_attempts is None:
            return None
        if attempts > 2 * self.max_attempts + 2:
            return Verdict.HOPELESS
        if attempts > self.max_attempts + 1:
            return Verdict.SUSPECT
        return Verdict.LAST_TRY if self.is_last_try(message_id, attempts) else Verdict.RETRY

    def requeued(self, now: float, message_id: str, attempts: int, delay: float | None) -> float:
        """Note that the user has requeued a message, and return the delay to use."""
        if attempts == 1:
            _remember(self._failed_first, message_id, None)
        if delay is None:
            delay = self.delays.delay(attempts)
        if delay:
            _remember(self._scheduled, message_id, now + delay + LATEST_SCAN)
        return delay

    def count_scheduled(self, now: float) -> int:
        """Return how many messages were requeued with a delay, and may still be waiting it out."""
        return sum(now < latest for latest in self._scheduled.values())


def _remember(recent: OrderedDict[str, _T], message_id: str, value: _T) -> None:
    recent[message_id] = value
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
