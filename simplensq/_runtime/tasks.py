"""Background threads that a user's thread can start and wait for while Ctrl-C may strike.

``Thread.start``, ``Event`` and ``Condition`` take locks in Python code, so an interrupt can leave
one locked for good; and before Python 3.13, an interrupted ``Thread.join`` marks a live thread as
ended. ``SimpleQueue`` is written in C and has no such gap. Python 3.14 has one even in
``with lock:``, which is why plain publishing and consuming take none for each message.
"""

from __future__ import annotations

import _thread
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from types import BuiltinFunctionType
from typing import TypeVar

from simplensq._runtime import hooks, hosts
from simplensq._runtime.clock import monotonic

_T = TypeVar("_T")
# A signal that comes just before a wait, or on another thread, is seen after this many seconds.
_LONGEST_WAIT = 0.25


def wait_for(queue: SimpleQueue[_T], deadline: float = math.inf) -> _T:
    """Return the next item, or raise ``Empty`` at the deadline."""
    if isinstance(queue.get, BuiltinFunctionType) and hosts.is_green():
        return hosts.poll(queue, deadline)
    while (left := deadline - monotonic()) > _LONGEST_WAIT:
        try:
            return queue.get(timeout=_LONGEST_WAIT)
        except Empty:
            continue
    return queue.get(timeout=max(left, 0))


class Task:
    """A call on a thread that does not hold up the interpreter's exit."""

    def __init__(self, name: str, target: Callable[..., object], *args: object) -> None:
        self._name = f"simplensq {name}"
        if hosts.is_in_log_handler():
            target = partial(hosts.call_for_log_handler, target)
        self._call: tuple[Callable[..., object], tuple[object, ...]] | None = target, args
        self._pid = os.getpid()
        self._started = False
        self._claim = threading.Lock()
        self._thread: threading.Thread | None = None
        self._ident: int | None = None
        self._ended: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        """Start the call, or raise ``RuntimeError`` if the process can have no more threads.

        A second call, as after an interrupt, does nothing.
        """
        if not self._started:
            if sys.is_finalizing():  # Before Python 3.12, the thread would start and never run.
                raise RuntimeError("can't create new thread at interpreter shutdown")
            hooks.hook_worker_exit()
            if threading.current_thread() is threading.main_thread():
                _thread.start_new_thread(self._launch_or_run, ())
            else:
                self._launch()
            self._started = True

    def is_alive(self) -> bool:
        return self._call is not None and self._pid == os.getpid()

    def is_current(self) -> bool:
        return self._ident == _thread.get_ident() and self._call is not None

    def join(self, timeout: float = math.inf) -> None:
        """Wait for its end, unless this is the task's own thread."""
        if self.is_current():
            return
        deadline = monotonic() + timeout
        while self.is_alive() and (now := monotonic()) < deadline:
            with suppress(Empty):
                self._ended.put(wait_for(self._ended, min(deadline, now + _LONGEST_WAIT)))
        if self._call is None and self._thread and self._thread.is_alive():
            self._thread.join(_LONGEST_WAIT)  # It is on its last few instructions.

    def _launch(self) -> None:
        if self._claim.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                self._claim.release()
                raise

    def _launch_or_run(self) -> None:
        """Start a named thread. If there is no room for one, make the call on this thread."""
        try:
            self._launch()
        except RuntimeError:
            if self._claim.acquire(blocking=False):
                self._run()

    def _run(self) -> None:
        self._ident = _thread.get_ident()
        try:
            if self._call:
                self._call[0](*self._call[1])
        finally:
            self._call = None
            self._ended.put(None)


class Timer(Task):
    """Makes a call after a while. It starts at once."""

    def __init__(self, seconds: float, call: Callable[[], object]) -> None:
        self._cancelled: SimpleQueue[None] = SimpleQueue()
        super().__init__("timer", self._wait, seconds, call)
        self.start()

    def cancel(self) -> None:
        self._cancelled.put(None)

    def _wait(self, seconds: float, call: Callable[[], object]) -> None:
        try:
            wait_for(self._cancelled, monotonic() + seconds)
        except Empty:
            call()


def spawn(name: str, target: Callable[..., object], *args: object) -> Task:
    task = Task(name, target, *args)
    task.start()
    return task


def spawn_or_call(name: str, target: Callable[..., object], *args: object) -> None:
    """Make the call on a new thread or, if there can be none, as at exit, on this one."""
    try:
        spawn(name, target, *args)
    except RuntimeError:
        target(*args)


def call_with_deadline(name: str, function: Callable[[], _T], deadline: float = math.inf) -> _T:
    """Return the result of a call made on another thread. At the deadline, raise ``Empty``."""
    outcomes: SimpleQueue[tuple[_T] | BaseException] = SimpleQueue()

    def call() -> None:
        try:
            outcomes.put((function(),))
        except BaseException as error:
            outcomes.put(error)

    spawn_or_call(name, call)
    outcome = wait_for(outcomes, deadline)
    try:
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]
    finally:
        del outcome  # An exception would be in a cycle with this frame.


def call_for_each(function: Callable[[_T], object], items: Iterable[_T], *, at_once: int) -> None:
    """Call ``function`` on each item, on this thread and on as many others as can be started.

    After an exception no further call begins, and the exception is raised here.
    """
    remaining = deque(items)
    errors: list[Exception] = []

    def work() -> None:
        while not errors:
            try:
                item = remaining.popleft()
            except IndexError:
                return
            try:
                function(item)
            except Exception as error:
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):
        for _ in range(min(at_once, len(remaining)) - 1):
            helpers.append(spawn("request", work))
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
