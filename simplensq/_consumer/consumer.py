"""One subscription as the I/O loop runs it. This module joins the rules to the connections."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from simplensq._consumer.acks import Acks, Held
from simplensq._consumer.buffer import Buffer, Signal
from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.dedupe import Dedupe
from simplensq._consumer.delivery import Delivery
from simplensq._consumer.discovery import Connector, Discovery
from simplensq._consumer.ending import Ending
from simplensq._consumer.in_flight import message_ids
from simplensq._consumer.ioloop import Handler, IOLoop
from simplensq._consumer.observer import Observer
from simplensq._consumer.options import Options
from simplensq._consumer.poller import LookupdPoller
from simplensq._consumer.rdy import Window
from simplensq._consumer.retries import Retries
from simplensq._consumer.stats import NodeStats, State, Stats
from simplensq._net.dialer import FAILURES, Dialer
from simplensq._net.transport import Transport
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq.errors import NSQError

_SEEN_EMPTY = 1.0  # Seconds for which a node must have had nothing, if it then closes by itself.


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
        self.buffer = Buffer(options.rate)
        self.dedupe = Dedupe(options.dedupe_key, ioloop) if options.dedupe_key else None
        self._retries = Retries(options.max_attempts, options.retry_delays)
        self.acks = Acks(
            shared.held,
            ioloop,
            self.wake,
            self._retries,
            options.dead_letter_function(publish),
            self.dedupe,
            options.retry_delay_function,
        )
        self._close_requested = self._close_when_done = False
        self._start_outcome: SimpleQueue[NSQError | None] = SimpleQueue()
        self._is_starting = True
        self._stops_at = math.inf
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
        return self.buffer.is_stopped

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
                self.close(0.1)  # A frozen node must not make the call overrun its deadline.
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
        self.buffer.is_paused = is_paused
        self.buffer.update_is_open()
        self.wake()

    def stop(self) -> None:
        self.buffer.is_stopped = True
        self.buffer.update_is_open()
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
        for window, connection in self._connections.copy().items():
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
        for connection in list(self._connections.values()):
            self._drop(connection)
        self._reset()
        self._leave(Phase.CLOSED if self._close_requested else Phase.DETACHED, failure)

    def resumed(self, now: float, gap: float) -> None:
        self._delivery.resumed(now, gap)
        self.wake()

    def _reset(self) -> None:
        shared = self.shared
        self._connections: dict[Window, Connection] = {}
        self._current: dict[Target, Connection] = {}  # The others have been replaced.
        self._replaced: dict[Connection, None] = {}
        self._unwritten: dict[Connection, None] = {}
        self._checked_at = 0.0
        self._discovery = Discovery(
            self.options, shared.dialer, shared.poller, shared.connector, self.wake
        )
        self._delivery = Delivery(
            self.options,
            self.buffer,
            self.acks,
            shared.held,
            self._retries,
            self.observer.message_type,
        )
        self._ending = Ending(self.options, self._delivery, self._discovery, self._retries)
        self.buffer.wake_on_wait = True

    def _run(self, now: float, ready: list[Connection]) -> float:
        """Take one turn: collect acknowledgements, read, plan RDY, write, and wake the loops."""
        delivery, discovery, ending = self._delivery, self._discovery, self._ending
        if self.options.duration is not None and self.buffer.readers:
            self._stops_at = min(self._stops_at, now + self.options.duration)
        if now >= self._stops_at and not self.is_stopped:
            self.stop()
        if delivery.begin_turn(now):
            ending.raise_if_abandoned(now)
        for connection in ready:
            self._read(connection, now)
        # The checks of all subscriptions fall on the same moments, so that they share a wake-up.
        period = self._settings.heartbeat_interval / 8
        if now // period > self._checked_at // period or ending.is_checking_idle:
            self._check_connections(now)
        if discovery.is_due(now):
            for target, transport in discovery.update(now):
                self._use(target, transport, now)
            ending.forget_losses_on_stopped_nodes()

        for window in delivery.plan(now):
            if window in self._connections:
                self._unwritten[self._connections[window]] = None
        while self._unwritten:
            self._write(self._unwritten.popitem()[0], now)

        due = self._close_replaced(now) if self._replaced else math.inf
        due = min(due, ending.update(now, delivery.end_turn(now), self._current.values()))
        if self._is_starting:
            due = min(due, self._check_start(now))
        if self._unwritten:
            return now
        if now < self._stops_at:
            due = min(due, self._stops_at)
        return min(due, delivery.due, discovery.due, (now // period + 1.001) * period)

    def _read(self, connection: Connection, now: float) -> None:
        if connection.window not in self._connections:
            return
        if connection.awaits_writable:
            self._unwritten[connection] = None
        try:
            for read in connection.read(now, self._ioloop.read_buffer):
                for reply in read.replies:
                    self._delivery.in_flight.refused(connection, reply.text)
                if read.ids and connection.is_closing:
                    connection.requeue_on_close(message_ids(connection, read))
                elif read.ids:
                    self._delivery.receive(connection, read, now)
        except FAILURES as error:
            self._lose(connection, error, now)
        else:
            if connection.is_receiving:
                self._delivery.allocator.received_part(connection.window, now)
            if connection.pong_at == now:  # The next step of a hand-back may be waiting for this.
                self._delivery.allocator.pinged(connection.window, now - connection.pinged_at)
                self.buffer.return_at = now
            if connection.window.probe.is_miscounted and self._is_current(connection):
                self._discovery.replace(connection.target)

    def _write(self, connection: Connection, now: float) -> None:
        try:
            connection.write(now)
        except FAILURES as error:
            self._lose(connection, error, now)
        else:
            if connection.output or connection.awaits_writable:
                self._watch(connection)

    def _watch(self, connection: Connection) -> None:
        if (has_output := bool(connection.output)) != connection.awaits_writable:
            connection.awaits_writable = has_output
            self._ioloop.watch(connection.socket, self, connection, has_output)

    def _check_connections(self, now: float) -> None:
        self._checked_at, interval = now, self._settings.heartbeat_interval
        for connection in list(self._connections.values()):
            try:
                connection.check_heartbeat(now, interval)
            except FAILURES as error:
                self._lose(connection, error, now)
            else:
                if now > connection.window.probe.checked_at + 0.75 * interval:
                    self._delivery.allocator.probe(connection.window)

    def _check_start(self, now: float) -> float:
        outcome = self._discovery.start_outcome(now)
        if outcome is None or isinstance(outcome, NSQError):
            self._is_starting = False
            self._start_outcome.put(outcome)
            return math.inf
        return outcome

    def _is_current(self, connection: Connection) -> bool:
        return self._current.get(connection.target) is connection

    def _use(self, target: Target, transport: Transport | None, now: float) -> None:
        """Start to read from a new connection. An earlier one stays for its acknowledgements."""
        if earlier := self._current.pop(target, None):
            self._delivery.allocator.remove(earlier.window, now)
            self._replaced[earlier] = None
        if transport:
            channel, timeout = self.options.channel, self._settings.timeout
            connection = Connection(target, channel, transport, self._unwritten, now, timeout)
            if earlier:
                connection.write_failure = earlier.write_failure
            self._connections[connection.window] = self._current[target] = connection
            self._ioloop.watch(connection.socket, self, connection, write=False)
            self._delivery.add(connection)

    def _close_replaced(self, now: float) -> float:
        for connection in self._replaced:
            if not (connection.window.in_flight or connection.is_closing):
                connection.begin_close(now, [])
        if closing := [each for each in self._replaced if each.is_closing]:
            self._ending.restart_idle_timeout()  # They may still requeue messages.
        return self._continue_closes(now, closing)

    def _close(self, now: float, ready: list[Connection]) -> float:
        if self.phase is Phase.RUNNING:
            self.phase = Phase.CLOSING
            self._discovery.close()
            self._current.clear()
            unacknowledged = self._delivery.close(now)
            self._ending.warn_if_none_finished(self.buffer.taken)
            for connection in self._connections.values():
                if not connection.is_closing:
                    message_ids = unacknowledged.get(connection, [])
                    connection.begin_close(now, message_ids)
                connection.close_by(now + self._settings.timeout * 0.9)
        for connection in ready:
            self._read(connection, now)
        due = self._continue_closes(now, list(self._connections.values()))
        if not self._connections:
            self._leave(Phase.CLOSED, None)
        return due

    def _continue_closes(self, now: float, connections: list[Connection]) -> float:
        due = math.inf
        for connection in connections:
            try:
                due = min(due, connection.continue_close(now))
            except FAILURES as error:
                self._lose(connection, error, now)
            else:
                self._watch(connection)
        return due

    def _lose(self, connection: Connection, cause: Exception, now: float) -> None:
        dialer, window, address = self.shared.dialer, connection.window, connection.target.address
        error = dialer.diagnose(address, cause)
        # A window is marked as idle only during a turn, and there may have been none since.
        silence = now - window.silent_since
        is_long_idle = window.slots > 0 and silence > _SEEN_EMPTY + window.size.patience
        is_idle = window.is_idle or is_long_idle
        # On a connection that went silent, a message may have been on its way.
        is_expecting = window.promised and (not is_idle or isinstance(cause, TimeoutError))
        was_busy = window.in_flight or is_expecting or connection.is_receiving
        if was_busy:
            self._ending.lost(connection, now)
        if self._is_current(connection):
            del self._current[connection.target]
            self._discovery.lost(connection.target, error, now, is_long_idle and not was_busy)
        elif connection not in self._replaced and connection.close_confirmed:
            dialer.events.emit("closed", address)
        elif connection not in self._replaced:
            dialer.events.emit("disconnected", address, error)
        self._drop(connection)
        self._delivery.allocator.remove(window, now)

    def _drop(self, connection: Connection) -> None:
        self._ioloop.unwatch(connection.socket)
        connection.close()
        del self._connections[connection.window]
        self._replaced.pop(connection, None)
        self._delivery.in_flight.abandon(connection)

    def _leave(self, phase: Phase, error: NSQError | None) -> None:
        """Leave the I/O loop, and release every thread that is waiting for this subscription."""
        self._ioloop.remove(self)
        self.phase = phase
        if self._is_starting:
            self._is_starting = False
            self._start_outcome.put(error or NSQError("the client is closed"))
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
        if self.buffer.is_paused:
            return "paused"
        if self.lacks_workers or self._ending.is_stalled(now):
            return "stalled"
        if self._delivery.is_backing_off:
            return "backing off"
        return "working" if is_busy or self.buffer.is_throttled(now) else "idle"
