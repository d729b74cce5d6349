"""The outcome of a run, whether it is a pass, and how it is reported."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median
from sysconfig import get_config_var

from tests.chaos.processes import Usage, total_counts
from tests.chaos.worker import TIMERS, WITH_SPOOL

DEADLINE = TIMERS["timeout"]
LATENESS = 1.0
"""Seconds that a call may overrun, for the time that a busy machine keeps it off the CPU."""
DISK_TIME = 3.0
"""Seconds that a call may then take to create the spool and to sync it, on a busy disk."""
GROWTH = Usage(descriptors=3, threads=3, mebibytes=20 if get_config_var("Py_GIL_DISABLED") else 10)
"""What still counts as flat: one more connection or attempt for each node, and allocator slack.

A free-threaded Python has more slack, because each thread allocates from a heap of its own.
"""


@dataclass
class Outcome:
    seed: int
    backend: str
    seconds: float = 0
    breakdown: str = ""
    """Why the run could not be completed."""
    faults: Counter = field(default_factory=Counter)
    recoveries: dict = field(default_factory=lambda: defaultdict(list))
    usage_before: dict = field(default_factory=dict)
    usage_after: dict = field(default_factory=dict)
    confirmed: int = 0
    at_risk: set = field(default_factory=set)
    """The messages that a killed nsqd may have had."""
    lost_by_nsqd: int = 0
    lost: list = field(default_factory=list)
    duplicates: int = 0
    slowest: dict = field(default_factory=lambda: defaultdict(float))
    raised: Counter = field(default_factory=Counter)
    errors: dict = field(default_factory=dict)

    def audit(self, publishers, consumers):
        """Read the workers' journals."""
        confirmations, handlings = total_counts(publishers), total_counts(consumers)
        self.confirmed = len(confirmations)
        missing = confirmations.keys() - handlings.keys()
        self.lost, self.lost_by_nsqd = sorted(missing - self.at_risk), len(missing & self.at_risk)
        self.duplicates = handlings.total() - len(handlings)
        for worker in publishers + consumers:
            for call, seconds, raised in worker.calls():
                self.slowest[call] = max(self.slowest[call], seconds)
                self.raised[call] += raised
            if errors := worker.errors():
                self.errors[worker.name] = errors

    def failures(self):
        """Yield each reason for which the run does not pass."""
        if self.breakdown:
            yield f"the run broke down: {self.breakdown}"
        elif self.lost:
            yield f"{len(self.lost):,} confirmed messages were never handled: {self.lost[:5]}..."
        for call, seconds in self.slowest.items():
            if seconds > DEADLINE + LATENESS + DISK_TIME * call.endswith(WITH_SPOOL):
                yield f"{call} overran its deadline of {DEADLINE} s: {seconds:.2f} s"
        yield from growth(self.usage_before, self.usage_after)
        for name, errors in self.errors.items():
            yield f"{name} wrote to stderr:\n{errors[-2000:]}"

    def report(self):
        return "\n".join(self._lines())

    def _lines(self):
        yield f"seed {self.seed}, {self.backend} backend, {self.seconds:.0f} s"
        yield (
            f"{self.confirmed:,} confirmed, {len(self.lost):,} lost, {self.duplicates:,} duplicates"
        )
        yield f"nsqd lost {self.lost_by_nsqd:,} of the {len(self.at_risk):,} confirmed around kills"
        yield f"\n{'fault':24}times   recovery in s, median and worst"
        for name, count in sorted(self.faults.items()):
            sides = zip(*self.recoveries.get(name, ()), strict=True)
            recovery = "".join(
                f"   {side} {median(times):.2f} {max(times):.2f}"
                for side, times in zip(
                    ("publishing", "consuming", "caught up"), sides, strict=False
                )
            )
            yield f"{name.replace('_', ' '):24}{count:5}{recovery}"
        yield f"\n{'call':27}raised   slowest, against a deadline of {DEADLINE} s"
        for call, seconds in sorted(self.slowest.items()):
            yield f"{call:28}{self.raised[call]:5}   {seconds:.2f}"
        yield from usage_table(self.usage_before, self.usage_after)
        yield ""
        yield from [f"FAILED: {failure}" for failure in self.failures()] or ["PASSED"]


def growth(before, after):
    """Yield a complaint for each figure that has not stayed flat."""
    for name, usage in after.items():
        for kind, old, new, most in zip(Usage._fields, before[name], usage, GROWTH, strict=True):
            if new > old + most:
                yield f"{name} went from {old} to {new} {kind}"


def usage_table(before, after):
    yield f"\n{'start -> end':16}" + "".join(f"{kind:>13}" for kind in Usage._fields)
    for name, usage in after.items():
        pairs = zip(before[name], usage, strict=True)
        yield f"{name:16}" + "".join(f"{old} -> {new}".rjust(13) for old, new in pairs)
