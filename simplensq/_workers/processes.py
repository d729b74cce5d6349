"""Running a handler in worker processes, while the parent keeps the connections.

Each worker process has a pipe of its own, one thread of the parent, and one message at a time. So
a process that dies or is killed fails exactly one message, and leaves no lock or queue damaged.
The pool libraries share one queue among their processes, and can promise neither.

Processes are always spawned. A fork would copy the locks of the parent's running threads.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import resource_tracker

from simplensq._runtime import hooks
from simplensq._runtime.clock import monotonic
from simplensq._workers.child import STOP_SIGNALS, Failure, Report, serve
from simplensq._workers.detached import Call
from simplensq._workers.threads import Handler, Loop
from simplensq.message import Message

_CHECK_INTERVAL = 0.25  # A process that the handler has started can keep the pipe open.
_EXIT_TIMEOUT = 10.0  # Seconds that a worker process gets for its exit hooks.
_ADVICE = "define it at the top level of a module, and give it only arguments that can be pickled"

# multiprocessing collects the exit codes of all children whenever it starts one. A thread that
# asks for an exit code at that moment is told that the process is still running.
_process_table = threading.RLock()


@contextmanager
def start_workers(
    handler: Handler, count: int, time_limit: float | None
) -> Iterator[list[WorkerProcess]]:
    """Yield worker processes that have loaded the handler, and end them afterwards."""
    try:
        pickled = pickle.dumps(handler)
    except Exception as error:
        raise TypeError(f"the handler cannot go to a worker process ({error}); {_ADVICE}") from None
    with ExitStack() as stack:
        workers = [WorkerProcess(pickled, time_limit or math.inf) for _ in range(count)]
        for worker in workers:
            stack.enter_context(closing(worker)).start()
        for worker in workers:
            worker.load_handler()
        yield workers


class WorkerProcess:
    """The parent's side of one worker process, and of those that replace it."""

    def __init__(self, pickled_handler: bytes, time_limit: float) -> None:
        self._pickled_handler = pickled_handler
        self._time_limit = time_limit
        self._process: multiprocessing.process.BaseProcess | None = None
        self._parent_pid = os.getpid()
        self._is_closed = False
        hooks.close_at_exit(self)  # Otherwise multiprocessing would wait for it without end.

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        with _process_table, _stop_signals_blocked():
            self._raise_if_closed()
            self._pipe, child_end = context.Pipe()
            with child_end:
                child = context.Process(target=serve, args=(child_end,), name="simplensq worker")
                child.start()
                self._process = child

    def load_handler(self) -> None:
        try:
            self._pipe.send_bytes(self._pickled_handler)
            failure = self._receive(math.inf).failure
        except (EOFError, OSError):
            raise ChildProcessError(
                f"a worker process {self._describe_death()} while it was starting. It imports the "
                "main script, so start the work under `if __name__ == '__main__':`"
            ) from None
        if failure:
            reason = f"a worker process cannot load the handler ({failure.text})"
            raise TypeError(f"{reason}; {_ADVICE}") from failure.exception()

    def feed(self, messages: Loop) -> Loop:
        """Yield each message only when there is a live process for it."""
        try:
            for message in messages:
                try:
                    self._replace_if_dead()  # It may have been killed while it had no message.
                except BaseException:
                    message._release()
                    raise
                yield message
                self._replace_if_dead()
        finally:
            messages.close()
            self._stop()

    def run_handler(self, message: Message) -> None:
        """Return or raise as the handler does in the worker process."""
        arrival, deadline = message._arrival, monotonic() + self._time_limit
        job = *message, arrival.attempts(message.id), arrival.timestamp(message.id)
        try:
            self._pipe.send_bytes(pickle.dumps(job))
            while (report := self._receive(deadline)).call:
                _repeat_call(message, report.call, report.failure)
                if report.call.method == "touch" and monotonic() >= deadline:
                    raise TimeoutError
        except TimeoutError:
            self._kill()
            limit = f"{self._time_limit:g} s"
            raise TimeoutError(f"the handler was killed at its time_limit of {limit}") from None
        except (EOFError, OSError):
            raise ChildProcessError(f"the worker process {self._describe_death()}") from None
        if report.failure:
            raise report.failure.exception()

    def close(self) -> None:
        """Kill the process now, and start no other. Any thread may call this."""
        if os.getpid() == self._parent_pid:
            self._is_closed = True
            if self._is_alive():
                self._kill()

    def _receive(self, deadline: float) -> Report:
        while not self._pipe.poll(max(min(deadline - monotonic(), _CHECK_INTERVAL), 0)):
            if not self._is_alive():
                raise EOFError
            if monotonic() >= deadline:
                raise TimeoutError
        return Report(*pickle.loads(self._pipe.recv_bytes()))

    def _is_alive(self) -> bool:
        with _process_table:
            return self._process is not None and self._process.is_alive()

    def _replace_if_dead(self) -> None:
        if not self._is_alive():
            self._pipe.close()
            self.start()
            self.load_handler()

    def _stop(self) -> None:
        """Let the process exit by itself, and then kill what is left of its group."""
        self._pipe.close()
        if self._is_alive():
            deadline = monotonic() + _EXIT_TIMEOUT
            while self._is_alive() and monotonic() < deadline:
                time.sleep(0.005)  # ``join`` would also wait for the handler's subprocesses.
            self._kill()

    def _describe_death(self) -> str:
        self._stop()
        code = self._kill()
        self._raise_if_closed()
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def _kill(self) -> int:
        """End the process and those that it has started, and return its exit code."""
        child = self._process
        assert child
        if sys.platform != "win32" and child.pid:
            with suppress(OSError):  # The group is empty, or does not exist yet.
                os.killpg(child.pid, signal.SIGKILL)
        with _process_table:
            child.kill()
            child.join()
            return child.exitcode or 0

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise SystemExit  # As at any exit, the message is requeued and not counted as failed.


def _repeat_call(message: Message, call: Call, failure: Failure | None) -> None:
    message.error = failure.exception() if failure else None
    arguments = {"reason": message.error} if call.method == "reject" else call.arguments
    getattr(message, call.method)(**arguments)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that is started in this block gets no stop signal until it is ready for one."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it unblocks the same signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
