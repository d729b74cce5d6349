"""What the library does when the user's process forks or exits."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar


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
_pid = os.getpid()
_reset_locks: dict[int, threading.RLock] = {}  # One for each process, so none is inherited locked.
_resetting_pid = 0


def check_fork() -> None:
    """Reset everything if this is a new process. Call this before using anything inherited.

    A server that forks in C, as uWSGI does, runs none of Python's fork hooks.
    """
    if os.getpid() != _pid:
        _reset_all()


def reset_after_fork(item: _Forkable) -> None:
    """Call ``item.after_fork()`` in every child forked while it is alive."""
    check_fork()  # Otherwise a later check would take the item for one of the parent's.
    _forkables.add(item)


def close_at_exit(item: _Closeable) -> None:
    """Call ``item.close()`` at a normal exit, if it is still alive."""
    _closeables.add(item)


def hook_worker_exit() -> None:
    """Join the exit list of a multiprocessing child, which starts empty and replaces atexit."""
    global _exit_hook
    # Another thread may be in the middle of importing that module.
    finalize = getattr(sys.modules.get("multiprocessing.util"), "Finalize", None)
    if finalize is not None and _exit_hook is None:
        _exit_hook = finalize(None, _close_all, exitpriority=0)


def _reset_all() -> None:
    global _exit_hook, _pid, _resetting_pid
    pid = os.getpid()
    with _reset_locks.setdefault(pid, threading.RLock()):
        if _resetting_pid == pid:  # Another thread has done it, or this thread is doing it.
            return
        _resetting_pid, _exit_hook = pid, None
        try:
            for item in _forkables:
                item.after_fork()
        except BaseException:
            _resetting_pid = 0
            raise
        _pid = pid


def _close_all() -> None:
    check_fork()
    for item in _closeables:
        try:
            item.close()
        except Exception:
            import logging  # The module ``logs`` depends on this one.

            logging.getLogger("simplensq").exception("could not close %r at exit", item)


atexit.register(_close_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=check_fork)
