"""Jobs misbehave on three workers, and the processes of one of them are kept from starting.

Every message has one try, and its body says what its outcome must be. Each episode publishes every
kind of job, and breaks the start of new processes: their import fails or hangs, or they are killed
during it. It then crashes every process, and ends the fault a little later.
"""

import itertools
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from simplensq.testing import Cluster
from tests.chaos.deployment import wait_until
from tests.chaos.processes import Worker, resting_usage, status_of, usage_of
from tests.chaos.service import ACTIONS, ANYWHERE, CHANNEL, KINDS, PROCESSES
from tests.chaos.verdict import GROWTH, growth, usage_table

# For each fault: what the import does, and whether the process is then killed.
START_FAULTS = {
    "killed while starting": ("hang", True),
    "import fails": ("fail", False),
    "import hangs": ("hang", False),
}
RESUMES_WITHIN = 60  # Seconds. A start that hangs is given up after 20, or more on a busy machine.


@dataclass
class WorkersOutcome:
    seed: int
    backend: str
    seconds: float = 0
    actions: Counter = field(default_factory=Counter)
    recoveries: dict = field(default_factory=lambda: defaultdict(list))
    usage_before: dict = field(default_factory=dict)
    usage_after: dict = field(default_factory=dict)
    complaints: list = field(default_factory=list)

    def failures(self):
        yield from self.complaints
        yield from growth(self.usage_before, self.usage_after)

    def report(self):
        lines = [f"workers: seed {self.seed}, {self.backend} backend, {self.seconds:.0f} s"]
        failing = sum(count for name, count in self.actions.items() if ACTIONS[name][1])
        lines += [f"{self.actions.total():,} jobs, of which {failing:,} must fail"]
        lines += [f"\n{'fault':24}times   longest time in s until work resumed"]
        for name, times in self.recoveries.items():
            lines.append(f"{name:24}{len(times):5}   {max(times):.2f}")
        lines += [*usage_table(self.usage_before, self.usage_after), ""]
        return "\n".join(lines + ([f"FAILED: {each}" for each in self.failures()] or ["PASSED"]))


def run_workers(*, seed, rounds, backend, calm=False, bugs=None):
    """Give each fault `rounds` turns. A calm run has only the quickest fault, and fewer jobs."""
    began, rng = time.monotonic(), random.Random(seed)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(lookupds=0, backend=backend))
        outcome = WorkersOutcome(seed, cluster.backend)
        services = Services(stack, cluster, rng, outcome, bugs)
        try:
            services.publish_jobs(1, ANYWHERE)
            services.await_rest()
            outcome.usage_before = resting_usage(services.workers.values())
            for fault in [*START_FAULTS][: 1 if calm else None] * rounds:
                services.publish_jobs(1 if calm else 5, ACTIONS)
                outcome.recoveries[fault].append(services.break_starts(*START_FAULTS[fault]))
            services.await_rest()
            outcome.usage_after = resting_usage(services.workers.values())
            outcome.complaints += services.check_processes()
            outcome.complaints += services.stop()
        except (TimeoutError, ChildProcessError) as error:
            outcome.complaints.append(f"the run broke down: {error}")
        outcome.complaints += services.audit()
    outcome.seconds = time.monotonic() - began
    return outcome


class Services:
    """One worker of each kind, and all that they have been asked to do."""

    def __init__(self, stack, cluster, rng, outcome, bugs):
        self._node, self._nsq = cluster.nsqds[0], cluster.client()
        self._rng, self._outcome = rng, outcome
        self._folder = Path(stack.enter_context(TemporaryDirectory(prefix="chaos-")))
        self._numbers = itertools.count()
        self._jobs = {kind: {} for kind in KINDS}
        self._outages = []  # The periods in which no process could work.
        self.workers = {}
        for kind in KINDS:
            arguments = {"kind": kind, "nsqd": self._node.tcp_address, "bugs": bugs}
            worker = Worker(kind, self._folder, 0, "tests.chaos.service", **arguments)
            stack.callback(worker.kill)
            worker.start()
            self.workers[kind] = worker

    def publish_jobs(self, times, actions):
        for kind in KINDS:
            possible = [name for name in actions if kind == "processes" or name in ANYWHERE]
            names = [*possible, *["work"] * 10, *["raise"] * 5] * times
            self._publish(kind, self._rng.sample(names, len(names)))

    def break_starts(self, fault, is_killed):
        """Return the seconds from the end of the fault until a job has been done."""
        known = len(self._records("starting"))
        (self._folder / "new").write_text(fault)
        (self._folder / "new").rename(self._folder / "start")

        def broken():
            return [pid for pid, met in self._records("starting")[known:] if met]

        def has_no_process():
            """Crash each process that can still work, until each replacement meets the fault."""
            channel = self._channel("processes")
            if not channel.depth + channel.in_flight:
                self._publish("processes", ["crash"])
            below = self.workers["processes"].descendants().keys()
            sound = {pid for pid, met in self._records("starting") if not met}
            return len(broken()) >= PROCESSES and not below & sound

        wait_until(has_no_process, "the processes were not replaced", RESUMES_WITHIN)
        began = time.monotonic()
        time.sleep(self._rng.uniform(0.3, 1))
        done, last = len(self._records("ended")), self._publish("processes", ["work"])
        self._outages.append((began, ended := time.monotonic()))
        (self._folder / "start").unlink()
        if is_killed:
            for pid in self.workers["processes"].descendants().keys() & broken():
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self._records("ended")[done:], "work did not resume", RESUMES_WITHIN)
        resumed = self._records("ended")[done][2] - ended
        wait_until(lambda: [last] in self._records("began"), "work was slow", RESUMES_WITHIN)
        return resumed

    def await_rest(self):
        def is_drained():
            for worker in self.workers.values():
                worker.check_alive()
            channels = [self._channel(kind) for kind in KINDS]
            return all(each and not each.depth + each.in_flight for each in channels)

        wait_until(is_drained, "nsqd still held jobs", RESUMES_WITHIN)

    def check_processes(self):
        """Yield what is wrong with the processes below the workers, once those have settled."""

        def count_zombies():
            below = (each.descendants().values() for each in self.workers.values())
            return sum(status["State"].startswith("Z") for status in itertools.chain(*below))

        try:
            wait_until(lambda: not count_zombies(), "zombies", 2)
        except TimeoutError:
            yield f"{count_zombies()} zombies are left"
        most = self._outcome.usage_before["processes"].mebibytes + GROWTH.mebibytes
        for pid, _ in self._records("starting"):
            if "VmRSS" in status_of(pid) and (size := usage_of(pid).mebibytes) > most:
                yield f"a worker process has grown to {size} mebibytes"

    def stop(self):
        """End the workers with SIGTERM, and yield what they have left behind."""
        below = [pid for worker in self.workers.values() for pid in worker.descendants()]
        for worker in self.workers.values():
            worker.signal(signal.SIGTERM)
            worker.wait(128 + signal.SIGTERM)
        if alive := [pid for pid in below if "VmRSS" in status_of(pid)]:
            yield f"{len(alive)} processes have outlived their worker"

    def audit(self):
        """Yield each message with a wrong outcome, and each state that was not true."""
        for kind, jobs in self._jobs.items():
            found = {number: [] for number in jobs}
            for what, number, *details in self.workers[kind].calls():
                if what in ("began", "ended", "dead"):
                    found[number].append(details[0] if what == "dead" else what)
            wrong = [
                f"{action}: {found[number]}"
                for number, action in jobs.items()
                if found[number] != ["began", ACTIONS[action][1] or "ended"]
            ]
            if wrong:
                yield f"{len(wrong)} jobs on {kind} had a wrong outcome: {wrong[:3]}"
            if errors := self.workers[kind].errors():
                yield f"{kind} wrote to stderr:\n{errors[-2000:]}"
        working = [period for _, *period in self._records("ended")]
        if in_outages := self._states_during(self._outages) - {"stalled"}:
            yield f"the state was {' or '.join(sorted(in_outages))} while no process could work"
        if "stalled" in self._states_during(working):
            yield "the state was stalled while a process was working"

    def _states_during(self, periods):
        return {
            state
            for state, asked, told in self._records("state")
            if any(began < asked and told < ended for began, ended in periods)
        }

    def _publish(self, kind, actions):
        """Return the number of the last job."""
        jobs = {next(self._numbers): action for action in actions}
        self._jobs[kind] |= jobs
        self._outcome.actions.update(actions)
        self._nsq.publish_many(kind, map(json.dumps, jobs.items()))
        return max(jobs)

    def _channel(self, kind):
        return self._node.admin.stats(kind).topic(kind).channel(CHANNEL)

    def _records(self, what):
        return [details for name, *details in self.workers["processes"].calls() if name == what]
