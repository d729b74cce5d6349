"""What a worker process of ``run(processes=...)`` does, and what it and its parent exchange.

The parent sends a ``Setup``, and the process answers with None once it has loaded the handler, or
else with a traceback. Then the parent sends one ``Job`` at a time, and gets a ``Report`` for each
call that the handler makes on its message, and a last one when the handler ends.
"""

from __future__ import annotations

import _thread
import io
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing import spawn
from typing import Any, NamedTuple

from simplensq._consumer.acks import Held
from simplensq._runtime import checks
from simplensq._workers import forks, signals
from simplensq._workers.calls import Handler, free_locals
from simplensq._workers.detached import Call, detach
from simplensq._workers.pipe import Pipe
from simplensq.errors import Reject
from simplensq.message import Message

is_importing_main = False
"""This is a worker process, and it is running the top level of the program's main script."""


class Setup(NamedTuple):
    """The functions stay pickled, because unpickling one imports its module."""

    preparation: dict[str, Any]
    """What ``multiprocessing`` gives a spawned process: the main script, ``sys.argv`` and more."""
    initializer: bytes
    handler: bytes


class Job(NamedTuple):
    id: str
    body: bytes
    attempts: int
    timestamp: float
    span: dict[str, str]
    """The context of the parent's span for this message. It is empty if there is none."""


class PackedError(NamedTuple):
    """An exception on its way to the parent. Not every exception survives pickling."""

    pickled: bytes
    type: str
    text: str
    traceback: str
    is_reject: bool

    @classmethod
    def of(cls, error: BaseException) -> PackedError:
        """Keep as much as possible. An exception here would be taken for a crash."""
        pickled, text, trace = b"", "", "(its traceback could not be formatted)"
        with suppress(Exception):
            pickled = pickle.dumps(error)
        with suppress(Exception):
            text = str(error)
            trace = "".join(traceback.format_exception(error))
        return cls(pickled, type(error).__name__, text, trace, isinstance(error, Reject))

    def unpack(self) -> BaseException:
        """Return the exception or, failing that, one with the same name and text."""
        substitute = type(self.type, (Reject if self.is_reject else Exception,), {})
        error: BaseException = substitute(self.text)
        with suppress(Exception):
            if str(original := pickle.loads(self.pickled)) == self.text:
                error = original
        error.__cause__ = ChildProcessError(f"in the worker process:\n{self.traceback.rstrip()}")
        return error


class Report(NamedTuple):
    """Like a ``Job``, it travels as a plain tuple, which is quicker to pickle."""

    id: str
    call: Call | None
    """It is None if the handler has ended."""
    error: PackedError | None
    returned_false: bool = False


def main(descriptor: int) -> None:
    """Load the handler, and run it on each message until the parent closes the pipe."""
    if sys.platform == "win32":
        sock = socket.fromshare(os.read(0, io.DEFAULT_BUFFER_SIZE))
    else:
        sock = socket.socket(fileno=descriptor)
        os.register_at_fork(after_in_child=sock.close)
    sock.setblocking(True)
    sock.set_inheritable(False)
    _die_with_parent()
    with suppress(EOFError, ConnectionError), closing(Pipe(sock)) as pipe:
        setup = pipe.receive()
        try:
            handler = forks.call(_load, setup)
        except BaseException:
            pipe.send(traceback.format_exc())
            return
        pipe.send(None)
        while True:
            _run(pipe, handler, Job(*pipe.receive()))


def _load(setup: Setup) -> Handler:
    global is_importing_main
    signals.leave_to_parent()
    is_importing_main = True
    spawn.prepare(setup.preparation)
    is_importing_main = False
    signals.leave_to_parent()  # The script may have installed handlers that are for the parent.
    if (initializer := pickle.loads(setup.initializer)) is not None:
        checks.has_run("the initializer", initializer())
    handler: Handler = pickle.loads(setup.handler)
    return handler


def _run(pipe: Pipe, handler: Handler, job: Job) -> None:
    lock, generation, is_open = threading.RLock(), forks.generation, True

    def forward(call: Call) -> None:
        """Pass on calls up to the first acknowledgement, while the handler is running."""
        nonlocal is_open
        if forks.generation == generation:
            with lock:
                if is_open:
                    is_open, error = call.method == "touch", Held.from_parent[job.id].error
                    pipe.send((job.id, call, None if error is None else PackedError.of(error)))

    message = Held.from_parent[job.id] = Message((job.id, job.body))
    detach(message, job.attempts, job.timestamp, forward)
    call_handler: Callable[[], object] = partial(forks.call, handler, message)
    if job.span:
        from simplensq._telemetry import call_in_span

        call_handler = partial(call_in_span, job.span, call_handler)
    result = failure = None
    try:
        if (result := call_handler()) is not None:
            checks.has_run("the handler", result)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        failure = PackedError.of(error)
        free_locals(error)
    forks.flush_output()  # A later message may kill the process, with this output unwritten.
    with lock:
        is_open, message.error = False, None
        del Held.from_parent[job.id]
        pipe.send((job.id, None, failure, result is False))


def _die_with_parent() -> None:
    """End this process and its group when the parent's end of standard input is closed."""
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal. A thread cannot while a handler hangs with the GIL held.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            wait()  # The parent may have gone already.
    else:
        _thread.start_new_thread(wait, ())
