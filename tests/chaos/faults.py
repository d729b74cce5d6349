"""The faults. Each is a context manager: entering breaks something, and leaving mends it."""

import signal
import time
from contextlib import ExitStack, contextmanager

from tests.chaos.stage import topic_stats, wait_until
from tests.chaos.worker import CHANNEL, TIMERS


@contextmanager
def _stopped(node):
    node.stop()
    yield
    node.start()


@contextmanager
def nsqd_restarted(stage, dice):
    """The package's docstring says why its connections go first."""
    node = dice.choice(stage.cluster.nsqds)
    with stage.gates[node].shut():
        wait_until(lambda: not topic_stats(node).channel(CHANNEL).clients, "nsqd kept a consumer")
        with _stopped(node):
            yield


@contextmanager
def nsqd_killed(stage, dice):
    node = dice.choice(stage.cluster.nsqds)
    node.kill()
    yield
    node.start()


@contextmanager
def nsqd_frozen(stage, dice):
    node = dice.choice(stage.cluster.nsqds)
    node.freeze()
    yield
    node.thaw()


def relay_stalled(stage, dice):
    return stage.gates[dice.choice(stage.cluster.nsqds)].stalled()


@contextmanager
def all_relays_cut(stage, dice, timeouts=1):
    """It outlasts the timeout, so that publishers are told what is unconfirmed, or spool it."""
    with ExitStack() as stack:
        for node in stage.cluster.nsqds:
            stack.enter_context(stage.gates[node].shut())
        mend_at = time.monotonic() + timeouts * TIMERS["timeout"] + 0.3
        yield
        time.sleep(max(mend_at - time.monotonic(), 0))


def long_total_outage(stage, dice):
    """It lasts 6 s in a short run and 30 s in a full one."""
    return all_relays_cut(stage, dice, timeouts=3 * stage.rate // 2000)


def lookupd_stopped(stage, dice):
    return _stopped(dice.choice(stage.cluster.lookupds))


@contextmanager
def all_lookupds_stopped(stage, dice):
    first, second = stage.cluster.lookupds
    with _stopped(first), _stopped(second):
        yield


def lookupd_hung(stage, dice):
    return stage.gates[dice.choice(stage.cluster.lookupds)].stalled()


@contextmanager
def consumer_stopped(stage, dice):
    worker = _expendable(stage, dice)
    worker.signal(signal.SIGTERM)
    yield
    worker.wait()
    worker.start()


@contextmanager
def consumer_killed(stage, dice):
    """Its successor has to subscribe in the midst of the other faults."""
    worker = _expendable(stage, dice)
    worker.kill()
    worker.start()
    yield


@contextmanager
def consumer_frozen(stage, dice):
    worker = dice.choice(stage.consumers)
    worker.signal(signal.SIGSTOP)
    yield
    worker.signal(signal.SIGCONT)


def _expendable(stage, dice):
    return dice.choice([worker for worker in stage.consumers if worker not in stage.veterans])


# lookupd comes first and so is mended last, when every nsqd is there to register with it.
GROUPS = [
    [lookupd_stopped, all_lookupds_stopped, lookupd_hung],
    [nsqd_restarted, nsqd_killed, nsqd_frozen, relay_stalled, all_relays_cut, long_total_outage],
    [consumer_stopped, consumer_killed, consumer_frozen],
]


def episodes(dice):
    """Yield one fault of each group. Each group is dealt like a deck, so none is left out."""

    def deal(group):
        while True:
            yield from dice.sample(group, len(group))

    return zip(*map(deal, GROUPS), strict=True)
