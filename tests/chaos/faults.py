"""The faults. Each is a context manager: entering breaks something, and leaving fixes it."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

from simplensq import Client
from tests.chaos.deployment import topic_stats, wait_until
from tests.chaos.worker import CHANNEL, TIMERS
from tests.support.disks import fill


@contextmanager
def _stopped(node):
    node.stop()
    yield
    node.start()


@contextmanager
def nsqd_restarted(deployment, rng):
    """The node's connections are cut before it stops. The package's docstring says why."""
    node = rng.choice(deployment.cluster.nsqds)
    with deployment.relays[node].refusing():
        wait_until(lambda: not topic_stats(node).channel(CHANNEL).clients, "nsqd kept a consumer")
        with _stopped(node):
            yield


@contextmanager
def nsqd_killed(deployment, rng):
    node = rng.choice(deployment.cluster.nsqds)
    node.kill()
    yield
    node.start()


@contextmanager
def nsqd_frozen(deployment, rng):
    node = rng.choice(deployment.cluster.nsqds)
    node.freeze()
    yield
    node.thaw()


def relay_stalled(deployment, rng):
    return deployment.relays[rng.choice(deployment.cluster.nsqds)].stalled()


@contextmanager
def all_relays_cut(deployment, rng, timeouts=1):
    """The cut outlasts the timeout, so that publishers get an error or use their spool."""
    with ExitStack() as stack:
        for node in deployment.cluster.nsqds:
            stack.enter_context(deployment.relays[node].refusing())
        end_at = time.monotonic() + timeouts * TIMERS["timeout"] + 0.3
        yield
        time.sleep(max(end_at - time.monotonic(), 0))


def long_total_outage(deployment, rng):
    """It lasts 6 s in a short run and 30 s in a full one."""
    return all_relays_cut(deployment, rng, timeouts=3 * deployment.rate // 2000)


@contextmanager
def outage_with_a_full_disk(deployment, rng):
    """The spool's disk is filled in mid-outage, and stays full until the spool has drained.

    If the machine does not allow mounting a disk, this is a plain outage.
    """
    spool = Client(spool=deployment.spool).spool
    with all_relays_cut(deployment, rng, timeouts=2):
        wait_until(lambda: len(spool), "nothing was spooled")
        filler = deployment.has_small_disk and fill(deployment.spool.parent)
        yield
    wait_until(lambda: not len(spool), "the spool did not drain on a full disk")
    if filler:
        os.remove(filler)


def lookupd_stopped(deployment, rng):
    return _stopped(rng.choice(deployment.cluster.lookupds))


@contextmanager
def all_lookupds_stopped(deployment, rng):
    first, second = deployment.cluster.lookupds
    with _stopped(first), _stopped(second):
        yield


def lookupd_hung(deployment, rng):
    return deployment.relays[rng.choice(deployment.cluster.lookupds)].stalled()


@contextmanager
def consumer_stopped(deployment, rng):
    worker = _restartable_consumer(deployment, rng)
    worker.signal(signal.SIGTERM)
    yield
    worker.wait()
    worker.start()


@contextmanager
def consumer_killed(deployment, rng):
    """The new process has to subscribe while the other faults last."""
    worker = _restartable_consumer(deployment, rng)
    worker.kill()
    worker.start()
    yield


@contextmanager
def consumer_frozen(deployment, rng):
    worker = rng.choice(deployment.consumers)
    worker.signal(signal.SIGSTOP)
    yield
    worker.signal(signal.SIGCONT)


def _restartable_consumer(deployment, rng):
    return rng.choice(
        [worker for worker in deployment.consumers if worker not in deployment.long_lived]
    )


# The lookupd fault starts first and so ends last, when every nsqd is back to register.
GROUPS = [
    [lookupd_stopped, all_lookupds_stopped, lookupd_hung],
    [
        nsqd_restarted,
        nsqd_killed,
        nsqd_frozen,
        relay_stalled,
        all_relays_cut,
        long_total_outage,
        outage_with_a_full_disk,
    ],
    [consumer_stopped, consumer_killed, consumer_frozen],
]


def episodes(rng):
    """Yield one fault of each group. All of a group's faults come before any is repeated."""

    def shuffled_forever(group):
        while True:
            yield from rng.sample(group, len(group))

    return zip(*map(shuffled_forever, GROUPS), strict=True)
