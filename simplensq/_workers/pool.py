"""Running a handler in worker processes, while the parent keeps the connections.

Each worker process has a pipe of its own, one thread of the parent, and one message at a time. So
a process that dies or is killed fails exactly one message, and leaves no lock or queue damaged.
The pool libraries share one queue among their processes, and can promise neither.

::

    DEAD -> STARTING -> READY <-> BUSY        Each of the three can also lead to DEAD.

Only a ready worker takes a message. Every wait looks at its deadline, at the process and at the
reasons to stop several times a second.
"""

from __future__ import annotations

import enum
import math
import pickle
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from multiprocessing import spawn
from queue import Empty, SimpleQueue

from simplensq._consumer.buffer import Reader
from simplensq._consumer.consumer import Consumer
from simplensq._consumer.loops import Loops
from simplensq._consumer.observer import Observer
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._workers import child
from simplensq._workers.calls import Caller, Handler
from simplensq._workers.child import Report, Setup
from simplensq._workers.process import CHECK_INTERVAL, Process
from simplensq.backoff import Backoff
from simplensq.message import Message

_EXIT_TIMEOUT = 10.0  # Seconds that a worker process gets for its exit hooks.
_FIRST_START_LIMIT = 300.0  # Seconds, while nothing says yet how long a start takes.
_START_LIMIT_FACTOR = 5  # A later start may take so many times as long as the slowest so far.
_LEAST_START_LIMIT = 20.0  # A busy machine can make a quick start take this long.
# A start that is cut off gives the next one twice as long. That is bounded, because one that hangs
# through an outage must not be waited for long after it.
_MOST_DOUBLINGS = 4
_RESTART = Backoff(initial=0.5, maximum=10)

# Linux resets a pipe only if the other side has left data unread. Others may after any crash.
_JOB_NOT_READ = ConnectionError if sys.platform == "linux" else BrokenPipeError


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    BUSY = enum.auto()
    DEAD = enum.auto()


class Pool:
    """What the workers of one run share."""

    def __init__(
        self,
        consumer: Consumer,
        loops: Loops,
        handler: Handler,
        initializer: Callable[[], object] | None,
        count: int,
        time_limit: float | None,
    ) -> None:
        self.consumer = consumer
        self.loops = loops
        self.setup = Setup(
            _preparation(), _pickle("initializer", initializer), _pickle("handler", handler)
        )
        self.time_limit = time_limit or math.inf
        self.start_limit: float | None = None
        """The seconds that a start may take. It is None until the handler has loaded once."""
        self.is_cancelled = self.is_closed = self.has_loop_ended = False
        self.workers = [Worker(self) for _ in range(count)]
        self._lock = threading.RLock()
        hooks.close_at_exit(self)

    @property
    def is_ending(self) -> bool:
        """No more processes are needed."""
        return self.is_cancelled or self.has_loop_ended or self.consumer.is_stopped

    def report_state(self) -> None:
        """Tell the subscription whether it is stalled for lack of a process."""
        with self._lock:
            can_work = any(each.state in (State.READY, State.BUSY) for each in self.workers)
            self.consumer.lacks_workers = not (can_work or self.is_ending)

    def cancel(self) -> None:
        """Have each worker end after its present message."""
        self.is_cancelled = True

    def close(self) -> None:
        """Kill the processes that are left. Any thread may call this."""
        self.is_cancelled = self.is_closed = True
        for worker in self.workers:
            worker.kill()
        self.workers = []  # They refer to the pool, which keeps the subscription open.
        self.consumer.lacks_workers = False


class Worker:
    """The parent's side of one worker process, and of those that replace it.

    Only ``kill`` is for other threads than its own.
    """

    def __init__(self, pool: Pool) -> None:
        self.state = State.DEAD
        self._pool = pool
        self._process: Process | None = None
        self._began_at = 0.0  # When it has last begun to start, or to handle a message.
        self._failed_starts = self._slow_starts = 0
        self._wakes: SimpleQueue[None] = SimpleQueue()

    def work(self, caller: Caller) -> None:
        try:
            with closing(self._messages()) as messages:
                caller.handle_each(messages, self._pool.consumer.observer.wrap(self._run_handler))
        finally:
            self._end_process(_EXIT_TIMEOUT)

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def _messages(self) -> Generator[Message, None, None]:
        """Yield each message only when there is a ready process for it."""
        pool = self._pool
        loop = pool.loops.messages(Reader(), self._wakes.put)
        try:
            while not pool.is_cancelled:
                if self._process is None:
                    if pool.is_ending:
                        return
                    if not self._start():
                        # The subscription should not keep messages for it, or wait for it.
                        loop.close()
                        loop = pool.loops.messages(Reader(), self._wakes.put)
                        self._back_off()
                elif self._process.has_exited():
                    how = self._end_process(0)
                    pool.consumer.acks.log.warning("an idle worker process %s", how)
                elif (message := next(loop)) is None:
                    self._sleep()
                else:
                    yield message
        except StopIteration:
            pool.has_loop_ended = True
        finally:
            loop.close()

    def _start(self) -> bool:
        """Try once to get a process that has loaded the handler. Raise if none ever has."""
        pool = self._pool
        self.state, self._began_at = State.STARTING, monotonic()
        pool.report_state()
        try:
            self._load()
        except (ChildProcessError, TimeoutError) as error:
            self._end_process(0)
            if pool.is_ending:
                return False
            if pool.start_limit is None and isinstance(error, ChildProcessError):
                raise
            self._failed_starts += 1
            self._slow_starts += isinstance(error, TimeoutError)
            pool.consumer.acks.log.error("another worker process will be tried, as %s", error)
            return False
        limit = _START_LIMIT_FACTOR * (monotonic() - self._began_at)
        pool.start_limit = max(limit, pool.start_limit or _LEAST_START_LIMIT)
        self.state, self._failed_starts, self._slow_starts = State.READY, 0, 0
        pool.report_state()
        return True

    def _load(self) -> None:
        try:
            self._process = process = Process(self._check_deadline)
        except OSError as error:
            raise ChildProcessError(f"a worker process could not be created: {error}") from error
        try:
            process.pipe.send(self._pool.setup)
            trace = process.pipe.receive()
        except (EOFError, ConnectionError):
            how = self._end_process(_EXIT_TIMEOUT)
            raise ChildProcessError(f"a worker process {how} while it was starting") from None
        if trace:
            raise ChildProcessError(f"a worker process could not start:\n{trace.rstrip()}")

    def _back_off(self) -> None:
        until = monotonic() + _RESTART.delay(self._failed_starts)
        while monotonic() < until and not self._pool.is_ending:
            self._sleep()

    def _sleep(self) -> None:
        with suppress(Empty):
            tasks.wait_for(self._wakes, monotonic() + CHECK_INTERVAL)

    def _run_handler(self, message: Message) -> object:
        """Return or raise as the handler does in the worker process."""
        self.state, self._began_at = State.BUSY, monotonic()
        origin, key = message._arrival, message.id
        job = *message, origin.attempts(key), origin.timestamp(key), self._describe_span()
        try:
            assert self._process
            pipe = self._process.pipe
            pipe.send(job)
            while (report := Report(*pipe.receive())).call or report.id != key:
                if report.id == key:
                    self._repeat_call(message, report)
        except TimeoutError:
            self._end_process(0)
            raise
        except (EOFError, ConnectionError) as error:
            how = self._end_process(_EXIT_TIMEOUT)
            if isinstance(error, _JOB_NOT_READ) or self._pool.is_closed:
                message._release()  # It has not caused the end of the process.
                return None
            raise ChildProcessError(f"the worker process {how}") from None
        self.state = State.READY
        if report.error:
            raise report.error.unpack()
        return False if report.returned_false else None

    def _repeat_call(self, message: Message, report: Report) -> None:
        assert report.call
        method, arguments = report.call
        message.error = report.error.unpack() if report.error else None
        getattr(message, method)(**({"reason": message.error} if method == "reject" else arguments))
        if method == "touch":  # A handler that keeps touching never lets the pipe fall silent.
            self._check_deadline()

    def _describe_span(self) -> dict[str, str]:
        if type(self._pool.consumer.observer) is Observer:
            return {}
        from simplensq._telemetry import describe_span

        return describe_span()

    def _check_deadline(self) -> None:
        """Raise ``TimeoutError`` if the process is not to be waited for any longer."""
        pool, waited = self._pool, monotonic() - self._began_at
        if self.state is State.BUSY and waited >= pool.time_limit:
            raise TimeoutError(f"the handler was killed at its time_limit of {pool.time_limit:g} s")
        if self.state is State.STARTING:
            factor = 2 ** min(self._slow_starts, _MOST_DOUBLINGS)
            if waited >= factor * (pool.start_limit or _FIRST_START_LIMIT) or pool.is_ending:
                raise TimeoutError(f"a worker process had not started after {waited:.0f} s")

    def _end_process(self, grace: float) -> str:
        """Give the process ``grace`` seconds to exit by itself, and say how it has ended."""
        self.state = State.DEAD
        self._pool.report_state()
        how = self._process.end(grace) if self._process else ""
        self._process = None
        return how


def _preparation() -> dict[str, object]:
    if child.is_importing_main:
        raise RuntimeError(
            "the main script starts worker processes when it is imported, and each of them "
            "imports it; start the work under `if __name__ == '__main__':`"
        )
    if getattr(sys, "frozen", False):
        raise RuntimeError("processes needs a Python interpreter, and this program is frozen")
    preparation = spawn.get_preparation_data("simplensq worker")
    return preparation | {"authkey": bytes(preparation["authkey"])}  # It refuses to be pickled.


def _pickle(name: str, function: object) -> bytes:
    try:
        return pickle.dumps(function)
    except Exception as error:
        raise TypeError(
            f"the {name} cannot go to a worker process ({error}); define it at the top level of "
            "a module, and give it only arguments that can be pickled"
        ) from None
