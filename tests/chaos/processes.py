"""The worker processes, seen from outside: starting them, signalling them, measuring them."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.chaos.journal import read_calls

ROOT = Path(__file__).parents[2]
TIMEOUT = 30


class Usage(NamedTuple):
    descriptors: int
    threads: int
    mebibytes: int


def status_of(pid):
    """Return the fields of a process's status. There are none if it has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}


def usage_of(pid):
    status = status_of(pid)
    kibibytes = int(status.get("RssAnon", status["VmRSS"]).split()[0])
    return Usage(len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]), kibibytes >> 10)


class Worker:
    """A publisher or a consumer. After a restart, the new process adds to the same files."""

    def __init__(self, name, folder, capacity, module="tests.chaos.worker", **arguments):
        self.name, self._module = name, module
        self._counts, self._calls, self._errors = (
            folder / f"{name}.{kind}" for kind in ("counts", "calls", "errors")
        )
        self._counts.write_bytes(bytes(capacity))
        self._arguments = arguments | {"counts": str(self._counts)}
        self._process = None

    def start(self):
        command = [sys.executable, "-m", self._module, json.dumps(self._arguments)]
        with open(self._calls, "a") as calls, open(self._errors, "a") as errors:
            self._process = subprocess.Popen(command, cwd=ROOT, stdout=calls, stderr=errors)

    def signal(self, number):
        self._process.send_signal(number)

    def wait(self, status=0):
        """Wait for it to exit with this status."""
        try:
            self._process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{self.name} did not stop within {TIMEOUT} s") from None
        if self._process.returncode != status:
            self.check_alive()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def check_alive(self):
        if self._process.poll() is not None:
            raise ChildProcessError(f"{self.name} ended with status {self._process.returncode}")

    def usage(self):
        """Memory is what the process has allocated; its mapped file of counts does not count."""
        self.check_alive()
        return usage_of(self._process.pid)

    def descendants(self):
        """Map the id of each process below it to that process's status."""
        everyone = {int(pid): status_of(pid) for pid in os.listdir("/proc") if pid.isdigit()}
        family = [self._process.pid]
        for parent in family:
            family += [pid for pid, each in everyone.items() if int(each.get("PPid", 0)) == parent]
        return {pid: everyone[pid] for pid in family[1:]}

    def counts(self):
        return self._counts.read_bytes()

    def calls(self):
        return read_calls(self._calls)

    def errors(self):
        return self._errors.read_text()


def resting_usage(workers, seconds=0.3):
    """Return the least of several samples, which leaves out short-lived sockets and threads."""
    samples = {worker.name: [] for worker in workers}
    for _ in range(round(seconds / 0.03)):
        for worker in workers:
            samples[worker.name].append(worker.usage())
        time.sleep(0.03)
    return {name: Usage(*map(min, *each)) for name, each in samples.items()}


def total_counts(workers):
    """Return how often these workers have counted each message number."""
    totals = Counter()
    for worker in workers:
        totals.update({n: count for n, count in enumerate(worker.counts().rstrip(b"\0")) if count})
    return totals
