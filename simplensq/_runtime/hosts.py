"""What gevent and log handlers that publish need from code that waits or starts threads."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from types import BuiltinFunctionType, FrameType
from typing import TypeVar

from simplensq._runtime.clock import monotonic, sleep

_T = TypeVar("_T")


def is_green() -> bool:
    """Tell whether gevent or the like has replaced threads, so that they all share a real one."""
    return not isinstance(_thread.start_new_thread, BuiltinFunctionType)


def poll(queue: SimpleQueue[_T], deadline: float) -> _T:
    """Wait without blocking. If gevent came after this package, the queue would stop its hub."""
    pause = 0.0002
    while queue.empty() and monotonic() < deadline:
        sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return queue.get_nowait()


@contextmanager
def holding(lock: _thread.LockType) -> Iterator[None]:
    """Hold a lock across I/O. Waiting on one that is older than gevent would stop its hub."""
    while not lock.acquire(blocking=False):
        sleep(0.0005)
    try:
        yield
    finally:
        lock.release()


def call_for_log_handler(function: Callable[..., object], *args: object) -> None:
    """Mark the stack of a thread that works for a log handler."""
    function(*args)


def is_in_log_handler() -> bool:
    """Tell whether a log handler is running on this thread, or has started it."""
    handler = getattr(sys.modules.get("logging"), "Handler", None)
    if handler is None:
        return False
    marks = (call_for_log_handler.__code__, getattr(handler.handle, "__code__", None))
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not marks[0] and frame.f_code is not marks[1]:
        frame = frame.f_back
    return frame is not None
