"""The servers, the relays in front of them and the workers, set up and watched."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from simplensq.testing import Cluster
from tests.chaos.crew import PATIENCE, Worker, add_up
from tests.chaos.worker import CHANNEL, TOPIC
from tests.support.relay import Relay

SECRET = "chaos"
FLAGS = ["--mem-queue-size=100"]  # So that there are disk queues to replay after a kill.
PUBLISHERS = ["snappy", "deflate", None]  # The last has a spool.
CONSUMERS = ["snappy", "deflate", None]


class Gate(Relay):
    """A relay that can also turn everyone away."""

    _is_shut = False

    @contextmanager
    def shut(self):
        self._is_shut = True
        self.cut()
        yield
        self._is_shut = False

    @contextmanager
    def stalled(self):
        self.stall()
        yield
        self.resume()

    def _connect(self, client):
        if not self._is_shut:
            super()._connect(client)


class Stage:
    """Everything that it starts ends with `stack`."""

    def __init__(self, stack, *, backend, seed, rate, capacity, sabotage):
        self.rate = rate
        self.cluster = cluster = stack.enter_context(
            Cluster(nsqds=3, lookupds=2, backend=backend, tls=True, auth=SECRET, nsqd_flags=FLAGS)
        )
        self.gates = {node: stack.enter_context(Gate(node.tcp_address)) for node in cluster.nsqds}
        address_map = {node.tcp_address: gate.address for node, gate in self.gates.items()}
        for node in cluster.lookupds:
            self.gates[node] = stack.enter_context(Gate(node.http_address))
        for node in cluster.nsqds:
            node.admin.create_topic(TOPIC)
            node.admin.create_channel(TOPIC, CHANNEL)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="chaos-")))

        def hire(role, index, compression, **job):
            client = {
                "lookupd": [self.gates[node].address for node in cluster.lookupds],
                "address_map": address_map,
                "auth_secret": SECRET,
                "compression": compression,
                "client_id": f"{role}{index}",
            }
            if role == "publisher" and index == len(PUBLISHERS) - 1:
                client["spool"] = str(folder / "spool.db")
            orders = {"role": role, "job": job, "ca_file": cluster.ca_file, "sabotage": sabotage}
            worker = Worker(f"{role}{index}", folder, capacity, client=client, **orders)
            stack.callback(worker.kill)
            worker.start()
            return worker

        step = len(PUBLISHERS)
        self.publishers = [
            hire("publisher", i, codec, first=i, step=step, rate=rate // step, seed=f"{seed} {i}")
            for i, codec in enumerate(PUBLISHERS)
        ]
        self.consumers = [hire("consumer", i, codec) for i, codec in enumerate(CONSUMERS)]
        self.veterans = [*self.publishers, self.consumers[0]]
        """The workers that last the whole run, so that a leak in them would show."""

    def count_confirmed(self):
        return sum(worker.counts().count(1) for worker in self.publishers)

    def confirmed_numbers(self):
        return set(add_up(self.publishers))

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
        """Return the seconds until publishing, and consuming, are in full flow.

        That is when every node has taken a new message, and when every consumer has finished one
        from every node.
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
            if waited > PATIENCE:
                side = "consuming" if publishing else "publishing"
                raise TimeoutError(f"{side} was not in full flow after {PATIENCE} s")
        return publishing, consuming

    def is_drained(self):
        for topic in map(topic_stats, self.cluster.nsqds):
            channel = topic.channel(CHANNEL)
            if topic.depth or channel.depth or channel.in_flight or channel.deferred:
                return False
        return True


def topic_stats(node):
    return node.admin.stats(TOPIC).topic(TOPIC)


def wait_until(condition, complaint, patience=PATIENCE):
    """Wait for `condition` to hold twice running: nsqd's counts miss a message on the move."""
    deadline, streak = time.monotonic() + patience, 0
    while streak < 2:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{complaint} after {patience:.0f} s")
        time.sleep(0.05)
        streak = streak + 1 if condition() else 0


def _active_consumers(old, new):
    finished = {c.remote_address: c.finish_count for c in old.channel(CHANNEL).clients}
    clients = new.channel(CHANNEL).clients
    return {c.client_id for c in clients if c.finish_count > finished.get(c.remote_address, 0)}
