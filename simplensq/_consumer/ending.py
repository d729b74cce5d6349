"""What to tell a loop for which no message is coming: that it has ended, is idle, or is stalled.

Silence does not show that a queue is empty: a node may be frozen, or may have had no free slot. So
once the loop has waited for ``idle_timeout``, each connection gets a free slot and must reply to a
ping without sending a message. If it has ever sent one, nsqd's in-flight count may be wrong, so it
is then probed and pinged again. Replies come behind messages, so this holds on any path.

Everything here belongs to the I/O thread.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection

from simplensq._consumer.buffer import Buffer, Signal, Turn
from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.connections import Connections
from simplensq._consumer.delivery import Delivery, Status
from simplensq._consumer.discovery import Discovery
from simplensq._consumer.options import Options
from simplensq._consumer.rdy import Allocator
from simplensq._consumer.retries import Retries
from simplensq._hints import Hint, Text
from simplensq._runtime.logs import RateLimitedLog
from simplensq._wire.commands import LATEST_SCAN
from simplensq.errors import ConnectError, NSQError

_AFTER_PING = 0.01  # nsqd replies to commands and sends messages on separate threads.
_STALL = 1.0  # Seconds after which a stall is worth a warning.


class _Step(enum.Enum):
    FIRST_PING = enum.auto()
    PROBE = enum.auto()
    LAST_PING = enum.auto()
    EMPTY = enum.auto()


class _IdleCheck:
    """One attempt to show that every connection is empty."""

    def __init__(self, allocator: Allocator, now: float) -> None:
        self._allocator = allocator
        self.began_at = now
        self._steps: dict[Connection, _Step] = {}

    def advance(self, now: float, connections: Collection[Connection]) -> bool:
        """Take the next step on each connection, and tell whether all are empty."""
        return sum(self._is_empty(each, now) for each in connections) == len(connections)

    def cancel(self) -> None:
        for connection in self._steps:
            self._allocator.pin(connection.window, False)

    def _is_empty(self, connection: Connection, now: float) -> bool:
        window, step = connection.window, self._steps.get(connection)
        round_trip = window.size.round_trip.seconds
        if step is _Step.EMPTY:
            return not (connection.is_receiving or window.probe.is_miscounted)
        if not window.slots:  # It has none yet or it was taken back, so a ping shows nothing.
            self._steps.pop(connection, None)
            self._allocator.pin(window, False)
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


class Ending:
    """It ends every wait that gets no message, until the subscription closes."""

    def __init__(
        self,
        options: Options,
        buffer: Buffer,
        delivery: Delivery,
        connections: Connections,
        discovery: Discovery,
        retries: Retries,
    ) -> None:
        self._options = options
        self._buffer = buffer
        self._delivery = delivery
        self._in_flight = delivery.in_flight
        self._connections = connections
        self._discovery = discovery
        self._retries = retries
        self._log = RateLimitedLog()
        self.idle_check: _IdleCheck | None = None
        self._idle_since = self._stalled_since = self._stops_at = math.inf
        self._joined: set[Target] = set()
        self._stranded_until: dict[Target, float] = {}
        self._has_warned_of_stall = self._has_warned_of_batch = self._has_ended = False

    def connected(self, target: Target) -> None:
        """Give a new node the whole timeout to send something, as the first after an outage."""
        if target not in self._joined or len(self._connections.current) == 1:
            self._joined.add(target)
            self._restart_idle_timeout()

    def lost(self, connection: Connection, now: float, was_busy: bool) -> None:
        """Note a connection that has failed. An outage of all gets the whole timeout to end.

        nsqd keeps its messages in flight until they time out, and nothing shows on the next one.
        """
        if was_busy and self._options.idle_timeout is not None:
            until = now + connection.terms.msg_timeout + LATEST_SCAN
            self._stranded_until[connection.target] = until
        if not self._connections.current:
            self._restart_idle_timeout()

    def forget_losses_on_stopped_nodes(self) -> None:
        """A node that has stopped has no messages in flight when it starts again."""
        for target in list(self._stranded_until):
            node = self._discovery.nodes.get(target)
            cause = node and node.error and node.error.__cause__
            if node is None or isinstance(cause, ConnectionRefusedError):
                del self._stranded_until[target]

    def update(self, turn: Turn, status: Status) -> float:
        """End the waits if there is reason to, and return when to call this again."""
        due = math.inf
        if self._delivery.timeouts.abandoned_at > self._stalled_since:
            self._raise_as_abandoned(turn)
        if status is not Status.STALLED:
            self._stalled_since = math.inf
        if status is not Status.EMPTY and self._idle_since < math.inf:
            self._restart_idle_timeout()
        if status is not Status.BUSY:
            due = self._attend_to_waits(turn, status)
        if self._options.duration is not None:
            due = min(due, self._stop_on_time(turn, self._options.duration))
        return due

    def is_stalled(self, now: float) -> bool:
        """Tell whether the loop is waiting because it does not acknowledge what it has taken."""
        is_passing = now < self._stall_counts_at() or self._in_flight.keep_alive.is_active
        return not is_passing and self._delivery.count_passed() > 0

    def warn_of_unfinished(self, count: int) -> None:
        """Take the number of messages that the user still held when the subscription closed."""
        if count > 0 and self._has_ended:
            self._log.warning(
                "the loop over %s has left %d of its %d message(s) unfinished, so nsqd will "
                "deliver them again. Call finish() on each message that has been dealt with",
                self._options,
                count,
                self._buffer.taken,
            )

    def _attend_to_waits(self, turn: Turn, status: Status) -> float:
        if "stop" in self._buffer.closed_by:
            _end(turn, Signal.END)
        elif status is Status.DONE:
            self._has_ended = True
            _end(turn, Signal.END)
        elif self._discovery.failure:
            self._restart_idle_timeout()
            _end(turn, self._discovery.failure)
        elif status is Status.HELD_BACK:
            _yield_batches(turn)
        elif status is Status.STALLED:
            return self._attend_to_stall(turn)
        elif status is Status.EMPTY and self._options.idle_timeout is not None:
            return self._check_idle(turn, self._options.idle_timeout)
        return math.inf

    def _stop_on_time(self, turn: Turn, duration: float) -> float:
        if turn.readers:
            self._stops_at = min(self._stops_at, turn.now + duration)
        if "stop" in self._buffer.closed_by:
            return math.inf
        if turn.now >= self._stops_at:
            self._has_ended = True
            self._buffer.closed_by.add("stop")
        return self._stops_at

    def _stall_counts_at(self) -> float:
        return max(self._stalled_since, self._in_flight.acknowledged_at) + _STALL

    def _attend_to_stall(self, turn: Turn) -> float:
        self._stalled_since = min(self._stalled_since, turn.now)
        if any(wait.has_batch for wait in turn.waits):
            self._warn_of_small_batch(turn)
            _yield_batches(turn)
        if self._has_warned_of_stall:
            return math.inf
        if turn.now < (due := self._stall_counts_at()):
            return due
        if self.is_stalled(turn.now):
            self._has_warned_of_stall = True
            self._log.warning(
                "the loop is stalled: %d unacknowledged messages fill %s. %s",
                len(self._in_flight.table),
                self._describe_limit(),
                Text(Hint.FINISH_EACH),
            )
        return math.inf

    def _raise_as_abandoned(self, turn: Turn) -> None:
        """The messages that stalled the loop have timed out, so a drain would go round for ever."""
        if self._options.idle_timeout is not None:
            self._stalled_since = math.inf
            error = NSQError(
                f"the loop holds as many messages as it may ({self._options.max_in_flight}, or "
                "nsqd's --max-rdy-count), and they have timed out with none finished. Finish each "
                "message as you go, or take many at a time with batches()"
            )
            _end(turn, error)

    def _describe_limit(self) -> str:
        windows = self._delivery.allocator.windows
        if full := [each.max_rdy for each in windows if each.in_flight >= each.max_rdy]:
            server = f"nsqd's --max-rdy-count ({min(full)})"
            if len(self._in_flight.table) < self._options.max_in_flight:
                return server
            return f"max_in_flight ({self._options.max_in_flight}) and {server}"
        return f"max_in_flight ({self._options.max_in_flight})"

    def _warn_of_small_batch(self, turn: Turn) -> None:
        in_flight = len(self._in_flight.table)
        is_alone = any(len(reader.batch) == in_flight for reader in turn.readers)
        if is_alone and not self._has_warned_of_batch:
            self._has_warned_of_batch = True
            self._log.warning(
                "batches of %s stop at %d messages, which fill %s",
                self._options,
                in_flight,
                self._describe_limit(),
            )

    def _restart_idle_timeout(self) -> None:
        if self.idle_check:
            self.idle_check.cancel()
        self._idle_since, self.idle_check = math.inf, None

    def _check_idle(self, turn: Turn, idle_timeout: float) -> float:
        now, discovery, connections = turn.now, self._discovery, self._connections.current.values()
        may_requeue = any(each.is_closing for each in self._connections.replaced)
        if self._in_flight.changed_at > self._idle_since or may_requeue:
            self._restart_idle_timeout()
        self._idle_since = min(self._idle_since, now)
        stranded = (self._stranded_until.get(each.target, 0) for each in connections)
        if now < (due := max([self._idle_since + idle_timeout, *stranded])):
            if self.idle_check:
                self.idle_check.cancel()
                self.idle_check = None
            return due
        if self.idle_check is None:
            self.idle_check = _IdleCheck(self._delivery.allocator, now)
            self.idle_check.advance(now, connections)
            discovery.check_all(now)
        elif self.idle_check.advance(now, connections):
            if any(wait.has_batch for wait in turn.waits):
                _yield_batches(turn)
            elif discovery.is_settled(self.idle_check.began_at):
                _end(turn, self._conclude(now))
                self._restart_idle_timeout()
        return now + _AFTER_PING

    def _conclude(self, now: float) -> Signal | NSQError:
        """Return how the loop ends, now that every connection is empty."""
        if unchecked := Text.joined(" | ", self._discovery.take_unchecked()):
            if self._connections.current:
                return ConnectError(Text("the queue may not be empty: ", unchecked))
            waited = now - self._idle_since
            return ConnectError(Text(f"no nsqd could be reached for {waited:.1f} s: ", unchecked))
        if unknown := self._discovery.unknown_topics():
            self._log.warning(
                "the loop ended as idle, but no nsqd has had the topic %s. Check the name",
                " or ".join(unknown[:3]),
            )
        if count := self._retries.count_scheduled(now):
            self._log.warning(
                "the loop over %s ended as idle, but up to %d requeued message(s) are still to "
                "come. Run it again later, or raise %s",
                self._options,
                count,
                Text(Hint.IDLE_TIMEOUT),
            )
        self._has_ended = True
        return Signal.END


def _end(turn: Turn, outcome: Signal | Exception) -> None:
    for wait in turn.waits:
        if wait.outcome is None:
            wait.end(outcome)


def _yield_batches(turn: Turn) -> None:
    for wait in turn.waits:
        if wait.has_batch and wait.outcome is None:
            wait.end(Signal.YIELD_BATCH)
