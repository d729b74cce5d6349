"""How often a message has really been tried, and how long it waits for its next try.

nsqd counts deliveries, and a delivery that is handed back untried counts too. With
``max_attempts``, only a first delivery is ever handed back, so the real tries are the attempts or
one fewer. It is known which if this subscription saw the first delivery fail. Otherwise the lower
number is assumed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

from simplensq._wire.commands import LATEST_SCAN
from simplensq.backoff import Backoff

REQUEUE_DELAY = Backoff(initial=1, maximum=600)

_REMEMBERED = 20_000  # The ids of so many messages take a few MiB.


class Retries:
    """Only the I/O thread calls the methods that change it."""

    def __init__(self, delays: Backoff) -> None:
        self._delays = delays
        self._failed_first: OrderedDict[str, None] = OrderedDict()
        self._scheduled: OrderedDict[str, float] = OrderedDict()

    def tries(self, message_id: str, attempts: int) -> int:
        """Return how often the message has certainly been tried, this delivery included."""
        return attempts if attempts <= 1 or message_id in self._failed_first else attempts - 1

    def requeued(self, now: float, delay: float | None, message_id: str, attempts: int) -> float:
        """Note that the user has requeued a message, and return the delay to use."""
        if attempts == 1:
            self._failed_first[message_id] = None
            if len(self._failed_first) > _REMEMBERED:
                self._failed_first.popitem(last=False)
        if delay is None:
            delay = self._delays.delay(attempts)
        if delay:
            self._scheduled[message_id] = now + delay + LATEST_SCAN
            if len(self._scheduled) > _REMEMBERED:
                self._scheduled.popitem(last=False)
        return delay

    def redelivered(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            self._scheduled.pop(message_id, None)

    def count_scheduled(self, now: float) -> int:
        """Return how many messages were requeued with a delay, and may still be waiting it out."""
        return sum(now < latest for latest in self._scheduled.values())
