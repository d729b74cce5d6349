"""The select loop that serves all of a client's subscriptions, on one thread."""

from __future__ import annotations

import heapq
import itertools
import math
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from simplensq._net.selector import make_selector
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic

_T = TypeVar("_T")

_READ_SIZE = 1 << 20  # This holds a whole default window of small messages.
_LONGEST_SLEEP = 0.25
_SUSPENDED = 1.5 * _LONGEST_SLEEP  # A longer gap between two turns is a standstill.
_THREAD_EXIT = 0.05  # Seconds that the thread needs to end. It may have a new subscription instead.


class Handler:
    """Something that the loop gives turns to. All of its methods run on the I/O thread."""

    due = math.inf
    """When it needs its next turn, if nothing happens before."""
    _timer_at = math.inf  # The time of its entry in the loop's heap.

    def turn(self, now: float, ready: list[Any]) -> float:
        """Do all that can be done, and return the next ``due``.

        ``ready`` holds the data of each of its sockets that can be read or written.
        """
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """Clean up after an exception from ``turn``, or from the loop itself."""
        raise NotImplementedError

    def resumed(self, now: float, gap: float) -> None:
        """Note that the loop has not run for ``gap`` seconds."""


class _Waker:
    """A socket pair that ends a ``select``.

    The sending end is closed when the last reference to this object goes, so that no thread
    writes to a descriptor that has been reused.
    """

    def __init__(self) -> None:
        self.receiver, self.sender = socket.socketpair()
        self.receiver.setblocking(False)
        self.sender.setblocking(False)

    def __del__(self) -> None:
        for sock in vars(self).values():
            sock.close()


class IOLoop:
    """Its thread runs for as long as it has a subscription.

    A turn costs what is ready, not what is open: only the handlers that have a ready socket, a
    timer that is due, or a call to :meth:`wake` get one.
    """

    def __init__(self) -> None:
        self._selector: selectors.BaseSelector | None = None
        self._waker: _Waker | None = None
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._close_selector()
        self.lock = threading.RLock()
        self.read_buffer = memoryview(b"")
        """Every connection reads into this buffer, and copies out what it got."""
        self._subscriptions: dict[Handler, None] = {}
        self._woken: deque[Handler] = deque()
        self._may_be_asleep = False
        self._timers: list[tuple[float, int, Handler]] = []
        self._serial = itertools.count()
        self._task: tasks.Task | None = None

    def __contains__(self, subscription: Handler) -> bool:
        return subscription in self._subscriptions

    def add(self, subscription: Handler) -> None:
        """Keep the thread running until ``remove``. Any thread may call this, more than once."""
        self._subscriptions[subscription] = None
        self.resume(subscription)

    def resume(self, subscription: Handler) -> bool:
        """Complete an ``add``, as after an interrupt. Return False if there has been none."""
        if not (task := self.call_locked(self._task_for, subscription)):
            return False
        task.start()
        self.wake(subscription)
        return True

    def remove(self, subscription: Handler) -> None:
        self._subscriptions.pop(subscription, None)

    def call_locked(self, function: Callable[..., _T], *args: object) -> _T:
        """Call ``function`` while holding the lock. The user's threads take it only in this way.

        Python 3.14 can raise ``KeyboardInterrupt`` just after ``with`` has taken a lock, and then
        never releases it.
        """
        lock = self.lock
        try:
            lock.acquire()
            return function(*args)
        finally:
            try:  # noqa: SIM105 (an interrupt could strike on entering ``suppress``)
                lock.release()
            except RuntimeError:  # The interrupt came before the lock was taken.
                pass

    def wake(self, handler: Handler) -> None:
        """Give ``handler`` a turn soon. Any thread may call this, and so may a signal handler."""
        self._woken.append(handler)
        # A send gives up the GIL, so there is at most one for each ``select``.
        if self._may_be_asleep and (waker := self._waker):
            self._may_be_asleep = False
            try:  # noqa: SIM105 (``suppress`` is too slow for every message)
                waker.sender.send(b"\0")
            except OSError:  # The socket is full of earlier wake-ups.
                pass

    def is_current(self) -> bool:
        """Tell whether this is the I/O thread."""
        task = self._task
        return task is not None and task.is_current()

    def join_if_unused(self) -> None:
        """Let the thread end before returning, if its last subscription has been removed."""
        if (task := self._task) and not self._subscriptions:
            task.join(_THREAD_EXIT)

    def watch(self, sock: socket.socket, handler: Handler, data: object, write: bool) -> None:
        """Give ``handler`` a turn when ``sock`` can be read or, if ``write`` is set, written."""
        self.unwatch(sock)
        if self._selector:
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * write
            self._selector.register(sock, events, (handler, data))

    def unwatch(self, sock: socket.socket) -> None:
        if self._selector:
            with suppress(KeyError):
                self._selector.unregister(sock)

    def _task_for(self, subscription: Handler) -> tasks.Task | None:
        if subscription not in self:
            return None
        self._task = self._task or tasks.Task("io", self._run)
        return self._task

    def _run(self) -> None:
        while True:
            try:
                self._serve()
            except BaseException as error:  # The process is out of descriptors, for example.
                for subscription in self._subscriptions.copy():
                    subscription.fail(error)
            with self.lock:
                self._close_selector()
                if not self._subscriptions:
                    self._task, self.read_buffer = None, memoryview(b"")
                    self._woken.clear()
                    while self._timers:
                        self._timers.pop()[2]._timer_at = math.inf
                    return

    def _serve(self) -> None:
        self.read_buffer = memoryview(bytearray(_READ_SIZE))
        selector = self._selector = make_selector()
        # The waker is no local, as the traceback of any stored error keeps this frame alive.
        self._waker = _Waker()
        receiver = self._waker.receiver
        selector.register(receiver, selectors.EVENT_READ)
        woken, timers = self._woken, self._timers
        now = done_at = monotonic()
        while self._subscriptions:
            self._may_be_asleep = True  # In this order, no call of ``wake`` can be missed.
            timeout = 0 if woken else min(self._next_timer() - done_at, _LONGEST_SLEEP)
            turns: dict[Handler, list[object]] = {}
            for key, _ in selector.select(timeout):
                if key.data is None:
                    try:  # noqa: SIM105 (``suppress`` is too slow for this loop)
                        receiver.recv(4096)
                    except BlockingIOError:  # gevent on Windows can report an empty socket.
                        pass
                else:
                    handler, data = key.data
                    turns.setdefault(handler, []).append(data)
            self._may_be_asleep = False
            previous, now = now, monotonic()
            if now - previous > _SUSPENDED:
                for subscription in self._subscriptions.copy():
                    subscription.resumed(now, now - previous)
            while woken:
                turns.setdefault(woken.popleft(), [])
            while timers and timers[0][0] <= now and self._next_timer() <= now:
                handler = heapq.heappop(timers)[2]
                handler._timer_at = math.inf
                turns.setdefault(handler, [])
            done_at = now
            for handler, ready in turns.items():
                self._give_turn(handler, done_at, ready)
                done_at = monotonic()

    def _give_turn(self, handler: Handler, now: float, ready: list[object]) -> None:
        try:
            due = handler.due = handler.turn(now, ready)
        except BaseException as error:  # A log handler may call sys.exit(), for example.
            handler.due = math.inf
            handler.fail(error)
        else:
            if due < handler._timer_at:
                self._set_timer(handler)

    def _next_timer(self) -> float:
        """Return the earliest ``due``. A timer is moved only when it reaches the top."""
        timers = self._timers
        while timers:
            due, _, handler = timers[0]
            if due == handler._timer_at == handler.due:
                return due
            heapq.heappop(timers)
            if due == handler._timer_at:
                self._set_timer(handler)
        return math.inf

    def _set_timer(self, handler: Handler) -> None:
        handler._timer_at = handler.due
        if handler.due < math.inf:
            heapq.heappush(self._timers, (handler.due, next(self._serial), handler))

    def _close_selector(self) -> None:
        """Close the descriptors without unregistering any: a forked child shares the selector."""
        self._waker = None
        if self._selector:
            with suppress(OSError):
                self._selector.close()
            self._selector = None
