"""What to tell a loop for which no message is coming: that it is idle, or that it is stalled.

This module gathers the evidence for the rule in ``idle``. It belongs to the I/O thread.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from simplensq._consumer.buffer import Signal
from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.delivery import Delivery, Status
from simplensq._consumer.discovery import Discovery
from simplensq._consumer.idle import IdleCheck
from simplensq._consumer.options import Options
from simplensq._consumer.retries import Retries
from simplensq._runtime.logs import RateLimitedLog
from simplensq._wire.commands import LATEST_SCAN
from simplensq.errors import ConnectError, NSQError

_STALL = 1.0  # Seconds after which a stall is worth a warning.


class Ending:
    def __init__(
        self,
        options: Options,
        delivery: Delivery,
        discovery: Discovery,
        retries: Retries,
    ) -> None:
        self._options = options
        self._delivery = delivery
        self._in_flight = delivery.in_flight
        self._discovery = discovery
        self._retries = retries
        self._log = RateLimitedLog()
        self._idle: IdleCheck | None = None
        if options.idle_timeout is not None:
            self._idle = IdleCheck(delivery.allocator, options.idle_timeout)
        self._idle_state: tuple[object, ...] = ()
        self._stranded_until: dict[Target, float] = {}
        self._stalled_since = math.inf
        self._has_warned_of_stall = self._has_ended = False

    @property
    def is_checking_idle(self) -> bool:
        return self._idle is not None and self._idle.began_at < math.inf

    def restart_idle_timeout(self) -> None:
        if self._idle:
            self._idle.reset()

    def lost(self, connection: Connection, now: float) -> None:
        """Note a connection that has failed while it may have had messages.

        nsqd keeps those in flight until they time out, and nothing shows on the next connection.
        """
        if self._idle:
            until = now + connection.terms.msg_timeout + LATEST_SCAN
            self._stranded_until[connection.target] = until

    def forget_losses_on_stopped_nodes(self) -> None:
        """A node that has stopped has no messages in flight when it starts again."""
        for target in list(self._stranded_until):
            node = self._discovery.nodes.get(target)
            cause = node and node.error and node.error.__cause__
            if node is None or isinstance(cause, ConnectionRefusedError):
                del self._stranded_until[target]

    def update(self, now: float, status: Status, connections: Collection[Connection]) -> float:
        """End the waits if there is reason to, and return when to call this again."""
        self._stalled_since = (
            min(self._stalled_since, now) if status is Status.STALLED else math.inf
        )
        if status is Status.BUSY and not self._idle:
            return math.inf
        if status is Status.DONE:
            self._has_ended = True
            self._delivery.end_waits(Signal.END)
        elif status is not Status.BUSY and self._discovery.failure:
            self._delivery.end_waits(self._discovery.failure)
        elif status is Status.STALLED:
            self.restart_idle_timeout()
            return self._warn_of_stall(now)
        elif status is Status.EMPTY and self._idle:
            return self._check_idle(self._idle, now, connections)
        self.restart_idle_timeout()
        return math.inf

    def raise_if_abandoned(self, now: float) -> None:
        """Call this when held messages have timed out with none acknowledged."""
        if self._idle and self._stalled_since < now:
            error = NSQError(
                f"the loop holds as many messages as it may ({self._options.max_in_flight}, or "
                "nsqd's --max-rdy-count), and they have timed out with none finished. Finish each "
                "message as you go, or take many at a time with batches()"
            )
            self._delivery.end_waits(error)

    def warn_if_none_finished(self, taken: int) -> None:
        if self._has_ended and taken and self._in_flight.acknowledged_at == -math.inf:
            self._log.warning(
                "the loop over %s took %d message(s) and finished none, so nsqd will deliver "
                "them again. Call finish() on each message that has been dealt with",
                self._options,
                taken,
            )

    def is_stalled(self, now: float) -> bool:
        """Tell whether the loop is waiting because it does not acknowledge what it has taken."""
        is_passing = now < self._stall_counts_at() or self._in_flight.keep_alive.is_active
        return not is_passing and self._delivery.count_passed() > 0

    def _stall_counts_at(self) -> float:
        return max(self._stalled_since, self._in_flight.acknowledged_at) + _STALL

    def _warn_of_stall(self, now: float) -> float:
        if self._has_warned_of_stall:
            return math.inf
        if now < (due := self._stall_counts_at()):
            return due
        if self.is_stalled(now):
            self._has_warned_of_stall = True
            self._log.warning(
                "the loop is stalled: %d unacknowledged messages fill max_in_flight (%d) or "
                "nsqd's --max-rdy-count. Finish or requeue each message",
                len(self._in_flight.table),
                self._options.max_in_flight,
            )
        return math.inf

    def _check_idle(
        self, idle: IdleCheck, now: float, connections: Collection[Connection]
    ) -> float:
        discovery = self._discovery
        # A new node gets the whole timeout to send something, and an outage gets it to end.
        state = bool(connections), len(discovery.joined), self._in_flight.changed_at
        if state != self._idle_state:
            self._idle_state = state
            idle.reset()
        stranded = (self._stranded_until.get(each.target, 0) for each in connections)
        is_empty = idle.update(now, connections, not_before=max(stranded, default=0))
        if idle.began_at == now:
            discovery.check_all(now)
        elif is_empty and discovery.is_settled(idle.began_at):
            waited = now - idle.waiting_since
            idle.reset()
            if not (unchecked := " | ".join(discovery.take_unchecked())):
                self._end_as_idle(now)
            elif connections:
                self._delivery.end_waits(ConnectError(f"the queue may not be empty: {unchecked}"))
            else:
                reason = f"no nsqd could be reached for {waited:.1f} s: {unchecked}"
                self._delivery.end_waits(ConnectError(reason))
        return idle.due

    def _end_as_idle(self, now: float) -> None:
        if unknown := self._discovery.unknown_topics():
            self._log.warning(
                "the loop ended as idle, but no nsqd has had the topic %s. Check the name",
                " or ".join(unknown[:3]),
            )
        if count := self._retries.count_scheduled(now):
            self._log.warning(
                "the loop over %s ended as idle, but up to %d requeued message(s) are still to "
                "come. Run it again later, or raise idle_timeout",
                self._options,
                count,
            )
        self._has_ended = True
        self._delivery.end_waits(Signal.END)
