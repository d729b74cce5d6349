"""Running every handler of a bus on one thread, one at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from simplensq._runtime import checks, hooks, tasks
from simplensq._runtime.clock import monotonic, sleep
from simplensq._runtime.logs import log
from simplensq.bus._registration import Registration


class Dispatcher:
    """The I/O thread says which registrations have messages, and they take turns."""

    def __init__(self) -> None:
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._ready: SimpleQueue[Registration | None] = SimpleQueue()
        self._postponed: deque[Registration] = deque()
        self._listeners: list[tasks.Task] = []
        self._listener_error: BaseException | None = None
        self._is_in_background = False
        self.is_open = False
        self.stopping = False
        self.thread: threading.Thread | None = None

    def schedule(self, registration: Registration) -> None:
        """Give the registration a turn. Any thread may call this."""
        self._ready.put(registration)

    def wake(self) -> None:
        """Make the dispatching thread look at what it is waiting for. Safe in a signal handler."""
        self._ready.put(None)

    def stop(self) -> None:
        self.stopping = True
        self.wake()

    def open(self) -> None:
        if self.is_open:
            raise RuntimeError("the bus is already dispatching")
        self.is_open = True

    def close(self) -> None:
        self.is_open = self.stopping = False

    def is_in_handler(self) -> bool:
        """Tell whether this thread is one that runs handlers."""
        is_listener = any(task.is_current() for task in self._listeners)
        return is_listener or self.thread is threading.current_thread()

    def join(self) -> None:
        """Wait until ``run`` has returned, on whichever thread it is, and every listener too."""
        while self.thread:
            sleep(0.005)
        for task in self._listeners:
            task.join()

    def run(self, in_background: bool) -> None:
        """Run handlers until ``stop()``."""
        self.thread, self._is_in_background = threading.current_thread(), in_background
        ready, postponed = self._ready, self._postponed
        try:
            while not self.stopping:
                if postponed:
                    registration: Registration | None = postponed.popleft()
                else:
                    registration = tasks.wait_for(ready) if ready.empty() else ready.get()
                if registration:
                    self._take_turn(registration)
        finally:
            self.thread = None
        if error := self._listener_error:
            self._listener_error = None
            raise error

    def wait_in_handler(self, until: Callable[[], bool], deadline: float) -> None:
        """Wait for a reply, and let listeners run meanwhile, as the other side may send a request.

        They run on threads of their own. On this one, the waiting handler could not go on until
        their own waits were over, and they would deadlock on any lock that it holds.
        """
        with suppress(Empty):
            while not until() and monotonic() < deadline:
                registration = tasks.wait_for(self._ready, deadline)
                if registration and not registration.is_listener:
                    self._postponed.append(registration)
                elif registration:
                    self._listeners = [task for task in self._listeners if task.is_alive()]
                    self._listeners.append(
                        tasks.spawn("listener", self._run_listener, registration)
                    )

    def _take_turn(self, registration: Registration) -> None:
        try:
            if registration.handle_next():
                self._ready.put(registration)
            elif registration.has_ended and not registration.is_cancelled:
                self.stop()  # The client has been closed, so nothing more can come.
        except checks.NotRun as error:
            if not self._is_in_background:
                raise
            # No caller would see the exception, so the other handlers go on.
            log.error("the bus has unsubscribed from %r: %s", registration.subject, error)
            registration.cancel()

    def _run_listener(self, registration: Registration) -> None:
        try:
            self._take_turn(registration)
        except BaseException as error:  # An exit, for example. It is raised by ``run``.
            self._listener_error = error
            self.stop()
