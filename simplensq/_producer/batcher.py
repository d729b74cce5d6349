"""Publishing many messages in batches, without waiting for each reply, and counting the outcomes.

Batches start small on each connection, and grow for as long as they are confirmed quickly. So
confirmations keep coming on a slow link, and from an nsqd that is slow to store them. The batches
of a connection that fails go back to the front of the queue.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Protocol

from simplensq._hints import Text
from simplensq._net.addresses import Address
from simplensq._net.dialer import FAILURES
from simplensq._producer.connection import TICK, PubConnection
from simplensq._producer.pool import Call, Pool, is_tombstone
from simplensq._runtime.clock import monotonic
from simplensq._wire import commands
from simplensq.errors import NSQError, PublishError, ServerError

_MAX_BATCH_COUNT = 1000
_SPOOLED_ROW = 1 << 17  # Bytes in one row of the spool, which is rewritten whole if part is sent.
_SPOOLED_AT_ONCE = 8  # Rows in one transaction.
_WINDOW_SIZE = 1 << 22  # Bytes sent and not yet confirmed.
_LEAST_SIZE = 256  # A message counts for at least so many bytes, as each costs nsqd some time.
_BATCHES_IN_TIMEOUT = 16  # Batches are sized so that this many are confirmed within the timeout.
_SMALL_BATCHES = 4  # Until batches are at their largest, replies are read when so many are due.

OnOutcome = Callable[[str, int, Address | NSQError], object]
"""It is called with a topic, a count of messages, and their node or their error."""


class Store(Protocol):
    """What a batcher needs from the spool, which itself sends through a batcher."""

    def outage(self) -> NSQError | None: ...

    def keep(
        self,
        topic: str,
        batches: Sequence[tuple[float, Sequence[bytes]]],
        cause: NSQError,
        deadline: float,
    ) -> None: ...


def unconfirmed_error(
    cause: Exception, confirmed: int, unconfirmed: Sequence[tuple[str, bytes]]
) -> PublishError:
    error = PublishError(
        Text(cause, f" ({confirmed} confirmed, {len(unconfirmed)} not)"), confirmed, unconfirmed
    )
    error.__cause__ = cause
    return error


class _Batch(NamedTuple):
    """Messages for one topic: one MPUB or, as that takes no delay, a DPUB for each."""

    topic: str
    delays: Sequence[float]
    """One for each body, or none at all."""
    bodies: Sequence[bytes]

    @property
    def command_count(self) -> int:
        return len(self.delays) or 1

    def part(self, start: int, end: int | None = None) -> _Batch:
        return _Batch(self.topic, self.delays[start:end], self.bodies[start:end])

    def delay_at(self, index: int) -> float:
        return self.delays[index] if self.delays else 0

    def end_of_delay(self, start: int, end: int) -> int:
        """Return how far, up to ``end``, the messages have the same delay as that at ``start``."""
        indexes = range(start, min(end, len(self.delays)))
        return next((i for i in indexes if self.delays[i] != self.delays[start]), end)

    def encode(self) -> bytes:
        if self.delays:
            return commands.dpubs(self.topic, self.delays, self.bodies)
        if len(self.bodies) == 1:
            return commands.pub(self.topic, self.bodies[0])
        return commands.mpub(self.topic, self.bodies)


class Failure(NamedTuple):
    batch: _Batch
    error: NSQError
    is_refusal: bool


class _Sent(NamedTuple):
    batch: _Batch
    size: int


class Batcher:
    """Every message given to it ends up in ``confirmed`` or in the next ``take_error()``.

    It gives up once there has been no progress for the timeout, and the messages then go to the
    spool if there is one. One thread at a time may use it, and an interrupt ends its use.

    :param on_wait: Called about once in each tick, for as long as it waits for nodes.
    """

    def __init__(
        self,
        pool: Pool,
        spool: Store | None = None,
        timeout: float | None = None,
        on_outcome: OnOutcome | None = None,
        on_wait: Callable[[], object] = lambda: None,
    ) -> None:
        self._on_outcome = on_outcome
        self._on_wait = on_wait
        self._pool = pool
        self._spool = spool
        self._timeout = timeout or pool.timeout
        self._connections: dict[Address, PubConnection] = {}
        self._queue: deque[tuple[_Batch, int]] = deque()  # Each has the index of its next body.
        self._pending: dict[PubConnection, deque[_Sent]] = {}  # None of these is empty.
        self._pending_size = 0
        self._review_at = 0.0
        self._turns_left = self._turn_size = 0
        self._note_progress()
        self.confirmed = 0
        self._forget_failures()

    def send(self, topic: str, delay: float | list[float], bodies: Sequence[bytes]) -> None:
        """Send ``bodies``, waiting for replies only to keep within the window.

        :param delay: One for them all, or one for each.
        """
        delays = delay if isinstance(delay, list) else [delay] * len(bodies) if delay else []
        if not self._pending:
            self._note_progress()
        if bodies:
            self._turns_left = 0
            self._queue.append((_Batch(topic, delays, bodies), 0))
        self._send_queue()

    def drain(self) -> None:
        """Wait for every reply."""
        while self._pending:
            self._advance(next(iter(self._pending)))
            self._send_queue()
        while self._connections:
            self._pool.release(self._connections.popitem()[1])

    def send_all(self, topic: str, delay: float, bodies: Sequence[bytes]) -> int:
        """Send and wait, on a thread that may be interrupted. Return the count confirmed."""
        try:
            self.send(topic, delay, bodies)
            self.drain()
        finally:
            for connection in self._connections.values():  # Any that are left may have replies due.
                connection.close()
        if error := self.take_error():
            raise error
        return self.confirmed

    def take_error(self) -> PublishError | None:
        """After ``drain()``: report what has failed since last time, and start afresh."""
        if self.cause is None:
            return None
        unconfirmed = [(batch.topic, body) for batch, *_ in self.failures for body in batch.bodies]
        error = unconfirmed_error(self.cause, self.confirmed, unconfirmed)
        self._forget_failures()
        return error

    def _forget_failures(self) -> None:
        self.cause: NSQError | None = None
        self.failures: list[Failure] = []
        self._refusals: dict[tuple[str, float], NSQError] = {}
        self._outage: NSQError | None = None

    def _note_progress(self) -> None:
        self._call = Call(self._timeout)
        self._is_retrying = False

    def _send_queue(self) -> None:
        while self._queue:
            # After a failure, one message must get through before more are put at risk.
            if self._pending_size > (0 if self._is_retrying else _WINDOW_SIZE):
                self._advance(max(self._pending, key=lambda each: each.unconfirmed))
            else:
                self._send_next()

    def _send_next(self) -> None:
        """Cut one batch from the front of the queue, and write it to the node whose turn it is."""
        whole, start = self._queue.popleft()
        if not (connection := self._lease(whole, start)):
            return
        self._connections[connection.address] = connection
        if self._is_retrying:
            connection.batch_size = 0
        batch, largest = self._next_batch(whole, start, connection)
        command = batch.encode()
        if connection.is_unusual(largest, largest if batch.delays else len(command)):
            place = len(self._queue)
            while connection in self._pending:
                self._advance(connection)
            if connection.closed or len(self._queue) > place:  # Earlier batches have failed.
                self._queue.insert(len(self._queue) - place, (whole, start))
                return
        self._put_back(whole, start + len(batch.bodies))

        sent = _Sent(batch, max(len(command), _LEAST_SIZE * len(batch.bodies)))
        self._pending.setdefault(connection, deque()).append(sent)
        self._pending_size += sent.size
        connection.start(command, monotonic(), batch.command_count)
        while connection.output and not connection.closed:
            self._advance(connection)
        is_growing = connection.batch_size < self._pool.max_batch_size
        if is_growing and (due := self._pending.get(connection)) and not len(due) % _SMALL_BATCHES:
            self._attend(connection, connection.poll)

    def _next_batch(
        self, whole: _Batch, start: int, connection: PubConnection
    ) -> tuple[_Batch, int]:
        """Return the messages from ``start`` on that go in one write, and the largest size."""
        end = start + self._choose_count(len(whole.bodies) - start, connection)
        if self._refusals:  # Each delay must be compared with them.
            end = whole.end_of_delay(start, end)
        size = min(connection.batch_size, self._pool.max_batch_size)
        bodies, largest = _cut(whole.bodies[start:end], size)
        if whole.delays and largest > (usual := max(connection.usual_body, len(bodies[0]))):
            # An unusual body comes first in its write, so that no reply is due before it.
            bodies = list(takewhile(lambda body: len(body) <= usual, bodies))
            largest = max(map(len, bodies))
        return _Batch(whole.topic, whole.delays[start : start + len(bodies)], bodies), largest

    def _lease(self, whole: _Batch, start: int) -> PubConnection | None:
        """Return a connection for the bodies from ``start`` on, or else spool or fail some."""
        spool, count = self._spool, len(whole.bodies)
        if refusal := self._refusals.get((whole.topic, whole.delay_at(start))):
            self._record(whole.part(start, end := whole.end_of_delay(start, count)), refusal)
            self._put_back(whole, end)
            return None
        if self._outage:
            self._record(whole.part(start), self._outage, is_refusal=False)
            return None
        if spool is not None and (outage := spool.outage()):
            self._call = Call(self._timeout / 2)
            if (rest := self._keep(spool, whole, start, outage)[0]) < count:
                self._call = Call(self._timeout / 2)  # The nodes get the other half of the time.
                self._put_back(whole, rest)
            return None
        try:
            self._call.topic = whole.topic
            return self._pool.lease(self._call, monotonic(), self._connections)
        except NSQError as cause:
            error = cause
        if spool is not None:
            start, error = self._keep(spool, whole, start, error)
        if start < count:
            self._outage = None if is_tombstone(error) else error
            self._record(whole.part(start), error, is_refusal=False)
        return None

    def _put_back(self, whole: _Batch, start: int) -> None:
        if start < len(whole.bodies):
            self._queue.appendleft((whole, start))

    def _choose_count(self, left: int, connection: PubConnection) -> int:
        """Return the most messages for the next batch, so that each node gets as many in turn."""
        if not self._turns_left:
            self._turns_left = self._pool.node_count
            self._turn_size = min(each.batch_size for each in self._connections.values())
        even_share = -(-left // self._turns_left)
        self._turns_left -= 1
        fitting = min(self._turn_size, connection.batch_size) // _LEAST_SIZE
        return max(min(even_share, fitting, _MAX_BATCH_COUNT), 1)

    def _advance(self, connection: PubConnection) -> None:
        """Wait on one connection for a tick at most, and look after them all once in each tick."""
        self._attend(connection, connection.advance)
        if monotonic() >= self._review_at:
            for each in list(self._pending):
                self._attend(each, partial(self._review, each))
            self._review_at = monotonic() + TICK / 2
            self._on_wait()

    def _review(self, connection: PubConnection) -> None:
        connection.poll()
        if connection.unconfirmed:
            patience = self._pool.patience(connection, self._timeout)
            connection.check(monotonic(), patience, self._timeout)

    def _attend(self, connection: PubConnection, step: Callable[[], None]) -> None:
        """Take a step on a connection, and account for what it confirms or for its failure."""
        try:
            step()
        except FAILURES as error:
            self._count_confirmed(connection)
            self._lose(connection, error)
        else:
            self._count_confirmed(connection)

    def _count_confirmed(self, connection: PubConnection) -> None:
        pending, size = self._pending[connection], 0
        replies = connection.take_replies()
        while replies:
            batch, batch_size = pending.popleft()
            if replies < batch.command_count:
                share = batch_size * replies // batch.command_count
                pending.appendleft(_Sent(batch.part(replies), batch_size - share))
                batch, batch_size = batch.part(0, replies), share
            replies -= batch.command_count
            size += batch_size
            self.confirmed += len(batch.bodies)
            if self._on_outcome:
                self._on_outcome(batch.topic, len(batch.bodies), connection.address)
        if size:
            self._pending_size -= size
            connection.size_batches(size, self._timeout / _BATCHES_IN_TIMEOUT)
            self._note_progress()
        elif not self._is_retrying:  # Bytes that are only sent again and again are no progress.
            self._call.deadline = max(self._call.deadline, connection.progress_at + self._timeout)
        if not pending:
            del self._pending[connection]

    def _lose(self, connection: PubConnection, error: Exception) -> None:
        """Queue a failed connection's batches again. A refusal is about its first command."""
        del self._connections[connection.address]
        if not (pending := self._pending.pop(connection, None)):  # It replied once too often.
            return connection.close()
        self._pending_size -= sum(sent.size for sent in pending)
        oldest = pending[0].batch
        first = oldest.part(0, 1) if oldest.delays else oldest
        self._queue.extendleft((sent.batch, 0) for sent in reversed(pending))
        try:
            self._pool.discard(connection, error, self._call, first.encode())
        except NSQError as refusal:
            self._queue.popleft()
            self._put_back(oldest, len(first.bodies))
            self._note_progress()  # A refusal shows that the node is working.
            self._split_and_retry(first, refusal)
        else:
            self._is_retrying = True

    def _split_and_retry(self, batch: _Batch, error: NSQError) -> None:
        """Publish whatever part of a failed batch is not itself at fault."""
        if not isinstance(error, ServerError) or error.code not in ("E_BAD_BODY", "E_BAD_MESSAGE"):
            # Other messages like it would get the same refusal.
            self._refusals[batch.topic, batch.delay_at(0)] = error
            return self._record(batch, error)
        bodies, limit = batch.bodies, error.limit
        good = [body for body in bodies if limit is None or len(body) <= limit]
        if limit is not None and len(good) < len(bodies):
            self._record(batch._replace(bodies=[b for b in bodies if len(b) > limit]), error)
            parts = [good] if good else []
        elif len(bodies) > 1:
            size = commands.mpub_size(bodies)
            self._pool.max_batch_size = min(self._pool.max_batch_size, size // 2)
            parts = [good[: len(good) // 2], good[len(good) // 2 :]]
        else:
            return self._record(batch, error)
        self._queue.extendleft((batch._replace(bodies=part), 0) for part in reversed(parts))
        return None

    def _keep(
        self, spool: Store, whole: _Batch, start: int, cause: NSQError
    ) -> tuple[int, NSQError]:
        """Spool the bodies from ``start`` on. Return how far that got, and why no further."""
        bodies = whole.bodies
        while start < len(bodies):
            rows: list[tuple[float, Sequence[bytes]]] = []
            end = start
            while end < len(bodies) and len(rows) < _SPOOLED_AT_ONCE:
                alike = bodies[end : whole.end_of_delay(end, end + _MAX_BATCH_COUNT)]
                rows.append((whole.delay_at(end), _cut(alike, _SPOOLED_ROW)[0]))
                end += len(rows[-1][1])
            try:
                spool.keep(whole.topic, rows, cause, self._call.deadline)
            except NSQError as error:
                return start, error
            self.confirmed += end - start
            self._note_progress()
            start = end
        return start, cause

    def _record(self, batch: _Batch, error: NSQError, is_refusal: bool = True) -> None:
        self.failures.append(Failure(batch, error, is_refusal))
        if self._on_outcome:
            self._on_outcome(batch.topic, len(batch.bodies), error)
        if self.cause is None or error is self._outage:
            self.cause = error


def _cut(bodies: Sequence[bytes], limit: int) -> tuple[Sequence[bytes], int]:
    """Return the first bodies that fit in ``limit`` bytes, at least one, and the largest size."""
    bodies = bodies[: max(1, (limit - 4) // (len(bodies[0]) + 4))]  # Often the only cut needed.
    while 4 + (4 + (largest := max(map(len, bodies)))) * len(bodies) > limit:
        if len(bodies) == 1 or (size := commands.mpub_size(bodies)) <= limit:
            break
        bodies = bodies[: max(1, len(bodies) * limit // size)]
    return bodies, largest
