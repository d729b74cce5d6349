"""Keeping messages in a file through an outage, and sending them afterwards.

The first call that no node confirms starts an outage. From then on calls go straight to the file,
and only a background thread tries the nodes. The outage ends when that thread gets a reply. Rows
are deleted after nsqd has confirmed them, so a crash can repeat a message and cannot lose one.
"""

from __future__ import annotations

import copy
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from simplensq import process, threads
from simplensq.clock import monotonic
from simplensq.errors import AuthError, NSQError, PublishError, ServerError, SpoolError
from simplensq.events import Events
from simplensq.logs import RateLimitedLog, log
from simplensq.net.dialer import is_outage
from simplensq.producer.batcher import Batcher, Failure
from simplensq.producer.pool import Call, Pool
from simplensq.producer.send_lock import SendLock
from simplensq.producer.spool_file import Row, SpoolFile, SpoolStatus

_STEP_SIZE, _STEP_COUNT = 1 << 21, 10_000  # The bytes and messages that a crash can repeat.
_CHECK_INTERVAL = 1.0  # Seconds between looks for messages that other processes have left.
_ERROR_PAUSE = 30.0  # Seconds to wait after a failure that is not an outage.
_LAST_TRY = 0.5  # Seconds that closing spends on reaching a node, unless one is known to work.
_POLL = 0.02


class Spool:
    """The messages that a client has accepted and no nsqd has confirmed.

    It is :attr:`Client.spool`. ``len()`` gives the number that are waiting to be sent.
    """

    def __init__(self, file: SpoolFile, pool: Pool, events: Events) -> None:
        file.check()
        self._file = file
        self._pool = pool
        self._events = events
        self._send_lock = SendLock(file.path)
        self._log = RateLimitedLog()
        self._is_closed = False
        self.after_fork()
        process.reset_after_fork(self)

    def after_fork(self) -> None:
        """:meta private:"""
        self._outage: NSQError | None = None
        self._is_used = False
        self._check_at = -math.inf
        self._is_running = threading.Lock()  # Held by the one background thread that does the work.
        self._sending = threading.Lock()  # This client's threads take it before the send lock.
        self._sent = 0

    def __len__(self) -> int:
        return self.status().waiting

    def __repr__(self) -> str:
        return f"<Spool {self._file.path!r}>"

    def status(self) -> SpoolStatus:
        """Return what the file holds now, including what other processes have put there."""
        process.check_fork()
        return self._file.status()

    def flush(self, *, retry_refused: bool = False) -> int:
        """Send every waiting message, and return how many this client sent meanwhile.

        Raises :class:`PublishError` if there is no progress for the client's timeout. The rest
        stay in the file, so its ``unconfirmed`` is empty.

        :param retry_refused: Also try the messages that were set aside.
        """
        process.check_fork()
        before = self._sent

        def send() -> None:
            if retry_refused and self._file.status().refused:
                self._file.restore_refused()
            self._send_or_wait()

        try:
            threads.call_with_deadline("spool", send)  # Ctrl-C must not strike in mid-step.
        except NSQError as error:
            sent = self._sent - before
            raise PublishError(
                f"{error} ({sent} sent; the rest stay in the spool)", sent
            ) from error
        return self._sent - before

    def close(self) -> None:
        """Send for as long as nodes confirm, and leave the rest in the file.

        :meta private:
        """
        if self._is_closed:
            return
        self._is_closed = True
        may_work = self._is_used and self._outage is None
        timeout = self._pool.timeout if may_work else min(self._pool.timeout, _LAST_TRY)

        try:
            if not self._file.is_known_empty():
                threads.call_with_deadline("spool", partial(self._send_all, timeout))
        except NSQError as error:
            self._report(error)

    def before_publish(self) -> None:
        """Raise the cause of an outage that is going on, so that the caller does not wait.

        :meta private:
        """
        if monotonic() >= self._check_at:
            self.wake()
        if (outage := self._outage) and not self._is_closed:
            raise copy.copy(outage)

    def wake(self) -> None:
        """See that a thread is sending, if there is anything to send.

        :meta private:
        """
        self._check_at = monotonic() + _CHECK_INTERVAL
        if not self._is_used:
            self._is_used = True
            process.close_at_exit(self)
        if self._is_closed or self._is_running.locked():
            return
        try:
            if self._outage or not self._file.is_known_empty():
                threads.spawn("spool", self._work)
        except SpoolError as error:
            self._report(error)
        except RuntimeError:  # With no thread to find the end of an outage, the callers must.
            self._outage = None

    def keep(self, topic: str, delay: float, bodies: Sequence[bytes], cause: NSQError) -> None:
        """Return once the messages are on disk, or raise :class:`SpoolError` and keep none.

        :meta private:
        """
        is_new = self._outage is None
        try:
            self._file.append(Row.of(topic, time.time() + delay if delay else 0, bodies))
        except SpoolError as error:
            raise SpoolError(f"{error}; it was needed because of {cause}") from error
        if is_new:
            self._outage = copy.copy(cause)
            self.wake()
            self._events.note_warning()
            log.warning("keeping messages in %s until nsqd is back: %s", self._file.path, cause)

    def _work(self) -> None:
        """Send until the file is empty and the outage is over."""
        is_done = False
        # An outage that begins while this thread holds the lock starts no other thread.
        while not self._is_closed and (self._outage or not is_done):
            if not self._is_running.acquire(blocking=False):
                return
            try:
                is_done = self._try_to_send()
                if not is_done:
                    time.sleep(_CHECK_INTERVAL / 4)
            finally:
                self._is_running.release()

    def _try_to_send(self) -> bool:
        """Return False if it is worth trying again soon."""
        try:
            return self._send_all(self._pool.timeout)
        except NSQError as error:
            if is_outage(error):
                return False
            self._outage = None  # Callers must see a refusal for themselves.
            self._report(error)
            return True

    def _report(self, error: NSQError) -> None:
        if not is_outage(error) and not self._pool.is_closed:
            self._check_at = monotonic() + _ERROR_PAUSE
            self._log.error("the messages in %s cannot be sent: %s", self._file.path, error)

    def _send_all(self, connect_timeout: float) -> bool:
        """Send until the file is empty. Return False if another client is sending it."""
        while self._outage or not self._file.is_known_empty():
            # A refused connection, as for a wrong secret, must not count against any message.
            self._pool.release(self._pool.lease(Call(connect_timeout)))
            with threads.holding(self._sending):
                if not self._send_lock.acquire():
                    self._outage = None
                    return False
                try:
                    while rows := self._file.oldest(_STEP_SIZE, _STEP_COUNT):
                        self._send_step(rows)
                finally:
                    self._send_lock.release()
            self._outage = None
            # A process that added a row just now has found the lock taken, and left the row to us.
            if not len(self):
                break
        return True

    def _send_or_wait(self) -> None:
        """Return once the file is empty, whichever client sends it."""
        waiting, deadline = math.inf, math.inf
        while not self._send_all(self._pool.timeout):
            if (count := len(self)) != waiting:
                waiting, deadline = count, monotonic() + 2 * self._pool.timeout
            if monotonic() > deadline:
                raise SpoolError(f"spool {self._file.path}: another sender is making no progress")
            time.sleep(_POLL)

    def _send_step(self, rows: dict[int, Row]) -> None:
        """Send these rows, and record in the file what became of each message."""
        routes: dict[tuple[str, float], list[bytes]] = defaultdict(list)
        refused: list[tuple[str, Row]] = []
        now = time.time()
        for row in rows.values():
            if (bodies := row.bodies()) is None:
                refused.append(("its record in the spool is damaged", row))
            else:
                routes[row.topic, max(row.due - now, 0)] += bodies
        batcher = Batcher(self._pool)
        for (topic, delay), bodies in routes.items():
            batcher.send(topic, delay, bodies)
        batcher.drain()

        unsent: dict[tuple[str, float], list[bytes]] = defaultdict(list)
        cause = None
        for failure in batcher.failures:
            topic, delay, failed = failure.batch
            due = now + delay if delay else 0
            if _is_message_refused(failure):
                refused.append((str(failure.error), Row.of(topic, due, failed)))
            else:
                unsent[topic, due] += failed
                cause = failure.error
        if batcher.confirmed or refused:
            self._outage = None
            self._file.settle(
                [*rows], [Row.of(*key, each) for key, each in unsent.items()], refused
            )
            self._sent += batcher.confirmed
        for reason, row in refused:
            self._log.error(
                "set aside %d message(s) for %r in %s: %s",
                *(row.count, row.topic, self._file.path, reason),
            )
        if cause:
            raise cause


def _is_message_refused(failure: Failure) -> bool:
    error = failure.error
    is_not_granted = isinstance(error, AuthError) and error.code == "E_UNAUTHORIZED"
    return is_not_granted or isinstance(error, ServerError)
