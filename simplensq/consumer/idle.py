"""Deciding that the queue is empty. The rules are pure, and the clock is passed in.

Silence shows nothing: a node may be frozen, or may have had no free slot. So once the loop has
waited for ``idle_timeout``, each connection must pass three steps. It gets a free slot, it replies
to a ping without sending a message, and it is probed in case nsqd's in-flight count is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Protocol

from simplensq.consumer.rdy import Allocator, Window

_AFTER_PING = 0.01  # nsqd replies to commands and sends messages on separate threads.


class Pingable(Protocol):
    window: Window
    pong_at: float
    """When every ping so far had been replied to. It is infinity while one is outstanding."""

    def ping(self, deadline: float) -> None: ...


class IdleCheck:
    """Call ``update`` on each turn while the loop waits, and ``reset`` when it does not."""

    def __init__(self, allocator: Allocator, idle_timeout: float, ping_timeout: float) -> None:
        self._allocator = allocator
        self._idle_timeout = idle_timeout
        self._ping_timeout = ping_timeout
        self._pinged: dict[Pingable, bool] = {}  # Whether its probe has been asked for.
        self.reset()

    def reset(self) -> None:
        self.waiting_since = math.inf
        self.began_at = math.inf
        """When the timeout ran out, and the check began."""
        self.due = math.inf
        while self._pinged:
            self._pinged.popitem()[0].window.is_pinned = False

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
        window = connection.window
        if connection not in self._pinged:
            if window.slots:
                self._pinged[connection], window.is_pinned = False, True
                connection.ping(now + self._ping_timeout)
            return False
        if not self._pinged[connection]:
            if not window.slots:  # The slot was taken back, so the ping shows nothing.
                del self._pinged[connection]
                return False
            if now < connection.pong_at + _AFTER_PING + 2 * window.round_trip:
                return False
            self._pinged[connection], window.is_pinned = True, False
            self._allocator.probe(window)
        return not (window.wants_probe or window.is_miscounted)
