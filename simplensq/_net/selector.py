"""A selector for any number of sockets, on every system."""

from __future__ import annotations

import math
import select
import selectors
import sys

from simplensq._runtime.clock import monotonic, sleep

_MAX_SOCKETS = 512  # On Windows, select() takes no more than this.
_POLL_INTERVAL = 0.002  # Seconds that a message may wait for it. Less would keep a core busy.

_Ready = list[tuple[selectors.SelectorKey, int]]


def make_selector() -> selectors.BaseSelector:
    return GroupSelector() if sys.platform == "win32" else selectors.DefaultSelector()


class GroupSelector(selectors.SelectSelector):
    """If there are too many sockets for one ``select()``, it polls them in groups."""

    def select(self, timeout: float | None = None) -> _Ready:
        if len(self.get_map()) <= _MAX_SOCKETS:
            return super().select(timeout)
        keys = list(self.get_map().values())
        groups = [keys[start : start + _MAX_SOCKETS] for start in range(0, len(keys), _MAX_SOCKETS)]
        deadline = math.inf if timeout is None else monotonic() + timeout
        while not (ready := [found for group in groups for found in _poll(group)]):
            if monotonic() >= deadline:
                break
            sleep(_POLL_INTERVAL)
        return ready


def _poll(keys: list[selectors.SelectorKey]) -> _Ready:
    readers = [key.fd for key in keys if key.events & selectors.EVENT_READ]
    writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
    readable, writable, failed = select.select(readers, writers, writers, 0)
    events = dict.fromkeys(readable, selectors.EVENT_READ)
    for descriptor in writable + failed:  # Windows reports a failed connect() in the third list.
        events[descriptor] = events.get(descriptor, 0) | selectors.EVENT_WRITE
    return [(key, events[key.fd]) for key in keys if key.fd in events]
