"""The whole policy of ``max_attempts``. A delivery is judged by nsqd's count of attempts.

* A *retry* is any delivery but the first. It is never handed back untried, so that ``retries`` can
  count the tries. It is withheld until a reader waits, and nothing is prefetched behind it.
* The *last try* makes a dead letter if it fails. It comes in a batch of its own.
* A *suspect* has been delivered more often than that, so it was never acknowledged: it may be
  killing the process. Those that were in flight beside it have the same count, so each runs with
  as little else at risk as possible, and a different one goes first after each crash.
* A message that is still not acknowledged after that is *hopeless*. It becomes a dead letter
  without being run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, filterfalse, islice

from simplensq._consumer.buffer import Buffer, Entry, Turn
from simplensq._consumer.rdy import Allocator
from simplensq._consumer.retries import Retries
from simplensq._consumer.rule import Rule
from simplensq.message import Message

# Each crash costs every waiting suspect an attempt. So an innocent message still gets its turn
# behind at least five that kill the process.
_LEAST_SUSPECT_DELIVERIES = 6
_SUSPECT_ALONE = 1.0  # Seconds for which other workers get no new message while a suspect runs.


class MaxAttempts:
    """The verdicts. Any thread may ask for them."""

    def __init__(self, most: int, retries: Retries) -> None:
        self._most = most
        self._retries = retries
        self._last_delivery = most + 1 + max(most + 1, _LEAST_SUSPECT_DELIVERIES)

    def is_retry(self, entry: Entry) -> bool:
        return entry[0][0] in entry[1].redeliveries

    def is_last_try(self, message: Message) -> bool:
        """Tell whether its failure makes it a dead letter. That of a batch may not be its own."""
        tries = self._retries.tries(message[0], message.attempts)
        return tries >= self._most and not message._is_in_batch

    def needs_own_batch(self, entry: Entry) -> bool:
        message_id = entry[0][0]
        attempts = entry[1].redeliveries.get(message_id)
        return attempts is not None and self._retries.tries(message_id, attempts) >= self._most

    def batched(self, batch: Sequence[Message]) -> None:
        if len(batch) > 1:
            for message in batch:
                message._is_in_batch = True

    def is_suspect(self, attempts: int) -> bool:
        return self._most + 1 < attempts <= self._last_delivery

    def is_hopeless(self, attempts: int) -> bool:
        return attempts > self._last_delivery


class RetryRule(Rule):
    """It passes retries and suspects to the readers.

    :param touch: It is called with the id of a message to touch, and the time.
    """

    def __init__(
        self,
        verdicts: MaxAttempts,
        buffer: Buffer,
        allocator: Allocator,
        touch: Callable[[str, float], None],
    ) -> None:
        self._verdicts = verdicts
        self._buffer = buffer
        self._allocator = allocator
        self._touch = touch
        self._suspect_chosen_at = self._suspect_began_at = -math.inf
        self._withheld_count = 0  # As of the last turn.

    def let_through(self, entries: list[Entry]) -> list[Entry]:
        return [*filterfalse(self._verdicts.is_retry, entries)]

    def ceiling(self, turn: Turn) -> float:
        withheld, running = self._buffer.withheld, self._running(turn)
        if len(withheld) > self._withheld_count:
            self._time_out_last(turn, running)
        self._withheld_count = len(withheld)
        if turn.now < self._suspect_chosen_at + _SUSPECT_ALONE:
            waiting = (arrival.attempts(message[0]) for message, arrival in withheld)
            if any(map(self._verdicts.is_suspect, chain(running.values(), waiting))):
                return 0
        return turn.asked if running else math.inf

    def release(self, turn: Turn, withheld: Iterable[Entry], count: int) -> Iterable[Entry]:
        chosen = [*islice((entry for entry in withheld if not self._is_suspect(entry)), count)]
        chosen = chosen or self._choose_suspect(turn)
        if len(self._buffer.withheld) > len(chosen):
            self._time_out_last(turn, (it[0][0] for it in filter(self._verdicts.is_retry, chosen)))
        return chosen

    def _is_suspect(self, entry: Entry) -> bool:
        return self._verdicts.is_suspect(entry[1].attempts(entry[0][0]))

    def _running(self, turn: Turn) -> dict[str, int]:
        """Return the attempts of each retry that a reader is working on, or is about to take."""
        running = {m[0]: m.attempts for reader in turn.readers for m in reader.in_hand[:1]}
        with suppress(IndexError):
            message, arrival = self._buffer.messages[-1]
            running[message[0]] = arrival.attempts(message[0])
        return {message_id: attempts for message_id, attempts in running.items() if attempts != 1}

    def _choose_suspect(self, turn: Turn) -> list[Entry]:
        """Return the next suspect, unless it is too early. Every withheld message is one."""
        buffer = self._buffer
        message, arrival = buffer.withheld[0]
        # A suspect that hangs must not hold up the other suspects for long.
        is_overdue = turn.now > self._suspect_began_at + arrival.connection.terms.msg_timeout
        is_running = any(map(self._verdicts.is_suspect, self._running(turn).values()))
        has_batch = any(wait.has_batch for wait in turn.waits)  # That is to be finished first.
        if buffer.messages or has_batch or (is_running and not is_overdue):
            return []
        self._suspect_chosen_at = turn.now
        if not self._allocator.is_settled(turn.now):
            return []  # What is on its way would time out after it, and follow it again.
        self._suspect_began_at = turn.now
        # The nodes take turns from one crash to the next, or the nearest would always be first.
        choose = min if arrival.attempts(message[0]) % 2 else max
        return [choose(buffer.withheld, key=lambda entry: entry[1].connection.target)]

    def _time_out_last(self, turn: Turn, message_ids: Iterable[str]) -> None:
        """If one of these kills the process, have it time out after those that are waiting.

        The next consumer then gets the others first, and finishes them before it dies too.
        """
        for message_id in message_ids:
            self._touch(message_id, turn.now)
