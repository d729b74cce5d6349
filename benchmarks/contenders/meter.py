"""The clock, the loop body and the report: the same for every contender."""

import json
import threading
import time
from collections.abc import Callable

from benchmarks.bodies import STAMP_SIZE
from benchmarks.contenders.job import BUSY_SECONDS, Job

Handler = Callable[[bytes], None]


class Meter:
    """Times a job, and reports it as one line of JSON on standard output."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._latencies: list[int] = []

    def start(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def stop(self, count: int | None = None) -> None:
        self.pause()
        self.report(count)

    def pause(self) -> None:
        """Stop the clock. The harness checks the work once it has the report."""
        self._spent = time.perf_counter() - self._wall, time.process_time() - self._cpu

    def report(self, count: int | None = None) -> None:
        seconds, cpu = self._spent
        report = {"seconds": seconds, "cpu": cpu, "latencies": self._latencies, "count": count}
        print(json.dumps(report), flush=True)

    def start_consuming(self) -> Handler:
        """Start the clock, and return a loop body that stops it at the job's last message."""
        left, pause, latencies = self._job.count, self._job.pause, self._latencies
        warm_up = self._job.warm_up

        def count(body: bytes) -> None:
            nonlocal left
            left -= 1
            if not left:
                self.stop()

        def sleep_and_count(body: bytes) -> None:
            if left > 0:
                time.sleep(pause)
            count(body)

        def time_and_count(body: bytes) -> None:
            nonlocal warm_up
            if warm_up:
                warm_up -= 1
                self.start()
            else:
                latencies.append(time.monotonic_ns() - int(body[:STAMP_SIZE]))
                count(body)

        def count_once_settled(body: bytes) -> None:
            nonlocal settled_at
            if pause:
                time.sleep(pause)
            if not settled_at:
                count(body)
            elif time.perf_counter() > settled_at:
                settled_at = 0
                self.start()

        def spin() -> None:
            while time.perf_counter() < self._wall + BUSY_SECONDS:
                sum(number * number for number in range(1000))

        def spin_and_stop() -> None:
            spin()
            self.stop(self._job.count - left)

        self.start()
        settled_at = self._wall + self._job.settling_time
        for number in range(self._job.busy_threads):
            threading.Thread(target=spin if number else spin_and_stop, daemon=True).start()
        if self._job.live:
            return time_and_count
        if self._job.settling_time:
            return count_once_settled
        return sleep_and_count if pause else count
