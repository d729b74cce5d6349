"""Many messages at once: cut into batches, sent ahead of their replies, and accounted for.

Each batch is first sent without waiting. If that goes wrong in any way, it falls back on
:meth:`Pool.deliver`, which is where retrying is written.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from simplensq.errors import NSQError, PublishError, ServerError
from simplensq.net.addresses import Address
from simplensq.net.dialer import FAILURES, is_outage
from simplensq.producer.connection import Connection
from simplensq.producer.pool import Call, Pool
from simplensq.wire import commands

_MAX_BATCH_COUNT = 1000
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


class _Sent(NamedTuple):
    batch: _Batch
    connection: Connection
    size: int
    sent_at: float


class Batcher:
    """Every message given to it ends up in ``confirmed`` or in the next ``take_error()``.

    It gives up once nothing has been confirmed for the client's timeout. One thread at a time
    may use it, and an interrupt ends its use.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._connections: dict[Address, Connection] = {}
        self._pending: deque[_Sent] = deque()
        self._pending_size = 0
        self._deadline = 0.0
        self.confirmed = 0
        self._forget_failures()

    def send(self, topic: str, delay: float, bodies: Sequence[bytes]) -> None:
        """Put ``bodies`` on the wire, waiting for replies only to keep within the window."""
        self._renew_deadline()
        start = 0
        while start < len(bodies):
            call = Call(self._deadline)
            try:
                self._raise_if_failed(topic, delay)
                connection = self._pool.lease(call, self._connections)
            except NSQError as error:
                self._fail(_Batch(topic, delay, bodies[start:]), error)
                return
            self._connections[connection.address] = connection
            most = 1 if delay else min(-(-len(bodies) // self._pool.node_count), _MAX_BATCH_COUNT)
            batch = _Batch(topic, delay, self._cut(bodies[start : start + most]))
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
        error = unconfirmed_error(self.cause, self.confirmed, self._unconfirmed)
        self._forget_failures()
        return error

    def _forget_failures(self) -> None:
        self.cause: NSQError | None = None
        self._unconfirmed: list[tuple[str, bytes]] = []
        self._refused: set[tuple[str, float]] = set()
        self._gave_up = False

    def _renew_deadline(self) -> None:
        self._deadline = monotonic() + self._pool.timeout

    def _raise_if_failed(self, topic: str, delay: float) -> None:
        if self.cause and (self._gave_up or (topic, delay) in self._refused):
            raise self.cause

    def _cut(self, bodies: Sequence[bytes]) -> Sequence[bytes]:
        limit = self._pool.max_batch_size
        while len(bodies) > 1 and (size := commands.mpub_size(bodies)) > limit:
            bodies = bodies[: max(1, len(bodies) * limit // size)]
        return bodies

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
        call = Call(self._deadline)
        if not connection.closed:
            try:
                connection.confirm(max(sent_at, connection.heard_at) + self._pool.patience)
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
        bodies = batch.bodies
        limit = re.search(r"message too big \d+ > (\d+)", str(error))
        good = [body for body in bodies if limit is None or len(body) <= int(limit[1])]
        if limit and len(good) < len(bodies):
            self._record(batch.topic, [b for b in bodies if len(b) > int(limit[1])], error)
            parts = [good] if good else []
        elif len(bodies) > 1:
            size = commands.mpub_size(bodies)
            self._pool.max_batch_size = min(self._pool.max_batch_size, size // 2)
            parts = [good[: len(good) // 2], good[len(good) // 2 :]]
        else:
            return self._record(batch.topic, bodies, error)
        self._renew_deadline()  # A rejection is an answer.
        for part in parts:
            self._deliver(batch._replace(bodies=part), Call(self._deadline))
        return None

    def _succeed(self, batch: _Batch) -> None:
        self.confirmed += len(batch.bodies)
        self._renew_deadline()

    def _fail(self, batch: _Batch, error: NSQError) -> None:
        """Record a failure that other messages like these would only repeat."""
        self._gave_up |= is_outage(error)
        self._refused.add((batch.topic, batch.delay))
        self._record(batch.topic, batch.bodies, error)

    def _record(self, topic: str, bodies: Sequence[bytes], error: NSQError) -> None:
        self._unconfirmed += ((topic, body) for body in bodies)
        if self.cause is None or is_outage(error):
            self.cause = error
