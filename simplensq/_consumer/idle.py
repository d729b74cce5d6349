"""Deciding that the queue is empty. The rules are pure, and the clock is passed in.

Silence shows nothing: a node may be frozen, or may have had no free slot. So once the loop has
waited for ``idle_timeout``, each connection gets a free slot and must reply to a ping without
sending a message. If it has ever sent one, nsqd's in-flight count may be wrong, so it is then
probed and pinged again. Replies come behind messages, so this holds however slow the path is.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from typing import Protocol

from simplensq._consumer.rdy import Allocator, Window

_AFTER_PING = 0.01  # nsqd replies to commands and sends messages on separate threads.


class Pingable(Protocol):
    window: Window
    is_receiving: bool
    pong_at: float
    """When every ping so far had been replied to. It is infinity while one is outstanding."""

    def ping(self, now: float, must_reply: bool) -> None: ...


class _Step(enum.Enum):
    FIRST_PING = enum.auto()
    PROBE = enum.auto()
    LAST_PING = enum.auto()
    EMPTY = enum.auto()


class IdleCheck:
    """Call ``update`` on each turn while the loop waits, and ``reset`` when it does not."""

    def __init__(self, allocator: Allocator, idle_timeout: float) -> None:
        self._allocator = allocator
        self._idle_timeout = idle_timeout
        self._steps: dict[Pingable, _Step] = {}
        self.reset()

    def reset(self) -> None:
        self.waiting_since = math.inf
        self.began_at = math.inf
        """When the timeout ran out, and the check began."""
        self.due = math.inf
        while self._steps:
            self._allocator.pin(self._steps.popitem()[0].window, False)

    def update(self, now: float, connections: Collection[Pingable], not_before: float) -> bool:
        """Take the next steps, and tell whether every connection has been shown to be empty.

        :param not_before: Until then, messages of a lost connection may return to the queue.
        """
        self.waiting_since = min(self.waiting_since, now)
        self.due = max(self.waiting_since + self._idle_timeout, not_before)
        if now < self.due:
            return False
        self.began_at = min(self.began_at, now)
        self.due = now + _AFTER_PING
        return sum(self._is_empty(each, now) for each in connections) == len(connections)

    def _is_empty(self, connection: Pingable, now: float) -> bool:
        window, step = connection.window, self._steps.get(connection)
        round_trip = window.size.round_trip.seconds
        if step is _Step.EMPTY:
            return not (connection.is_receiving or window.probe.is_miscounted)
        if not window.slots:  # It has none yet or it was taken back, so a ping shows nothing.
            self._steps.pop(connection, None)
        elif step is None or (step is _Step.PROBE and not window.probe.is_wanted):
            is_last = step is _Step.PROBE or not window.received
            self._steps[connection] = _Step.LAST_PING if is_last else _Step.FIRST_PING
            self._allocator.pin(window, True)
            connection.ping(now, must_reply=True)
        elif step is _Step.FIRST_PING and now >= connection.pong_at:
            self._steps[connection] = _Step.PROBE
            self._allocator.probe(window)
        elif step is _Step.LAST_PING and now >= connection.pong_at + _AFTER_PING + round_trip:
            self._steps[connection] = _Step.EMPTY
            self._allocator.pin(window, False)
            return self._is_empty(connection, now)
        return False
