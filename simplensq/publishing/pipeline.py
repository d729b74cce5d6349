"""Publishing without the wait.

The caller only fills a buffer. A thread that lives while there is work does all the I/O, so
messages go out when the caller has stopped calling, and Ctrl-C cannot strike in mid-exchange.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from simplensq import process, threads
from simplensq.errors import PublishError
from simplensq.logs import log
from simplensq.publishing.arguments import Body, check_body, check_delay, check_topic
from simplensq.publishing.pool import Pool
from simplensq.publishing.sender import Sender, unconfirmed_error

_LINGER = 0.005  # Seconds that a message waits for company.
_BUFFER_SIZE = 1 << 20  # Bytes at which the caller waits for them to be written.
_OVERHEAD = 40  # What a buffered message costs besides its body.

_Route = tuple[str, float]  # A topic and a delay.


class _Order(NamedTuple):
    flush: bool
    done: SimpleQueue[None]


class Pipeline:
    """Publishes in batches, and waits for confirmation only when asked to.

    Made by :meth:`Client.pipeline`. Threads may share it; a failure is then raised in whichever
    of them calls next.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.after_fork()
        process.reset_after_fork(self)
        process.close_at_exit(self)

    def after_fork(self) -> None:
        """:meta private:"""
        # Callers only append to these, and the thread only removes from their fronts.
        self._buffer: list[tuple[_Route, bytes]] = []
        self._bulk: list[bytes] = []  # For publish_many, whose bodies all have one route.
        self._bulk_route: _Route = ("", 0)
        self._orders: SimpleQueue[_Order] = SimpleQueue()
        self._size = 0
        self._running = False
        self._next_thread: threads.Task | None = None
        self._sending = threading.Lock()  # Held by the thread that is using the sender.
        self._sender = Sender(self._pool)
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
        if (sender := vars(self).get("_sender")) and sender.cause:
            log.error("a pipeline was dropped without a flush: %s", sender.take_error())

    @property
    def confirmed(self) -> int:
        """How many of this pipeline's messages nsqd has confirmed so far."""
        return self._sender.confirmed

    def publish(self, topic: str, body: Body, *, delay: float = 0) -> None:
        """Take a message, which goes out within 50 ms.

        If an earlier message has failed, this one is still taken, and then :meth:`flush` is
        called to raise the :class:`PublishError`.
        """
        route, body = (check_topic(topic), check_delay(delay)), check_body(body)
        self._buffer.append((route, body))
        self._size += len(body) + _OVERHEAD
        if self._size >= _BUFFER_SIZE or self._sender.cause or not self._running:
            self._attend(self._size >= _BUFFER_SIZE)

    def flush(self) -> None:
        """Wait until every message taken is confirmed, or raise :class:`PublishError`.

        A failure is raised once, and the pipeline can be used again afterwards.
        """
        # In the order that a message moves, so that none slips between two of the checks.
        if self._buffer or self._bulk or self._sending.locked() or self._sender.cause:
            self._order(flush=True)
        if failures := self._failures[:]:
            last, count = failures[-1], len(failures)
            unconfirmed = [pair for failure in failures for pair in failure.unconfirmed]
            # No call from here on, so no interrupt and no other thread.
            if self._failures[:count] == failures:
                last.unconfirmed = unconfirmed
                del self._failures[:count]
            raise last

    close = flush

    def _publish_all(self, topic: str, delay: float, bodies: Iterable[Body]) -> None:
        """Do what ``publish`` does for each body, on a pipeline that has no other use."""
        self._bulk_route = topic, delay
        buffer, sender, size = self._bulk, self._sender, 0
        for body in bodies:
            if type(body) is not bytes or not body:
                try:
                    body = check_body(body)
                except (TypeError, ValueError) as error:
                    self.flush()
                    if not sender.confirmed:
                        raise
                    raise unconfirmed_error(error, sender.confirmed, [(topic, body)]) from error  # type: ignore[list-item]
            buffer.append(body)
            size += len(body) + _OVERHEAD
            if size >= _BUFFER_SIZE or sender.cause or not self._running:
                self._attend(size >= _BUFFER_SIZE)
                size = 0

    def _attend(self, full: bool) -> None:
        if self._sender.cause:
            self.flush()
        elif full:
            self._order(flush=False)
        else:
            self._start()

    def _order(self, flush: bool) -> None:
        order = _Order(flush, SimpleQueue())
        self._orders.put(order)
        self._start()
        threads.wait_for(order.done)

    def _start(self) -> None:
        """See that a thread will look at the work. A spare one only waits its turn and ends."""
        if not self._running:
            task = self._next_thread
            if task is None or not task.is_alive():
                task = self._next_thread = threads.Task("pipeline", self._work)
            task.start()

    def _work(self) -> None:
        with self._sending:
            self._running, self._next_thread = True, None
            while True:
                try:
                    order = self._orders.get(timeout=_LINGER)
                except Empty:
                    order = None
                self._serve(order)
                if (order is None or order.flush) and self._retire():
                    return

    def _serve(self, order: _Order | None) -> None:
        failure = None
        try:
            for (topic, delay), bodies in self._take().items():
                self._sender.send(topic, delay, bodies)
            if order is None or order.flush:
                self._sender.drain()
            if order and order.flush:
                failure = self._sender.take_error()
        except Exception as error:  # Out of memory or of threads. The caller must not hang.
            failure = PublishError(f"the pipeline lost track of messages: {error!r}")
            failure.confirmed, failure.__cause__ = self.confirmed, error
        if failure:
            self._failures.append(failure)
        if order:
            order.done.put(None)

    def _take(self) -> dict[_Route, list[bytes]]:
        self._size = 0
        pairs, bulk = self._buffer[:], self._bulk[:]
        del self._buffer[: len(pairs)], self._bulk[: len(bulk)]
        routes = defaultdict(list, {self._bulk_route: bulk})
        for route, body in pairs:
            routes[route].append(body)
        return routes

    def _retire(self) -> bool:
        self._running = False  # First, so that whoever adds work next starts a thread.
        self._running = bool(self._buffer or self._bulk) or not self._orders.empty()
        return not self._running
