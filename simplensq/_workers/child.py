"""What a worker process of ``run(processes=...)`` does, and what it sends to its parent."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from simplensq._consumer.acks import Held
from simplensq._runtime import checks
from simplensq._workers.detached import Call, detach
from simplensq._workers.threads import Handler
from simplensq.errors import Reject
from simplensq.message import Message

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Failure(NamedTuple):
    """An exception on its way to the parent. Not every exception survives pickling."""

    pickled: bytes
    type: str
    text: str
    traceback: str
    is_reject: bool

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Keep as much as possible. An exception here would be taken for a crash."""
        pickled, text, trace = b"", "", "(its traceback could not be formatted)"
        with suppress(Exception):
            pickled = pickle.dumps(error)
        with suppress(Exception):
            text = str(error)
            trace = "".join(traceback.format_exception(error))
        return cls(pickled, type(error).__name__, text, trace, isinstance(error, Reject))

    def exception(self) -> BaseException:
        """Return the exception or, failing that, one with the same name and text."""
        substitute = type(self.type, (Reject if self.is_reject else Exception,), {})
        error: BaseException = substitute(self.text)
        with suppress(Exception):
            if str(original := pickle.loads(self.pickled)) == self.text:
                error = original
        error.__cause__ = ChildProcessError(f"in the worker process:\n{self.traceback.rstrip()}")
        return error


class Report(NamedTuple):
    """What a worker process sends: a call that the handler has made, or else its outcome."""

    call: Call | None = None
    failure: Failure | None = None


def serve(pipe: Connection) -> None:
    """Load the handler, and run it on each message until the parent closes the pipe."""
    _leave_signals_to_parent()
    _die_with_parent()
    with suppress(EOFError, ConnectionError), pipe:
        pickled = pipe.recv_bytes()
        try:
            handler = pickle.loads(pickled)
        except Exception as error:
            _send(pipe, None, error)
            return
        _send(pipe, None, None)
        while True:
            _run(pipe, handler, *pickle.loads(pipe.recv_bytes()))


def _run(
    pipe: Connection, handler: Handler, id: str, body: bytes, attempts: int, timestamp: float
) -> None:
    lock, held = threading.RLock(), Held.from_parent

    def forward(call: Call) -> None:
        with lock:  # A thread that calls too late must not acknowledge the next message.
            if (current := held.get(id)) and current._arrival is arrival:
                _send(pipe, call, current.error)

    message = held[id] = Message((id, body))
    detach(message, attempts, timestamp, forward)
    arrival, failure = message._arrival, None
    try:
        if (result := handler(message)) is not None:
            checks.has_run("the handler", result)
        if sys.stdout:
            sys.stdout.flush()  # A later message may kill the process, with this output unwritten.
    except Exception as error:
        failure = error
    with lock:
        del held[id]
        _send(pipe, None, failure)


def _send(pipe: Connection, call: Call | None, error: BaseException | None) -> None:
    pipe.send_bytes(pickle.dumps((call, None if error is None else Failure.of(error))))


def _leave_signals_to_parent() -> None:
    """Go on working through Ctrl-C and SIGTERM. The parent decides when to stop."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # The handler's subprocesses would inherit SIG_IGN.
    if sys.platform != "win32":
        os.setsid()  # Those subprocesses get no Ctrl-C, and can be killed as one group.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if sys.platform == "linux":
        import fcntl

        # The thread cannot run while a handler hangs with the GIL held. So the kernel is asked
        # too: it sends SIGKILL to this group when the parent's end of the pipe is closed.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="simplensq parent watch", daemon=True).start()
