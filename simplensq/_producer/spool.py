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
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from simplensq._hints import Text
from simplensq._net.addresses import Address
from simplensq._net.dialer import is_outage
from simplensq._producer.batcher import Batcher, Failure, OnOutcome
from simplensq._producer.pool import Call, Pool, is_tombstone
from simplensq._producer.send_lock import SendLock
from simplensq._producer.spool_file import Outcome, Row, SpoolFile, SpoolStatus, Stored
from simplensq._runtime import hooks, hosts, tasks
from simplensq._runtime.clock import monotonic, sleep
from simplensq._runtime.logs import RateLimitedLog, log
from simplensq.errors import NSQError, PublishError, SpoolError
from simplensq.events import Events

_CHECK_INTERVAL = 1.0  # Seconds between looks for messages that other processes have left.
_SHORTEST_PAUSE = 0.25  # Seconds between tries while no node can be reached.
_LONGEST_PAUSE = 15.0  # After any other failure, the pause doubles up to this.
_LAST_TRY = 0.5  # Seconds that closing spends on reaching a node, unless one is known to work.
_POLL = 0.02  # Seconds between looks at a file that another process is sending.
_MOST_UNSETTLED = 100  # Sending goes on past so many rows that the disk has no room to rewrite.


class Spool:
    """The messages that a client has accepted and no nsqd has confirmed.

    It is :attr:`Client.spool`. ``len()`` gives the number that are waiting to be sent.
    """

    def __init__(
        self, file: SpoolFile, pool: Pool, events: Events, on_outcome: OnOutcome | None
    ) -> None:
        file.check()
        self._on_outcome = on_outcome
        self._file = file
        self._pool = pool
        self._events = events
        self._send_lock = SendLock(file.path)
        self._log = RateLimitedLog()
        self._is_closed = False
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        """:meta private:"""
        self._outage: NSQError | None = None
        self._is_used = False
        self._check_at = -math.inf
        self._is_running = threading.Lock()  # Held by the one background thread that does the work.
        self._sending = threading.Lock()  # This client's threads take it before the send lock.
        self._sent = 0
        self._failure: NSQError | None = None  # Why the last step that failed did.
        self._unsettled: list[Outcome] = []  # The file has yet to record these.

    def __len__(self) -> int:
        return self.status().waiting

    def __repr__(self) -> str:
        return f"<Spool {self._file.path!r}>"

    def status(self) -> SpoolStatus:
        """Return what the file holds now, including what other processes have put there."""
        hooks.check_fork()
        return self._file.status()

    def flush(self, *, retry_refused: bool = False) -> int:
        """Send every waiting message, and return how many this client sent meanwhile.

        Raises :class:`PublishError` if there is no progress for the client's timeout. The rest
        stay in the file, so its ``unconfirmed`` is empty.

        :param retry_refused: Also try the messages that were set aside.
        """
        hooks.check_fork()
        before = self._sent

        def send() -> None:
            if retry_refused:
                self._file.restore_refused()
            self._send_or_wait()

        try:
            tasks.call_with_deadline("spool", send)  # Ctrl-C must not strike in mid-step.
        except NSQError as error:
            sent = self._sent - before
            raise PublishError(
                Text(error, f" ({sent} sent; the rest stay in the spool)"), sent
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
            if self._file.may_have_work():
                tasks.call_with_deadline("spool", partial(self._send_all, timeout))
        except NSQError as error:
            self._report(error)

    def outage(self) -> NSQError | None:
        """Return the cause of an outage that is going on, so that the caller need not wait.

        :meta private:
        """
        if monotonic() >= self._check_at:
            self.wake()
        return copy.copy(outage) if (outage := self._outage) and not self._is_closed else None

    def wake(self) -> None:
        """See that a thread is sending, if there is anything to send.

        :meta private:
        """
        self._check_at = monotonic() + _CHECK_INTERVAL
        if not self._is_used:
            self._is_used = True
            hooks.close_at_exit(self)
        if self._is_closed or self._is_running.locked():
            return
        try:
            if self._outage or self._file.may_have_work():
                tasks.spawn("spool", self._work)
        except SpoolError as error:
            self._report(error)
        except RuntimeError:  # With no thread to find the end of an outage, the callers must.
            self._outage = None

    def keep(
        self,
        topic: str,
        batches: Sequence[tuple[float, Sequence[bytes]]],
        cause: NSQError,
        deadline: float,
    ) -> None:
        """Return once the messages are on disk, or raise :class:`SpoolError` and keep none.

        Each batch is a delay and its bodies.

        :meta private:
        """
        if self._pool.is_closed:
            raise cause
        now = time.time()
        rows = [Row.of(topic, now + delay if delay else 0, bodies) for delay, bodies in batches]
        try:
            self._file.append(rows, deadline)
        except SpoolError as error:
            self._outage = None  # With nowhere else to put messages, callers must try the nodes.
            raise SpoolError(Text(error, "; it was needed because of ", cause)) from error
        if is_tombstone(cause):  # Other topics are not affected.
            self._log.warning("keeping messages in %s for now: %s", self._file.path, cause)
            self.wake()
        elif self._outage is None:
            self._outage = copy.copy(cause)
            self.wake()
            self._events.note_warning()
            log.warning("keeping messages in %s until nsqd is back: %s", self._file.path, cause)

    def _work(self) -> None:
        """Send until the file is empty and the outage is over."""
        is_done, pause = False, _SHORTEST_PAUSE
        # An outage that begins while this thread holds the lock starts no other thread.
        while not self._is_closed and (self._outage or not is_done):
            if not self._is_running.acquire(blocking=False):
                return
            try:
                if not (is_done := self._send_all(self._pool.timeout)):
                    sleep(_CHECK_INTERVAL)  # The other sender may end before it is done.
            except NSQError as error:
                self._report(error)
                is_done = False
                pause = _SHORTEST_PAUSE if is_outage(error) else min(2 * pause, _LONGEST_PAUSE)
                sleep(pause)
            finally:
                self._is_running.release()

    def _report(self, error: NSQError) -> None:
        """Log why messages stay in the file, unless that is the outage that has had its warning."""
        template = "the messages in %s cannot be sent: %s"
        if isinstance(error, SpoolError):
            self._log.error(template, self._file.path, error)
        elif not (is_outage(error) or self._outage or self._pool.is_closed):
            self._log.warning(template, self._file.path, error)

    def _send_all(self, connect_timeout: float) -> bool:
        """Send until the file is empty. Return False if another client is sending it."""
        tombstoned: dict[str, NSQError] = {}
        earlier_failure, has_sent = self._failure, False
        try:
            # A process that adds a row finds the lock taken, and leaves the row to this loop.
            while self._outage or self._file.has_work(self._passed_over(tombstoned)):
                self._pool.release(self._pool.lease(Call(connect_timeout), monotonic()))
                with hosts.holding(self._sending):
                    if self._failure and self._failure is not earlier_failure:
                        raise copy.copy(self._failure)  # Another thread has just tried.
                    if not self._take_step(tombstoned):
                        self._outage = None
                        return not self._file.has_work(self._passed_over(tombstoned))
                has_sent = True
            if has_sent:
                self._file.shrink()
            with hosts.holding(self._sending):
                self._settle(may_leave=0)
        except SpoolError:
            self._outage = None  # The file must not keep messages from a node that may be back.
            raise
        for error in tombstoned.values():
            raise error
        return True

    def _send_or_wait(self) -> None:
        """Return once the file is empty, whichever client sends it."""
        touched_at, deadline = None, monotonic() + self._pool.timeout + _CHECK_INTERVAL
        while not self._send_all(self._pool.timeout):
            if (latest := self._send_lock.touched_at()) != touched_at:
                touched_at, deadline = latest, monotonic() + self._pool.timeout + _CHECK_INTERVAL
            if monotonic() > deadline:
                raise SpoolError(f"spool {self._file.path}: another sender is making no progress")
            sleep(_POLL)

    def _take_step(self, tombstoned: dict[str, NSQError]) -> bool:
        """Send the oldest rows and record the outcome. Return False if the lock is taken."""
        try:
            self._settle()
            if not self._send_lock.acquire():
                return False
            try:
                if rows := self._file.oldest(self._passed_over(tombstoned)):
                    self._send(rows, tombstoned)
                else:
                    self._outage = None
                    self._file.salvage()
            finally:
                self._send_lock.release()
        except NSQError as error:
            self._failure = copy.copy(error)
            raise
        return True

    def _passed_over(self, tombstoned: dict[str, NSQError]) -> list[str | int]:
        return [*tombstoned, *(each.stored.key for each in self._unsettled[:_MOST_UNSETTLED])]

    def _settle(self, may_leave: int = _MOST_UNSETTLED) -> None:
        """Record what has been sent. Until that succeeds, those rows are not sent again."""
        self._unsettled = self._file.settle(self._unsettled)
        if len(self._unsettled) > may_leave:
            raise SpoolError(
                f"spool {self._file.path}: its disk is full, so it could not record what was sent"
            )

    def _count_confirmed(self, topic: str, count: int, outcome: Address | NSQError) -> None:
        if isinstance(outcome, Address):
            self._sent += count
            if self._on_outcome:
                self._on_outcome(topic, count, outcome)

    def _send(self, rows: list[Stored], tombstoned: dict[str, NSQError]) -> None:
        now = time.time()
        unpacked = [(stored, max(stored.row.due - now, 0), stored.row.bodies()) for stored in rows]
        routes: dict[tuple[str, float], list[bytes]] = defaultdict(list)
        for stored, delay, bodies in unpacked:
            routes[stored.row.topic, delay] += bodies or ()
        batcher = Batcher(
            self._pool, on_outcome=self._count_confirmed, on_wait=self._send_lock.touch
        )
        for (topic, delay), bodies in routes.items():
            batcher.send(topic, delay, bodies)
        batcher.drain()

        outcomes = [*_outcomes(unpacked, batcher.failures)]
        self._unsettled += outcomes
        if outcomes:
            self._outage = None
        refused: Counter[tuple[str, str]] = Counter()
        for outcome in outcomes:
            for reason, row in outcome.refused:
                refused[row.topic, reason] += row.count
        self._settle()
        for (topic, reason), count in refused.items():
            self._log.error(
                "set aside %d message(s) for %r in %s: %s", count, topic, self._file.path, reason
            )
        for batch, error, is_refusal in batcher.failures:
            if is_tombstone(error):
                tombstoned[batch.topic] = error
            elif not is_refusal:
                raise error


def _outcomes(
    rows: Sequence[tuple[Stored, float, list[bytes] | None]], failures: Sequence[Failure]
) -> Iterator[Outcome]:
    """Yield what is left of each row that has changed. Each row comes with its delay and bodies."""
    # Each failed message has the reason why it was refused, or None if it must keep waiting.
    failed: dict[tuple[str, float, bytes], list[str | None]] = defaultdict(list)
    for batch, error, is_refusal in failures:
        for index, body in enumerate(batch.bodies):
            reason = str(error) if is_refusal else None
            failed[batch.topic, batch.delay_at(index), body].append(reason)
    for stored, delay, bodies_or_none in rows:
        if bodies_or_none is None:
            yield Outcome(stored, None, [("its record in the spool is damaged", stored.row)])
            continue
        topic, due = stored.row.topic, stored.row.due
        left: dict[str | None, list[bytes]] = defaultdict(list)
        for body in bodies_or_none if failed else ():
            if reasons := failed.get((topic, delay, body)):
                left[reasons.pop()].append(body)
        if len(unsent := left.pop(None, [])) < len(bodies_or_none):
            refused = [(str(reason), Row.of(topic, due, each)) for reason, each in left.items()]
            yield Outcome(stored, Row.of(topic, due, unsent) if unsent else None, refused)
