"""The servers, the relays in front of them and the workers, set up and watched."""

import math
import random
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from simplensq.testing import Cluster
from tests.chaos.processes import TIMEOUT, Worker, total_counts
from tests.chaos.worker import CHANNEL, TOPIC
from tests.support.disks import small_disk
from tests.support.paths import Path as NetworkPath
from tests.support.relay import Relay

SECRET = "chaos"
FLAGS = ["--mem-queue-size=100"]  # So that there are disk queues to replay after a kill.
PUBLISHERS = ["snappy", "deflate", None]  # The last has a spool.
CONSUMERS = ["snappy", "deflate", None]
SPOOL_DISK = 32 << 20
COLLAPSE = 8
"""Seconds for which a node with a backlog may deliver less than half of what it is offered."""


class FaultyRelay(Relay):
    """A relay that can also close every connection, new ones included."""

    _is_refusing = False

    @contextmanager
    def refusing(self):
        self._is_refusing = True
        self.cut()
        yield
        self._is_refusing = False

    @contextmanager
    def stalled(self):
        self.stall()
        yield
        self.resume()

    def _connect(self, client):
        if not self._is_refusing:
            super()._connect(client)


class Deployment:
    """Starts the servers, relays and workers of a run. Closing `stack` stops them all."""

    def __init__(self, stack, *, backend, seed, rate, capacity, bugs):
        self.rate = rate
        self.cluster = cluster = stack.enter_context(
            Cluster(nsqds=3, lookupds=2, backend=backend, tls=True, auth=SECRET, nsqd_flags=FLAGS)
        )
        self.relays = {
            node: stack.enter_context(FaultyRelay(node.tcp_address, path=NetworkPath(0)))
            for node in cluster.nsqds
        }
        address_map = {node.tcp_address: relay.address for node, relay in self.relays.items()}
        stack.enter_context(_changing_routes(list(self.relays.values()), random.Random(seed)))
        for node in cluster.lookupds:
            self.relays[node] = stack.enter_context(FaultyRelay(node.http_address))
        for node in cluster.nsqds:
            node.admin.create_topic(TOPIC)
            node.admin.create_channel(TOPIC, CHANNEL)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="chaos-")))
        self.spool = folder / "disk" / "spool.db"
        self.spool.parent.mkdir()
        self.has_small_disk = stack.enter_context(small_disk(self.spool.parent, SPOOL_DISK))

        def start_worker(role, index, compression, **job):
            client = {
                "lookupd": [self.relays[node].address for node in cluster.lookupds],
                "address_map": address_map,
                "auth_secret": SECRET,
                "compression": compression,
                "client_id": f"{role}{index}",
            }
            if role == "publisher" and index == len(PUBLISHERS) - 1:
                client["spool"] = str(self.spool)
            arguments = {"role": role, "job": job, "ca_file": cluster.ca_file, "bugs": bugs}
            worker = Worker(f"{role}{index}", folder, capacity, client=client, **arguments)
            stack.callback(worker.kill)
            worker.start()
            return worker

        step = len(PUBLISHERS)
        self.publishers = [
            start_worker(
                "publisher", i, codec, first=i, step=step, rate=rate // step, seed=f"{seed} {i}"
            )
            for i, codec in enumerate(PUBLISHERS)
        ]
        self.consumers = [start_worker("consumer", i, codec) for i, codec in enumerate(CONSUMERS)]
        self.long_lived = [*self.publishers, self.consumers[0]]
        """The workers that last the whole run, so that a leak in them would show."""

    def count_confirmed(self):
        return sum(worker.counts().count(1) for worker in self.publishers)

    def confirmed_numbers(self):
        return set(total_counts(self.publishers))

    def await_handling(self, except_for):
        """Return the numbers confirmed so far, once the consumers have handled them all."""
        confirmed = self.confirmed_numbers()
        missing = confirmed - except_for

        def is_done():
            for counts in (worker.counts() for worker in self.consumers):
                missing.difference_update([number for number in missing if counts[number]])
            return not missing

        with suppress(TimeoutError):  # The verdict names those that are never handled.
            wait_until(is_done, "messages were not handled")
        return confirmed

    def await_traffic(self):
        """Return the seconds until publishing has resumed, and until consuming has.

        Publishing has resumed when every node has taken a new message. Consuming has when every
        consumer has finished a message from every node.
        """
        began = time.monotonic()
        before = {node: topic_stats(node) for node in self.cluster.nsqds}
        names = {worker.name for worker in self.consumers}
        publishing = consuming = None
        while publishing is None or consuming is None:
            time.sleep(0.05)
            pairs = [(old, topic_stats(node)) for node, old in before.items()]
            waited = time.monotonic() - began
            if all(new.message_count > old.message_count for old, new in pairs):
                publishing = publishing or waited
            if all(_active_consumers(old, new) >= names for old, new in pairs):
                consuming = consuming or waited
            for worker in self.publishers + self.consumers:
                worker.check_alive()
            if waited > TIMEOUT:
                side = "consuming" if publishing else "publishing"
                raise TimeoutError(f"{side} had not resumed after {TIMEOUT} s")
        return publishing, consuming

    def await_catching_up(self):
        """Return the seconds until no node holds more than a second of its share of messages."""
        began, share = time.monotonic(), self.rate / len(self.cluster.nsqds)
        marks = {}  # For each node that is behind: a time, and what it had delivered by then.
        while True:
            now = time.monotonic()
            for node in self.cluster.nsqds:
                channel = topic_stats(node).channel(CHANNEL)
                delivered = channel.message_count - channel.depth
                since, before = marks.setdefault(node, (now, delivered))
                if channel.depth <= share:
                    del marks[node]
                elif now > since + COLLAPSE:
                    if (rate := (delivered - before) / (now - since)) < share / 2:
                        raise TimeoutError(f"throughput stayed collapsed, at {rate:.0f} a second")
                    marks[node] = now, delivered
            if not marks:
                return now - began
            if now > began + 4 * TIMEOUT:
                raise TimeoutError("throughput stayed collapsed, as the consumers never caught up")
            time.sleep(0.05)

    def is_drained(self):
        for topic in map(topic_stats, self.cluster.nsqds):
            channel = topic.channel(CHANNEL)
            if topic.depth or channel.depth or channel.in_flight or channel.deferred:
                return False
        return True


@contextmanager
def _changing_routes(relays, rng):
    """Give each relay another delay and rate about once a second, until the block ends."""

    def change():
        while not is_over.wait(rng.uniform(0, 0.6)):
            round_trip = rng.choice([0, 0.005, 0.02, 0.06])
            jitter, rate = rng.choice([0, 0.02]), rng.choice([math.inf, 3e6, 5e5])
            rng.choice(relays).path = NetworkPath(round_trip, jitter, rate)

    is_over, thread = threading.Event(), threading.Thread(target=change)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def topic_stats(node):
    return node.admin.stats(TOPIC).topic(TOPIC)


def wait_until(condition, failure, timeout=TIMEOUT):
    """Wait for `condition` to hold twice in a row, as nsqd does not count a message in transit."""
    deadline, streak = time.monotonic() + timeout, 0
    while streak < 2:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} after {timeout:.0f} s")
        time.sleep(0.05)
        streak = streak + 1 if condition() else 0


def _active_consumers(old, new):
    finished = {c.remote_address: c.finish_count for c in old.channel(CHANNEL).clients}
    clients = new.channel(CHANNEL).clients
    return {c.client_id for c in clients if c.finish_count > finished.get(c.remote_address, 0)}
