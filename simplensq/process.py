"""Living in someone else's process: its log, its threads, its forks and its exit."""

from __future__ import annotations

import atexit
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Generic, Protocol, TypeVar

log = logging.getLogger("simplensq")
log.addHandler(logging.NullHandler())

_NAP = 0.25  # A signal that lands just before a wait, or on another thread, is seen after this.


class _Forkable(Protocol):
    def after_fork(self) -> None:
        """In the child: forget the parent's threads, locks and sockets, and tell no server."""


class _Closeable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T")


class Registry(Generic[_T]):
    """Objects held weakly, in order. Unlike ``WeakSet``, any thread may use it at any time."""

    def __init__(self) -> None:
        self._references: dict[object, weakref.ref[_T]] = {}

    def add(self, item: _T) -> None:
        references, key = self._references, object()
        references[key] = weakref.ref(item, lambda _: references.pop(key, None))

    def __iter__(self) -> Iterator[_T]:
        items = (reference() for reference in self._references.copy().values())
        return (item for item in items if item is not None)


_forkables: Registry[_Forkable] = Registry()
_closeables: Registry[_Closeable] = Registry()
_exit_hook: object = None


def spawn(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start a thread that does not hold up the interpreter's exit."""
    _hook_worker_exit()  # Whatever needs closing at exit has started a thread in this process.
    thread = threading.Thread(target=target, args=args, name=f"simplensq {name}", daemon=True)
    thread.start()
    return thread


def call_later(seconds: float, call: Callable[[], object]) -> threading.Timer:
    """Start a timer that does not hold up the interpreter's exit."""
    timer = threading.Timer(seconds, call)
    timer.name, timer.daemon = "simplensq timer", True
    timer.start()
    return timer


def wait_for(queue: SimpleQueue[_T], deadline: float = math.inf) -> _T:
    """Return the next item, or raise ``Empty`` at the deadline.

    This is how a user's thread waits for one of ours: unlike ``Event`` and ``Condition``,
    ``SimpleQueue`` holds no lock that an interrupt could leave locked.
    """
    while (left := deadline - monotonic()) > _NAP:
        try:
            return queue.get(timeout=_NAP)
        except Empty:
            continue
    return queue.get(timeout=max(left, 0))


def reset_after_fork(item: _Forkable) -> None:
    """Call ``item.after_fork()`` in every child forked while it is alive."""
    _forkables.add(item)


def close_at_exit(item: _Closeable) -> None:
    """Call ``item.close()`` at a normal exit, if it is still alive."""
    _closeables.add(item)


def _hook_worker_exit() -> None:
    """A multiprocessing child skips atexit and runs its own list, which starts empty."""
    global _exit_hook
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _exit_hook is None:
        _exit_hook = util.Finalize(None, _close_all, exitpriority=0)


def _reset_all() -> None:
    global _exit_hook
    _exit_hook = None
    for item in _forkables:
        item.after_fork()


def _close_all() -> None:
    for item in _closeables:
        try:
            item.close()
        except Exception:
            log.exception("could not close %r at exit", item)


atexit.register(_close_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_all)
