"""One call of ``Subscription.run`` or ``Subscription.start``."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Generic, TypeVar

from simplensq._consumer.buffer import Reader
from simplensq._consumer.consumer import Consumer
from simplensq._consumer.loops import Loops
from simplensq._runtime import checks, tasks
from simplensq._runtime.logs import log
from simplensq._workers import forks, signals
from simplensq._workers.calls import Caller, Handler
from simplensq._workers.threads import run_on_threads
from simplensq.message import Message

_T = TypeVar("_T")


class Run:
    """Making it checks the options, which :meth:`simplensq.Subscription.run` documents."""

    def __init__(
        self,
        consumer: Consumer,
        loops: Loops,
        handler: Handler,
        workers: int,
        processes: int | None,
        time_limit: float | None,
        initializer: Callable[[], object] | None,
    ) -> None:
        checks.function("handler", handler)
        checks.integer("workers", workers)
        if initializer is not None:
            checks.function("initializer", initializer)
        if time_limit is not None:
            checks.timeout("time_limit", time_limit)
            if processes is None:
                raise ValueError("time_limit needs processes, because a thread cannot be killed")
        self.consumer = consumer
        self._loops = loops
        self._handler = consumer.observer.wrap(handler)
        self._initializer = initializer
        self._threads = workers
        self._caller = Caller(consumer.acks.log)
        self._pool = None
        if processes is not None:
            if workers != 1:
                raise ValueError("give workers (threads) or processes, not both")
            from simplensq._workers.pool import Pool

            count = checks.integer("processes", processes)
            self._pool = Pool(consumer, loops, handler, initializer, count, time_limit)

    def work(self) -> None:
        """Return when the subscription's loop ends."""
        with signals.handling_sigterm(self.consumer.stop, self.consumer.close):
            if pool := self._pool:
                with closing(pool):
                    workers = [partial(each.work, self._caller) for each in pool.workers]
                    self._work_together(workers, pool.cancel)
            elif self._threads == 1:
                self._initialize()
                with closing(self._loops.messages(Reader())) as messages:
                    self._caller.handle_each(messages, self._handler)
            else:
                self._work_on_threads()

    def _work_on_threads(self) -> None:
        readers = [Reader() for _ in range(self._threads)]

        def work(reader: Reader) -> None:
            self._initialize()
            with closing(self._loops.messages(reader)) as loop:
                self._caller.handle_each(_until_cancelled(reader, loop), self._handler)

        def cancel() -> None:
            for reader in readers:
                reader.cancel()

        self._work_together([partial(work, reader) for reader in readers], cancel)

    def _work_together(
        self, workers: Sequence[Callable[[], None]], cancel: Callable[[], None]
    ) -> None:
        self.consumer.buffer.quorum = len(workers)
        try:
            run_on_threads(workers, cancel)
        finally:
            self.consumer.buffer.quorum = 1

    def _initialize(self) -> None:
        if self._initializer is not None:
            checks.has_run("the initializer", forks.call(self._initializer))


def _until_cancelled(reader: Reader, loop: Iterator[Message]) -> Iterator[Message]:
    """A loop notices that it is cancelled only when it waits, which it may not do for long."""
    while not reader.is_cancelled and (message := next(loop, None)) is not None:
        yield message


class BackgroundRun(Generic[_T]):
    """The context manager that ``start`` returns. The run begins at once."""

    def __init__(self, run: Run, subscription: _T) -> None:
        self._run = run
        self._subscription = subscription
        self._error: BaseException | None = None
        self._task = tasks.spawn("run", self._work)

    def __enter__(self) -> _T:
        return self._subscription

    def __exit__(self, *exception: object) -> None:
        with closing(self._run.consumer):
            self._run.consumer.stop()
            self._task.join()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def _work(self) -> None:
        try:
            self._run.work()
        except BaseException as error:
            self._error = error
            log.error("the worker for %s has ended", self._run.consumer.options, exc_info=error)
