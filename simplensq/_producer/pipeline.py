"""Publishing without waiting for each confirmation.

The caller only fills a buffer. A thread that lives while there is work does all the I/O, so
messages go out when the caller has stopped calling, and Ctrl-C cannot strike in mid-exchange.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from simplensq._producer.arguments import Body, check_body, check_topic
from simplensq._producer.batcher import Batcher, unconfirmed_error
from simplensq._runtime import checks, hooks, hosts, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq.errors import PublishError

_LINGER = 0.005  # Seconds to wait for more messages before sending a batch.
_BUFFER_SIZE = 1 << 20  # Bytes at which the caller waits for them to be written.
_OVERHEAD = 40  # What a buffered message costs besides its body.

if TYPE_CHECKING:
    from datetime import timedelta


class _Request(NamedTuple):
    flush: bool
    done: SimpleQueue[None]


class Pipeline:
    """Publishes in batches, and waits for confirmation only when asked to.

    Made by :meth:`Client.pipeline`. Threads may share it; a failure is then raised in whichever
    of them calls next.
    """

    def __init__(self, make_batcher: Callable[[], Batcher]) -> None:
        self._make_batcher = make_batcher
        self.after_fork()
        hooks.reset_after_fork(self)
        hooks.close_at_exit(self)

    def after_fork(self) -> None:
        """:meta private:"""
        # Callers only append to these, and the thread only removes from their fronts.
        self._buffer: list[tuple[str, float, bytes]] = []
        self._bulk: list[bytes] = []  # For publish_many, whose bodies all have one topic and delay.
        self._bulk_route: tuple[str, float] = ("", 0)
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._size = 0
        self._running = False
        self._worker: int | None = None  # The thread that holds ``_sending``.
        self._next_thread: tasks.Task | None = None
        self._sending = threading.Lock()  # Held by the thread that is using the batcher.
        self._batcher = self._make_batcher()
        self._failures: list[PublishError] = []  # Kept until raised: a flush can be interrupted.

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.flush()
        except PublishError as failure:
            if kind is None or issubclass(kind, Exception):
                raise
            log.error("while leaving on %s: %s", kind.__name__, failure)

    def __del__(self) -> None:
        if (batcher := vars(self).get("_batcher")) and batcher.cause:
            log.error("a pipeline was dropped without a flush: %s", batcher.take_error())

    @property
    def confirmed(self) -> int:
        """How many of this pipeline's messages nsqd has confirmed, or the spool has taken."""
        return self._batcher.confirmed

    def publish(self, topic: str, body: Body, *, delay: float | timedelta = 0) -> None:
        """Take a message, which goes out within 50 ms.

        If an earlier message has failed, this one is still taken, and then :meth:`flush` is
        called to raise the :class:`PublishError`.
        """
        hooks.check_fork()
        self._buffer.append(
            (check_topic(topic), checks.delay("delay", delay), body := check_body(body))
        )
        self._size += len(body) + _OVERHEAD
        if self._size >= _BUFFER_SIZE or self._batcher.cause or not self._running:
            self._hand_over(self._size >= _BUFFER_SIZE)

    def flush(self) -> None:
        """Wait until every message taken is confirmed, or raise :class:`PublishError`.

        A failure is raised once, and the pipeline can be used again afterwards.
        """
        hooks.check_fork()
        # In the order that a message moves, so that none slips between two of the checks.
        if self._buffer or self._bulk or self._sending.locked() or self._batcher.cause:
            self._request(flush=True)
        if failures := self._failures[:]:
            last, count = failures[-1], len(failures)
            unconfirmed = [pair for failure in failures for pair in failure.unconfirmed]
            # These lines make no call, so no interrupt can come between them.
            if self._failures[:count] == failures:
                last.unconfirmed = unconfirmed
                del self._failures[:count]
            raise last

    def close(self) -> None:
        """Call :meth:`flush`. A pipeline holds nothing else that needs closing."""
        self.flush()

    def _publish_all(self, topic: str, delay: float, bodies: Iterable[Body]) -> None:
        """Do what ``publish`` does for each body, on a pipeline that has no other use."""
        self._bulk_route = topic, delay
        buffer, batcher, size = self._bulk, self._batcher, 0
        for body in bodies:
            if type(body) is not bytes or not body:
                try:
                    body = check_body(body)
                except (TypeError, ValueError) as error:
                    self.flush()
                    if not batcher.confirmed:
                        raise
                    raise unconfirmed_error(error, batcher.confirmed, [(topic, body)]) from error  # type: ignore[list-item]
            buffer.append(body)
            size += len(body) + _OVERHEAD
            if size >= _BUFFER_SIZE or batcher.cause or not self._running:
                self._hand_over(size >= _BUFFER_SIZE)
                size = 0

    def _hand_over(self, full: bool) -> None:
        if self._batcher.cause:
            self.flush()
        elif full:
            self._request(flush=False)
        else:
            self._start()

    def _request(self, flush: bool) -> None:
        if self._worker == threading.get_ident():
            return  # A log handler is publishing on the pipeline's own thread.
        request = _Request(flush, SimpleQueue())
        self._requests.put(request)
        if not self._start():
            self._work()
        tasks.wait_for(request.done)

    def _start(self) -> bool:
        """See that a thread will look at the work, and return False if there can be none.

        A spare thread only waits its turn and ends.
        """
        if not self._running:
            task = self._next_thread
            if task is None or not task.is_alive():
                task = self._next_thread = tasks.Task("pipeline", self._work)
            try:
                task.start()
            except RuntimeError:
                return False
        return True

    def _work(self) -> None:
        with hosts.holding(self._sending):
            self._running, self._next_thread, self._worker = True, None, threading.get_ident()
            while True:
                try:
                    request = tasks.wait_for(self._requests, monotonic() + _LINGER)
                except Empty:
                    request = None
                self._serve(request)
                if (request is None or request.flush) and self._stop_if_idle():
                    self._worker = None
                    return

    def _serve(self, request: _Request | None) -> None:
        failure = None
        try:
            for topic, delay, bodies in self._take():
                self._batcher.send(topic, delay, bodies)
            if request is None or request.flush:
                self._batcher.drain()
            if request and request.flush:
                failure = self._batcher.take_error()
        except BaseException as error:  # Out of memory, or an exit in a log handler.
            failure = PublishError(f"the pipeline lost track of messages: {error!r}")
            failure.confirmed, failure.__cause__ = self.confirmed, error
        if failure:
            self._failures.append(failure)
        if request:
            request.done.put(None)

    def _take(self) -> list[tuple[str, float | list[float], list[bytes]]]:
        """Return the buffered messages of each topic: those with no delay, and those with one."""
        self._size = 0
        messages, bulk = self._buffer[:], self._bulk[:]
        del self._buffer[: len(messages)], self._bulk[: len(bulk)]
        groups: dict[tuple[str, bool], tuple[list[float], list[bytes]]]
        groups = defaultdict(lambda: ([], []))
        for topic, delay, body in messages:
            delays, bodies = groups[topic, not delay]
            bodies.append(body)
            if delay:
                delays.append(delay)
        return [(*self._bulk_route, bulk), *((key[0], *group) for key, group in groups.items())]

    def _stop_if_idle(self) -> bool:
        self._running = False  # This comes first, so that any new work starts a thread.
        self._running = bool(self._buffer or self._bulk) or not self._requests.empty()
        return not self._running
