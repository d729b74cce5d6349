"""The nsqd nodes of one case: loading them, and asking them what really happened."""

import contextlib
import random
import socket
import struct
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice
from statistics import mean

from benchmarks.bodies import as_json, make_bodies, stamp
from benchmarks.cases import MIB, MOST_MESSAGES, Case
from benchmarks.contenders import with_bare as bare
from benchmarks.contenders.job import CHANNEL, LARGEST_OUTPUT_BUFFER, LIST_LENGTH
from benchmarks.usage import children_named, cpu_seconds
from simplensq.admin import ChannelStats, TopicStats
from simplensq.errors import ServerError
from simplensq.testing import Cluster

SOCKET_TIMEOUT = 10
MOST_UNCONFIRMED = 1000
_BUS_TRIALS = ("bus", "idle")


class Servers:
    def __init__(self, case: Case, cluster: Cluster) -> None:
        self._case = case
        self._nodes = cluster.nsqds
        self._pids = children_named("nsqd")
        self._bodies = make_bodies(case.sizes)
        self._topics_used = 0
        self.addresses = [node.tcp_address for node in self._nodes]
        self.http_addresses = [node.http_address for node in self._nodes]
        self.lookupd = ",".join(node.http_address for node in cluster.lookupds)
        self.ca_file = cluster.ca_file if case.transport == "tls" else ""
        self._loaded = self.addresses[:1] if case.all_on_one else self.addresses
        self.topic = ""

    @contextlib.contextmanager
    def fresh_topic(self) -> Iterator[None]:
        self._topics_used += 1
        self.topic = f"bench{self._topics_used}"
        try:
            yield
        finally:
            for node in self._nodes:
                for topic in node.admin.stats().topics:
                    with contextlib.suppress(ServerError):  # An ephemeral one may be gone.
                        node.admin.delete_topic(topic.name)

    def create_channel(self, topic: str = "") -> None:
        for node in self._nodes:
            node.admin.create_topic(topic or self.topic)
            node.admin.create_channel(topic or self.topic, CHANNEL)

    def spare(self) -> int:
        """Return how many messages nsqd's output buffers can hold back at the end of a backlog.

        Those wait up to 250 ms for a timer, which would distort a run of a second. So a backlog
        has this many more than are timed.
        """
        frame_size = bare.BODY_OFFSET + min(self._case.sizes)
        return len(self._loaded) * (LARGEST_OUTPUT_BUFFER // frame_size + 1)

    def load(self, count: int, topic: str = "") -> None:
        """Publish this many messages as quickly as possible. For the bus, they are JSON."""
        length = max(1, min(LIST_LENGTH, int(MIB / mean(self._case.sizes))))
        bodies = cycle(
            map(as_json, self._bodies) if self._case.trial in _BUS_TRIALS else self._bodies
        )
        for index, address in enumerate(self._loaded):
            share = len(range(index, count, len(self._loaded)))
            with self._connect(address) as sock:
                for sent in range(0, share, length):
                    batch = list(islice(bodies, min(length, share - sent)))
                    sock.sendall(bare.mpub((topic or self.topic).encode(), batch))
                    bare.confirm(sock)

    def pace(self, count: int) -> None:
        """Publish time-stamped messages at the case's rate, each to a node chosen at random."""
        rate, burst, rng = self._case.rate, self._case.burst, random.Random(self._topics_used)
        if burst == 1:
            times = list(accumulate(rng.expovariate(rate) for _ in range(count)))
        else:
            times = [(number - number % burst) / rate for number in range(count)]
        topic, bodies = self.topic.encode(), cycle(self._bodies)
        with contextlib.ExitStack() as stack:
            socks = [stack.enter_context(self._connect(address)) for address in self.addresses]
            unconfirmed = dict.fromkeys(socks, 0)
            start, sent = time.monotonic(), 0
            while sent < count:
                time.sleep(max(0, start + times[sent] - time.monotonic()))
                due = max(bisect_right(times, time.monotonic() - start) - sent, 1)
                sent += due
                for sock, share in Counter(rng.choices(socks, k=due)).items():
                    # Replies are read late, so as not to wake while the consumer is being timed.
                    if unconfirmed[sock] >= MOST_UNCONFIRMED:
                        bare.confirm(sock, unconfirmed[sock])
                        unconfirmed[sock] = 0
                    now = time.monotonic_ns()
                    sock.sendall(bare.mpub(topic, [stamp(b, now) for b in islice(bodies, share)]))
                    unconfirmed[sock] += 1
            for sock, replies in unconfirmed.items():
                if replies:
                    bare.confirm(sock, replies)

    def published(self, topic: str = "") -> int:
        return sum(each.message_count for each in self._topics(topic))

    def waiting(self) -> int:
        return sum(channel.depth for channel in self._channels())

    def finished(self) -> int:
        return sum(c.message_count - c.depth - c.in_flight - c.deferred for c in self._channels())

    def count_ready_connections(self) -> int:
        return sum(client.ready_count > 0 for c in self._channels() for client in c.clients)

    def cpu_seconds(self) -> float:
        return sum(map(cpu_seconds, self._pids))

    def _topics(self, name: str = "") -> Sequence[TopicStats]:
        only = name or self.topic if self._case.topics == 1 else None
        return [topic for node in self._nodes for topic in node.admin.stats(only).topics]

    def _channels(self) -> Sequence[ChannelStats]:
        return [channel for topic in self._topics() for channel in topic.channels]

    def _connect(self, address: str) -> socket.socket:
        sock = bare.connect(address)
        # Python's own timeout would make the socket non-blocking, which defeats MSG_WAITALL.
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SOCKET_TIMEOUT, 0))
        return sock


@contextlib.contextmanager
def start(case: Case) -> Iterator[Servers]:
    """Run the case's nodes, with room for the largest backlog in memory."""
    with Cluster(
        nsqds=case.nodes,
        lookupds=int("simplensq:lookupd" in case.entries),
        backend="binary",
        tls=case.transport == "tls",
        nsqd_flags=[f"--mem-queue-size={MOST_MESSAGES + 10_000}"],
    ) as cluster:
        yield Servers(case, cluster)
