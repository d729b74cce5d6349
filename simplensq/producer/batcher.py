"""Publishing many messages in batches, without waiting for each reply, and counting the outcomes.

Each batch is first sent without waiting. If that goes wrong in any way, it falls back on
:meth:`Pool.deliver`, which is where retrying is written.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from simplensq.clock import monotonic
from simplensq.errors import NSQError, PublishError, ServerError, SpoolError
from simplensq.net.addresses import Address
from simplensq.net.dialer import FAILURES, is_outage
from simplensq.producer.connection import Connection
from simplensq.producer.pool import Call, Pool
from simplensq.wire import commands

if TYPE_CHECKING:
    from simplensq.producer.spool import Spool

_MAX_BATCH_COUNT = 1000
_MAX_SPOOLED_SIZE = 1 << 20  # Bytes in one row of the spool, which is read whole.
_WINDOW_SIZE = 1 << 22  # Bytes sent and not yet confirmed.
_WINDOW_COUNT = 256  # Few enough replies to fit any socket buffer, so writing cannot deadlock.


def unconfirmed_error(
    cause: Exception, confirmed: int, unconfirmed: Sequence[tuple[str, bytes]]
) -> PublishError:
    error = PublishError(
        f"{cause} ({confirmed} confirmed, {len(unconfirmed)} not)", confirmed, unconfirmed
    )
    error.__cause__ = cause
    return error


class _Batch(NamedTuple):
    """What one command carries."""

    topic: str
    delay: float
    bodies: Sequence[bytes]

    def encode(self) -> bytes:
        if len(self.bodies) == 1:
            return commands.pub(self.topic, self.bodies[0], self.delay)
        return commands.mpub(self.topic, self.bodies)


class Failure(NamedTuple):
    batch: _Batch
    error: NSQError


class _Sent(NamedTuple):
    batch: _Batch
    connection: Connection
    size: int
    sent_at: float


class Batcher:
    """Every message given to it ends up in ``confirmed`` or in the next ``take_error()``.

    It gives up once nothing has been confirmed for the timeout, and the messages then go to the
    spool if there is one. One thread at a time may use it, and an interrupt ends its use.

    :param on_outcome: Called with a topic, a count of messages, and their error or None.
    """

    def __init__(
        self,
        pool: Pool,
        spool: Spool | None = None,
        timeout: float | None = None,
        on_outcome: Callable[[str, int, NSQError | None], object] | None = None,
    ) -> None:
        self._on_outcome = on_outcome
        self._pool = pool
        self._spool = spool
        self._timeout = timeout or pool.timeout
        self._connections: dict[Address, Connection] = {}
        self._pending: deque[_Sent] = deque()
        self._pending_size = 0
        self._deadline = 0.0
        self.confirmed = 0
        self._forget_failures()

    def send(self, topic: str, delay: float, bodies: Sequence[bytes]) -> None:
        """Send ``bodies``, waiting for replies only to keep within the window."""
        self._renew_deadline()
        start = 0
        while start < len(bodies):
            call = self._call(topic)
            try:
                self._raise_if_failed(topic, delay)
                connection = self._pool.lease(call, self._connections)
            except NSQError as error:
                self._fail(_Batch(topic, delay, bodies[start:]), error)
                return
            self._connections[connection.address] = connection
            most = 1 if delay else min(-(-len(bodies) // self._pool.node_count), _MAX_BATCH_COUNT)
            batch = _Batch(
                topic, delay, _cut(bodies[start : start + most], self._pool.max_batch_size)
            )
            start += len(batch.bodies)
            self._write(batch, connection, call)

    def drain(self) -> None:
        """Wait for every reply."""
        self._renew_deadline()
        while self._pending:
            self._await_ok()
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
        unconfirmed = [(batch.topic, body) for batch, _ in self.failures for body in batch.bodies]
        error = unconfirmed_error(self.cause, self.confirmed, unconfirmed)
        self._forget_failures()
        return error

    def _forget_failures(self) -> None:
        self.cause: NSQError | None = None
        self.failures: list[Failure] = []
        self._refusals: dict[tuple[str, float], NSQError] = {}
        self._outage: NSQError | None = None

    def _renew_deadline(self) -> None:
        self._deadline = monotonic() + self._timeout

    def _call(self, topic: str) -> Call:
        return Call(self._timeout, topic, self._deadline)

    def _raise_if_failed(self, topic: str, delay: float) -> None:
        if error := self._outage or self._refusals.get((topic, delay)):
            raise error
        if self._spool is not None:
            self._spool.before_publish()

    def _write(self, batch: _Batch, connection: Connection, call: Call) -> None:
        command = batch.encode()
        try:
            connection.send(command, call.turn_ends)
        except FAILURES as error:
            self._discard(connection, error, call)
        pending = self._pending
        pending.append(_Sent(batch, connection, len(command), monotonic()))
        self._pending_size += len(command)
        while pending and (
            self._pending_size > _WINDOW_SIZE
            or len(pending) > _WINDOW_COUNT
            or pending[0].connection.closed
            or pending[-1].connection.closed
        ):
            self._await_ok()

    def _await_ok(self) -> None:
        """Wait for the reply to the oldest batch, and publish it again if that fails."""
        batch, connection, size, sent_at = self._pending.popleft()
        self._pending_size -= size
        call = self._call(batch.topic)
        if not connection.closed:
            try:
                timeout = self._pool.reply_timeout(connection, self._timeout)
                connection.confirm(max(sent_at, connection.heard_at) + timeout)
                return self._succeed(batch)
            except FAILURES as error:
                try:
                    self._discard(connection, error, call)
                except NSQError as rejection:
                    return self._split_and_retry(batch, rejection)
        return self._deliver(batch, call)

    def _discard(self, connection: Connection, error: Exception, call: Call) -> None:
        del self._connections[connection.address]
        self._pool.discard(connection, error, call)

    def _deliver(self, batch: _Batch, call: Call) -> None:
        try:
            self._raise_if_failed(batch.topic, batch.delay)
            self._pool.deliver(batch.encode(), call)
        except NSQError as error:
            self._split_and_retry(batch, error)
        else:
            self._succeed(batch)

    def _split_and_retry(self, batch: _Batch, error: NSQError) -> None:
        """Publish whatever part of a failed batch is not itself at fault."""
        if not isinstance(error, ServerError) or error.code not in ("E_BAD_BODY", "E_BAD_MESSAGE"):
            return self._fail(batch, error)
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
        self._renew_deadline()  # A refusal shows that the node is working.
        for part in parts:
            self._deliver(batch._replace(bodies=part), self._call(batch.topic))
        return None

    def _succeed(self, batch: _Batch) -> None:
        self.confirmed += len(batch.bodies)
        if self._on_outcome:
            self._on_outcome(batch.topic, len(batch.bodies), None)
        self._renew_deadline()

    def _fail(self, batch: _Batch, error: NSQError) -> None:
        """Deal with a failure that other messages like these would only repeat."""
        if not is_outage(error):
            self._refusals[batch.topic, batch.delay] = error
        elif self._spool is None or self._outage:
            self._outage = error
        else:
            return self._send_to_spool(self._spool, batch, error)
        return self._record(batch, error)

    def _send_to_spool(self, spool: Spool, batch: _Batch, cause: NSQError) -> None:
        start = 0
        while start < len(batch.bodies):
            bodies = _cut(batch.bodies[start : start + 10 * _MAX_BATCH_COUNT], _MAX_SPOOLED_SIZE)
            try:
                spool.keep(batch.topic, batch.delay, bodies, cause)
            except SpoolError as error:
                self._outage = error
                self._record(batch._replace(bodies=batch.bodies[start:]), error)
                return
            start += len(bodies)
            self._succeed(batch._replace(bodies=bodies))

    def _record(self, batch: _Batch, error: NSQError) -> None:
        self.failures.append(Failure(batch, error))
        if self._on_outcome:
            self._on_outcome(batch.topic, len(batch.bodies), error)
        if self.cause is None or error is self._outage:
            self.cause = error


def _cut(bodies: Sequence[bytes], limit: int) -> Sequence[bytes]:
    """Return the first bodies, at least one, that fit in about ``limit`` bytes."""
    bodies = bodies[: max(1, (limit - 4) // (len(bodies[0]) + 4))]  # Often the only cut needed.
    while len(bodies) > 1 and (size := commands.mpub_size(bodies)) > limit:
        bodies = bodies[: max(1, len(bodies) * limit // size)]
    return bodies
