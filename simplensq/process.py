"""Living in someone else's process: its forks and its exit."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from simplensq.logs import log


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


def reset_after_fork(item: _Forkable) -> None:
    """Call ``item.after_fork()`` in every child forked while it is alive."""
    _forkables.add(item)


def close_at_exit(item: _Closeable) -> None:
    """Call ``item.close()`` at a normal exit, if it is still alive."""
    _closeables.add(item)


def hook_worker_exit() -> None:
    """Join the exit list of a multiprocessing child, which starts empty and replaces atexit."""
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
