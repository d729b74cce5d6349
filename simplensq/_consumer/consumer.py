"""One subscription as the I/O loop runs it. This module joins the rules to the connections."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from simplensq._consumer.acks import Acks, Held, Policies
from simplensq._consumer.attempts import MaxAttempts
from simplensq._consumer.buffer import Buffer, Signal, Turn
from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.connections import Connections
from simplensq._consumer.dedupe import Dedupe
from simplensq._consumer.delivery import Delivery
from simplensq._consumer.discovery import Connector, Discovery
from simplensq._consumer.ending import Ending
from simplensq._consumer.ioloop import Handler, IOLoop
from simplensq._consumer.observer import Observer
from simplensq._consumer.options import Options
from simplensq._consumer.poller import LookupdPoller
from simplensq._consumer.rate import RateLimit
from simplensq._consumer.retries import Retries
from simplensq._consumer.stats import NodeStats, State, Stats
from simplensq._net.dialer import FAILURES, Dialer
from simplensq._net.transport import Transport
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq.errors import NSQError

_SEEN_EMPTY = 1.0  # Seconds for which a node must have had nothing, if it then closes by itself.
_CHECKS = 8  # Connections are checked so many times in a heartbeat interval.
_PROBE_AFTER = 0.75  # Heartbeat intervals with no message. A probe then ends within one interval.
_CLOSING_TIME = 0.9  # Of the timeout. The rest is for waking the thread that called close().
_CLOSE_AFTER_FAILURE = 0.1  # Seconds. A frozen node must not make subscribe() overrun its deadline.


class Shared:
    """What all the subscriptions of one client share."""

    def __init__(self, dialer: Dialer, ioloop: IOLoop, held: Held) -> None:
        self.dialer = dialer
        self.ioloop = ioloop
        self.held = held
        self.poller = LookupdPoller(dialer, ioloop)
        self.connector = Connector(ioloop)


class Phase(enum.Enum):
    DETACHED = enum.auto()
    """It is new, or in a forked child, or it has failed. The next wait for a message starts it."""
    RUNNING = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


class Consumer(Handler):
    """It keeps a subscription's connections, and passes what they read to its ``Delivery``.

    The methods from ``turn`` on belong to the I/O thread. Those before it are for any thread.
    """

    def __init__(
        self,
        options: Options,
        shared: Shared,
        publish: Callable[[str, bytes], None],
        observer: Observer | None = None,
    ) -> None:
        self.options = options
        self.observer = observer or Observer()
        self.shared = shared
        self._ioloop = ioloop = shared.ioloop
        self._settings = shared.dialer.settings
        self.buffer = Buffer()
        self._retries = Retries(options.retry_delays)
        self.rate = RateLimit(options.rate, self.buffer) if options.rate else None
        self.dedupe = Dedupe(options.dedupe_key) if options.dedupe_key else None
        most = options.max_attempts
        self.max_attempts = MaxAttempts(most, self._retries) if most else None
        policies = Policies(
            dead_letter=options.dead_letter_function(publish),
            is_last_try=self.max_attempts.is_last_try if self.max_attempts else None,
            retry_delay=options.retry_delay_function,
            longest_delay=options.retry_delays.maximum,
        )
        self.acks = Acks(shared.held, ioloop, self.wake, policies, self.dedupe)
        self._close_requested = self._close_when_done = False
        self._start_outcome: SimpleQueue[NSQError | None] = SimpleQueue()
        self._is_starting = True
        self.lacks_workers = False
        """``run`` sets this while none of its processes can work."""
        self._stats_requests: deque[SimpleQueue[Stats]] = deque()
        self._closed: SimpleQueue[None] = SimpleQueue()
        self.phase = Phase.DETACHED
        self._reset()
        hooks.reset_after_fork(self)
        hooks.close_at_exit(self)
        self.observer.opened(self.read_stats)

    @property
    def is_stopped(self) -> bool:
        return "stop" in self.buffer.closed_by

    def after_fork(self) -> None:
        self.buffer.withdraw(lambda *_: True)
        self.acks.finished.clear()
        self.acks.others.clear()
        self.due = self._timer_at = math.inf
        self._reset()
        self.phase = Phase.CLOSED if self._close_requested else Phase.DETACHED

    def open(self) -> None:
        """Return once subscribed."""
        try:
            self.start()
            if error := tasks.wait_for(self._start_outcome):
                raise error
        except BaseException:
            with suppress(RuntimeError):
                self.close(_CLOSE_AFTER_FAILURE)
            raise

    def start(self) -> None:
        """Have the I/O loop run this subscription. A second call only wakes it."""
        hooks.check_fork()
        if self.phase is Phase.DETACHED:
            self._ioloop.add(self)
        else:
            self.wake()

    def wake(self) -> None:
        if self.phase is not Phase.CLOSED:
            self._ioloop.wake(self)

    def pause(self, is_paused: bool) -> None:
        if is_paused:
            self.buffer.closed_by.add("pause")
        else:
            self.buffer.closed_by.discard("pause")
        self.wake()

    def stop(self) -> None:
        self.buffer.closed_by.add("stop")
        self.wake()

    def close_when_done(self) -> None:
        """Stop, and close once the user has acknowledged every message."""
        self._close_when_done = True
        self.stop()

    def begin_close(self) -> None:
        hooks.check_fork()
        self._close_requested = True
        self.stop()

    def close(self, timeout: float | None = None) -> None:
        self.begin_close()
        if self._ioloop.is_current() or not self._ioloop.resume(self):
            return
        with suppress(Empty):
            deadline = monotonic() + (timeout or self._settings.timeout)
            while self.phase is not Phase.CLOSED and monotonic() < deadline:
                self._closed.put(tasks.wait_for(self._closed, deadline))
        self._ioloop.join_if_unused()

    def stats(self) -> Stats:
        """Have the I/O thread read the stats, so that they count every acknowledgement so far."""
        hooks.check_fork()
        if self.phase in (Phase.RUNNING, Phase.CLOSING) and not self._ioloop.is_current():
            reply: SimpleQueue[Stats] = SimpleQueue()
            self._stats_requests.append(reply)
            self.wake()
            if self.phase in (Phase.RUNNING, Phase.CLOSING):
                with suppress(Empty):
                    return tasks.wait_for(reply, monotonic() + self._settings.timeout)
        return self.read_stats()

    def read_stats(self) -> Stats:
        """Any thread may call this. It may miss the acknowledgements of the last few ms."""
        in_flight: dict[Target, int] = {}
        errors: dict[Target, NSQError | None] = {}
        for window, connection in self._connections.all.copy().items():
            target = connection.target
            in_flight[target] = in_flight.get(target, 0) + window.in_flight
            errors[target] = errors.get(target) or connection.write_error
        nodes = tuple(
            NodeStats(
                str(target.address),
                target.topic,
                node.state,
                in_flight.get(target, 0),
                node.error or errors.get(target),
            )
            for target, node in self._discovery.nodes.copy().items()
        )
        counts, now = self._delivery.in_flight, monotonic()
        began_at = counts.oldest_work_began_at()
        return Stats(
            received=self.buffer.taken,
            finished=counts.finished,
            requeued=counts.requeued,
            late=self.acks.late,
            in_flight=len(counts.table),
            prefetched=len(self.buffer),
            nodes=nodes,
            state=self._state(now, is_busy=bool(counts.table) or began_at < math.inf),
            busy_for=max(now - began_at, 0.0),
            dead_lettered=counts.dead_lettered,
            returned=counts.returned,
        )

    def turn(self, now: float, ready: list[Connection]) -> float:
        if self.phase is Phase.DETACHED and self in self._ioloop:
            self.phase = Phase.RUNNING
        requests = len(self._stats_requests)
        due = math.inf
        if self.phase is Phase.RUNNING and not self._close_requested:
            due = self._run(now, ready)
            if self._close_when_done and not self._delivery.in_flight.table:
                self.begin_close()
        elif self.phase in (Phase.RUNNING, Phase.CLOSING):
            due = self._close(now, ready)
        while requests and self._stats_requests:
            self._stats_requests.popleft().put(self.read_stats())
            requests -= 1
        return due

    def fail(self, error: BaseException) -> None:
        """Drop every connection and raise in the waiting loops. The next loop starts afresh."""
        with suppress(BaseException):  # A log handler may be the cause.
            log.error("the subscription to %s failed", self.options, exc_info=error)
        failure = NSQError(f"the subscription failed: {error!r}")
        failure.__cause__ = error
        self._discovery.close()
        for connection in list(self._connections.all.values()):
            self._connections.remove(connection)
            self._delivery.in_flight.abandon(connection)
        self._reset()
        self._leave(Phase.CLOSED if self._close_requested else Phase.DETACHED, failure)

    def resumed(self, now: float, gap: float) -> None:
        self._delivery.resumed(now, gap)
        self.wake()

    def _reset(self) -> None:
        options, shared, buffer = self.options, self.shared, self.buffer
        self._checks_due = -math.inf
        self._connections = Connections(self._ioloop, self, self._lose)
        self._discovery = Discovery(
            options, shared.dialer, shared.poller, shared.connector, self.wake
        )
        self._delivery = Delivery(
            options,
            buffer,
            self.acks,
            self._retries,
            self.max_attempts,
            self.rate,
            self.observer.message_type,
        )
        self._ending = Ending(
            options, buffer, self._delivery, self._connections, self._discovery, self._retries
        )

    def _run(self, now: float, ready: list[Connection]) -> float:
        """Take one turn: collect acknowledgements, read, plan RDY, write, and wake the loops."""
        connections, delivery, discovery = self._connections, self._delivery, self._discovery
        turn = delivery.begin_turn(now)
        for connection in ready:
            self._read(connection, turn)
        if now >= self._checks_due or self._ending.idle_check:
            self._check_connections(now)
        if discovery.is_due(now):
            for target, transport in discovery.update(now):
                self._use(target, transport, now)
            self._ending.forget_losses_on_stopped_nodes()

        changed, released = delivery.plan(turn)
        connections.write(now, changed, ready)
        due = connections.close_replaced(now) if connections.replaced else math.inf
        due = min(due, self._ending.update(turn, delivery.end_turn(turn, released)))
        if self._is_starting:
            self._check_start(now)
            due = min(due, discovery.start_due)
        if connections.unwritten:
            return now
        return min(due, delivery.due, discovery.due, self._checks_due)

    def _read(self, connection: Connection, turn: Turn) -> None:
        delivery, window, now = self._delivery, connection.window, turn.now
        if window not in self._connections.all:
            return
        try:
            for read in connection.read(now, self._ioloop.read_buffer):
                for reply in read.replies:
                    if failed := connection.take_reply(reply, now):
                        delivery.refused(connection, failed)
                if read.ids and connection.is_closing:
                    connection.requeue_on_close(connection.message_ids(read))
                elif read.ids:
                    delivery.receive(turn, connection, read)
        except FAILURES as error:
            self._lose(connection, error, now)
            return
        if connection.is_receiving:
            delivery.allocator.received_part(window, now)
        if window.probe.is_miscounted and window in delivery.allocator.windows:
            self._discovery.replace(connection.target)

    def _check_connections(self, now: float) -> None:
        interval = self._settings.heartbeat_interval
        # The checks of all subscriptions fall on the same moments, so that they share a wake-up.
        self._checks_due = (math.floor(now * _CHECKS / interval) + 1.001) * interval / _CHECKS
        self._connections.check_heartbeats(now, interval)
        for window in self._delivery.allocator.windows:
            if now > window.probe.checked_at + _PROBE_AFTER * interval:
                self._delivery.allocator.probe(window)

    def _check_start(self, now: float) -> None:
        try:
            if self._discovery.has_started(now):
                self._end_start(None)
        except NSQError as error:
            self._end_start(error)

    def _end_start(self, error: NSQError | None) -> None:
        self._is_starting = False
        self._start_outcome.put(error)

    def _use(self, target: Target, transport: Transport | None, now: float) -> None:
        """Start to read from a new connection. An earlier one stays for its acknowledgements."""
        if earlier := self._connections.replace(target):
            self._delivery.allocator.remove(earlier.window, now)
        if transport:
            channel, timeout = self.options.channel, self._settings.timeout
            connection = self._connections.add(target, channel, transport, now, timeout)
            self.shared.held.add_origin(connection.id_suffix)
            self._delivery.add(connection)
            self._ending.connected(target)

    def _close(self, now: float, ready: list[Connection]) -> float:
        if self.phase is Phase.RUNNING:
            self.phase = Phase.CLOSING
            self._discovery.close()
            prefetched, unacknowledged = len(self.buffer), self._delivery.close(now)
            deadline = now + _CLOSING_TIME * self._settings.timeout
            self._connections.begin_closing(now, unacknowledged, deadline)
            self._ending.warn_of_unfinished(sum(map(len, unacknowledged.values())) - prefetched)
        for connection in ready:
            self._read(connection, Turn(self.buffer, now, 0))
        due = self._connections.continue_closing(now)
        if not self._connections.all:
            self._leave(Phase.CLOSED, None)
        return due

    def _lose(self, connection: Connection, cause: Exception, now: float) -> None:
        dialer, window, address = self.shared.dialer, connection.window, connection.target.address
        error = dialer.diagnose(address, cause)
        was_replaced = connection in self._connections.replaced
        went_silent = isinstance(cause, TimeoutError)
        # A window is marked as idle only during a turn, and there may have been none since.
        long_enough = _SEEN_EMPTY + window.size.patience
        is_long_idle = window.slots > 0 and now - window.silent_since > long_enough
        # On a connection that went silent, a message may have been on its way.
        is_expecting = window.promised and (went_silent or not (window.is_idle or is_long_idle))
        was_busy = bool(
            window.in_flight
            or is_expecting
            or connection.is_receiving
            or connection.may_have_lost_requeue(long_enough, now, went_silent)
        )
        self._connections.remove(connection)
        self._delivery.in_flight.abandon(connection)
        self._delivery.allocator.remove(window, now)
        self._ending.lost(connection, now, was_busy)
        if was_replaced:
            return
        if self.phase is Phase.RUNNING:
            self._discovery.lost(connection.target, error, now, is_long_idle and not was_busy)
        elif connection.close_confirmed:
            dialer.events.emit("closed", address)
        else:
            dialer.events.emit("disconnected", address, error)

    def _leave(self, phase: Phase, error: NSQError | None) -> None:
        """Leave the I/O loop, and release every thread that is waiting for this subscription."""
        self._ioloop.remove(self)
        self.phase = phase
        if self._is_starting:
            self._end_start(error or NSQError("the client is closed"))
        for wait in self.buffer.waits():
            wait.end(error or Signal.END)
        while self._stats_requests:
            self._stats_requests.popleft().put(self.read_stats())
        if phase is Phase.CLOSED:
            self.observer.closed()
            self._closed.put(None)

    def _state(self, now: float, is_busy: bool) -> State:
        if self.phase is not Phase.RUNNING or not self._discovery.is_reachable():
            return "disconnected"
        if "pause" in self.buffer.closed_by:
            return "paused"
        if self.lacks_workers or self._ending.is_stalled(now):
            return "stalled"
        if self._delivery.is_backing_off:
            return "backing off"
        return "working" if is_busy or now < self.buffer.opens_at else "idle"
