"""Telling the log and the user's callback what happens to connections."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import log
from simplensq.errors import NSQError

Kind = Literal["connected", "disconnected", "reconnected", "error", "closed"]

LASTING_OUTAGE = 5.0
"""Seconds after which an outage is worth a warning."""

_BACKLOG = 10_000  # Events that are kept for a slow callback. The oldest are dropped first.
_FLUSH_TIMEOUT = 0.2  # Seconds that closing waits for the callback.


class Event(NamedTuple):
    """Something that happened to the connection with one server.

    :ivar kind: ``connected``, ``disconnected`` (lost), ``reconnected``, ``closed`` (on purpose), or
        ``error`` (connecting or a lookup failed).
    :ivar address: The nsqd's ``host:port``, or the lookupd's URL.
    :ivar error: The cause, for ``disconnected`` and ``error``.
    """

    kind: Kind
    address: str
    error: NSQError | None = None


class Events:
    """Runs the callback in order on a thread of its own, so that it can hold nothing up."""

    def __init__(self, callback: Callable[[Event], object] | None) -> None:
        self.callback = callback
        self._failing_since: dict[object, float] = {}
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._backlog: deque[Event] = deque(maxlen=_BACKLOG)
        self._thread: tasks.Task | None = None

    def emit(self, kind: Kind, address: object, error: NSQError | None = None) -> None:
        log.info("%s: %s", kind, error or address)
        if error is None:
            self.note_recovery(address)
        else:
            self.note_failure(address, error)
        if self.callback is None:
            return
        with self._lock:
            self._backlog.append(Event(kind, str(address), error))
            self._thread = self._thread or tasks.Task("events", self._deliver, self.callback)
            try:
                self._thread.start()
            except RuntimeError as refusal:  # At exit, some Pythons start no thread.
                log.debug("on_event was not called: %s", refusal)

    def note_failure(self, address: object, error: NSQError) -> None:
        """Warn once for each server that has been failing for longer than a restart takes."""
        now = monotonic()
        since = self._failing_since.setdefault(address, now)
        if now - since >= LASTING_OUTAGE:
            self._failing_since[address] = math.inf
            log.warning("still failing after %.0f s: %s", now - since, error)

    def note_warning(self) -> None:
        """Note that the user has been warned of the present outage in another way."""
        self._failing_since.update(dict.fromkeys(self._failing_since.copy(), math.inf))

    def note_recovery(self, address: object) -> None:
        self._failing_since.pop(address, None)

    def flush(self) -> None:
        """Give the callback a moment to catch up."""
        if thread := self._thread:
            thread.join(_FLUSH_TIMEOUT)

    def _deliver(self, callback: Callable[[Event], object]) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._thread = None
                    return
                event = self._backlog.popleft()
            try:
                callback(event)
            except BaseException:
                log.exception("on_event raised for %s", event)
