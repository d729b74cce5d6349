"""Running every handler of a bus on one thread, one at a time."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from simplensq import process, threads


class _Job(NamedTuple):
    call: Callable[[], None]
    is_request: bool
    ran: SimpleQueue[bool]


class Dispatcher:
    def __init__(self) -> None:
        self.after_fork()
        process.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # So that no job is queued once the last has been refused.
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._put_off: deque[_Job] = deque()
        self.is_open = False
        self.stopping = False
        self.thread: threading.Thread | None = None

    def submit(self, call: Callable[[], None], is_request: bool) -> bool:
        """Have ``call`` run, and wait for that. Return False if dispatching stopped first."""
        job = _Job(call, is_request, SimpleQueue())
        with self._lock:
            if not self.is_open:
                return False
            self._jobs.put(job)
        return job.ran.get()

    def nudge(self) -> None:
        """Make the dispatching thread look at what it is waiting for. Safe in a signal handler."""
        self._jobs.put(None)

    def open(self) -> None:
        with self._lock:
            if self.is_open:
                raise RuntimeError("the bus is already dispatching")
            self.is_open = True

    def run(self) -> None:
        """Run jobs until ``stopping`` is set."""
        self.thread = threading.current_thread()
        while not self.stopping:
            if job := self._put_off.popleft() if self._put_off else threads.wait_for(self._jobs):
                self._perform(job)

    def serve_requests(self, until: Callable[[], bool], deadline: float = math.inf) -> None:
        """Wait inside a handler, answering requests: whoever it waits for may be asking us."""
        with suppress(Empty):
            while not until() and monotonic() < deadline:
                job = threads.wait_for(self._jobs, deadline)
                if job and job.is_request:
                    self._perform(job)
                elif job:
                    self._put_off.append(job)

    def shut(self) -> None:
        """Refuse the jobs that are waiting, and any that come."""
        with self._lock:
            self.is_open, self.stopping, self.thread = False, False, None
            while self._put_off or not self._jobs.empty():
                if job := self._put_off.popleft() if self._put_off else self._jobs.get():
                    job.ran.put(False)

    def _perform(self, job: _Job) -> None:
        ran = False
        try:
            job.call()
            ran = True
        finally:
            job.ran.put(ran)
