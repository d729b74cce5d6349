"""One run, from the warm-up to the last consumer's exit."""

import random
import signal
import time
from contextlib import ExitStack

from tests.chaos import faults
from tests.chaos.crew import resting_vitals
from tests.chaos.stage import Stage, wait_until
from tests.chaos.verdict import DEADLINE, Outcome

_FAULT_SECONDS = (0.2, 2.6)  # From less than any timer to more than all of them.


def run(*, seed, messages, backend, calm=False, sabotage=None):
    """Go on until `messages` are confirmed after the warm-up, and every fault has had a turn."""
    rate = min(max(messages // 100, 2_000), 10_000)
    time_limit = 120 + 4 * messages // rate
    with ExitStack() as stack:
        stage = Stage(
            stack,
            backend=backend,
            seed=seed,
            rate=rate,
            capacity=2 * rate * time_limit,
            sabotage=sabotage,
        )
        outcome = Outcome(seed=seed, backend=stage.cluster.backend)
        began = time.monotonic()
        try:
            stage.await_traffic()
            outcome.vitals_before = resting_vitals(stage.veterans)
            goal = stage.count_confirmed() + messages
            if calm:
                wait_until(lambda: stage.count_confirmed() >= goal, "too few confirmed", time_limit)
                # A leak shows only if the watched consumer works, and one slow job can hold it up.
                watched = stage.veterans[-1]
                share = sum(watched.counts()) + 500
                wait_until(lambda: sum(watched.counts()) >= share, f"{watched.name} did not work")
            else:
                _inject(stage, outcome, goal, began + time_limit)
            # Requests and dials that a fault has left hanging must have time to end.
            outcome.vitals_after = resting_vitals(stage.veterans, 0.3 if calm else 2 * DEADLINE)
            _dismiss(stage.publishers)
            wait_until(stage.is_drained, "nsqd still held messages")
            _dismiss(stage.consumers)
        except (TimeoutError, ChildProcessError) as error:
            outcome.breakdown = str(error)
        outcome.seconds = time.monotonic() - began
        outcome.audit(stage.publishers, stage.consumers)
    return outcome


def _inject(stage, outcome, goal, deadline):
    dice = random.Random(outcome.seed)
    for episode in faults.episodes(dice):
        _, node_fault, _ = episode
        if node_fault is faults.nsqd_killed:
            settled = stage.await_handling(except_for=outcome.at_risk)
        with ExitStack() as mends:
            for fault in episode:
                mends.enter_context(fault(stage, dice))
                outcome.faults[fault.__name__] += 1
            time.sleep(dice.uniform(*_FAULT_SECONDS))
        outcome.recoveries[node_fault.__name__].append(stage.await_traffic())
        if node_fault is faults.nsqd_killed:
            outcome.at_risk |= stage.confirmed_numbers() - settled
        if len(outcome.faults) == sum(map(len, faults.GROUPS)) and stage.count_confirmed() >= goal:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"time ran out before {goal:,} messages were confirmed")


def _dismiss(workers):
    for worker in workers:
        worker.signal(signal.SIGTERM)
    for worker in workers:
        worker.wait()
