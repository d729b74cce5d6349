"""One run, from the warm-up to the last consumer's exit."""

import random
import signal
import time
from contextlib import ExitStack

from tests.chaos import faults
from tests.chaos.deployment import Deployment, wait_until
from tests.chaos.processes import resting_usage
from tests.chaos.verdict import DEADLINE, Outcome

_FAULT_SECONDS = (0.2, 2.6)  # From less than any timer to more than all of them.


def run(*, seed, messages, backend, calm=False, bugs=None):
    """Go on until `messages` are confirmed after the warm-up, and every fault has had a turn."""
    rate = min(max(messages // 100, 2_000), 10_000)
    time_limit = 120 + 4 * messages // rate
    with ExitStack() as stack:
        deployment = Deployment(
            stack,
            backend=backend,
            seed=seed,
            rate=rate,
            capacity=2 * rate * time_limit,
            bugs=bugs,
        )
        outcome = Outcome(seed=seed, backend=deployment.cluster.backend)
        began = time.monotonic()
        try:
            deployment.await_traffic()
            if not calm:
                _use_the_spool(deployment)
            outcome.usage_before = resting_usage(deployment.long_lived)
            goal = deployment.count_confirmed() + messages
            if calm:
                wait_until(
                    lambda: deployment.count_confirmed() >= goal, "too few confirmed", time_limit
                )
                # A leak shows only if the watched consumer works, and one slow job can hold it up.
                watched = deployment.long_lived[-1]
                share = sum(watched.counts()) + 500
                wait_until(lambda: sum(watched.counts()) >= share, f"{watched.name} did not work")
                deployment.await_catching_up()
            else:
                _inject(deployment, outcome, goal, began + time_limit)
            # Give lookups and connection attempts that a fault has left hanging time to end.
            outcome.usage_after = resting_usage(
                deployment.long_lived, 0.3 if calm else 2 * DEADLINE
            )
            _stop(deployment.publishers)
            wait_until(deployment.is_drained, "nsqd still held messages")
            _stop(deployment.consumers)
        except (TimeoutError, ChildProcessError) as error:
            outcome.breakdown = str(error)
        outcome.seconds = time.monotonic() - began
        outcome.audit(deployment.publishers, deployment.consumers)
    return outcome


def _use_the_spool(deployment):
    """Loading SQLite and sending a step takes memory once, which must not count as growth."""
    # The publisher that has the spool fills a step in this time, at the rate of a full run.
    with faults.all_relays_cut(deployment, None, timeouts=1 + deployment.rate // 5000):
        pass
    deployment.await_traffic()
    deployment.await_catching_up()


def _inject(deployment, outcome, goal, deadline):
    rng = random.Random(outcome.seed)
    for episode in faults.episodes(rng):
        _, node_fault, _ = episode
        if node_fault is faults.nsqd_killed:
            settled = deployment.await_handling(except_for=outcome.at_risk)
        with ExitStack() as active:
            for fault in episode:
                active.enter_context(fault(deployment, rng))
                outcome.faults[fault.__name__] += 1
            time.sleep(rng.uniform(*_FAULT_SECONDS))
        resumed = deployment.await_traffic()
        caught_up = max(resumed) + deployment.await_catching_up()
        outcome.recoveries[node_fault.__name__].append((*resumed, caught_up))
        if node_fault is faults.nsqd_killed:
            outcome.at_risk |= deployment.confirmed_numbers() - settled
        if (
            len(outcome.faults) == sum(map(len, faults.GROUPS))
            and deployment.count_confirmed() >= goal
        ):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"time ran out before {goal:,} messages were confirmed")


def _stop(workers):
    for worker in workers:
        worker.signal(signal.SIGTERM)
    for worker in workers:
        worker.wait()
