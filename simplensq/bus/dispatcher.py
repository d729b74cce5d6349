"""Running every handler of a bus on one thread, one at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Literal

from simplensq import process, threads

_PATIENCE = 1.0  # How long a job waits for its turn before it is better given to someone else.


class _Job:
    def __init__(self, call: Callable[[], None], is_request: bool) -> None:
        self.call = call
        self.is_request = is_request
        self.claim = threading.Lock()  # Goes to the dispatcher, or back to the job's owner.
        self.outcome: SimpleQueue[Literal["ran", "refused", "run it yourself"]] = SimpleQueue()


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
        """Have ``call`` run, and wait for that. Return False if it could not start soon."""
        job = _Job(call, is_request)
        with self._lock:
            if not self.is_open:
                return False
            self._jobs.put(job)
        try:
            outcome = job.outcome.get(timeout=_PATIENCE)
        except Empty:
            outcome = "refused" if job.claim.acquire(blocking=False) else job.outcome.get()
        if outcome == "run it yourself":
            call()
        return outcome != "refused"

    def nudge(self) -> None:
        """Make the dispatching thread look at what it is waiting for. Safe in a signal handler."""
        self._jobs.put(None)

    def stop(self) -> None:
        self.stopping = True
        self.nudge()

    def open(self) -> None:
        with self._lock:
            if self.is_open:
                raise RuntimeError("the bus is already dispatching")
            self.is_open = True

    def run(self) -> None:
        """Run jobs until ``stop()``."""
        self.thread = threading.current_thread()
        while not self.stopping:
            job = self._put_off.popleft() if self._put_off else threads.wait_for(self._jobs)
            if job and job.claim.acquire(blocking=False):
                ran = False
                try:
                    job.call()
                    ran = True
                finally:
                    job.outcome.put("ran" if ran else "refused")

    def wait_in_handler(self, until: Callable[[], bool], deadline: float) -> None:
        """Wait for a reply, while letting requests through: its sender may be asking us.

        They run on their owners' threads. On this one, they would bury the waiting handler
        under their own waits, and deadlock on any lock that it holds.
        """
        with suppress(Empty):
            while not until() and monotonic() < deadline:
                job = threads.wait_for(self._jobs, deadline)
                if job and not job.is_request:
                    self._put_off.append(job)
                elif job and job.claim.acquire(blocking=False):
                    job.outcome.put("run it yourself")

    def shut(self) -> None:
        """Refuse the jobs that are waiting, and any that come."""
        with self._lock:
            self.is_open, self.stopping, self.thread = False, False, None
            while self._put_off or not self._jobs.empty():
                if job := self._put_off.popleft() if self._put_off else self._jobs.get():
                    job.outcome.put("refused")
