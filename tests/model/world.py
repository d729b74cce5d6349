"""The clock, the nodes, and a record of what has become of each message."""

import heapq
import itertools
import random
import sys
from collections import Counter

from simplensq import backoff
from simplensq._net import sockets
from simplensq._runtime import clock
from tests.model.network import Link, Socket
from tests.model.nsqd import Nsqd, Stored
from tests.support.paths import Path


class World:
    """Each node is behind a link of its own, and has a clock of its own."""

    def __init__(self, monkeypatch, seed=0, nodes=1, round_trip=0.0002, **flags):
        self.now = 1000.0
        self.rng = random.Random(seed)
        self.monkeypatch = monkeypatch
        self._events, self.order = [], itertools.count()
        self.nodes = [
            Nsqd(
                self,
                f"127.0.0.1:{1 + index}",
                Link(self, Path(round_trip), seed=f"{seed} {index}"),
                clock_error=3600 * (index - 1),
                **flags,
            )
            for index in range(nodes)
        ]
        self.tries = Counter()
        """How often each body has reached a handler."""
        self.calls = []
        """The time, the body and the attempts of each call of a handler."""
        self.done = {}
        """When each body was handled with success."""
        self.dead_letters = []
        self.published = {}
        for name, module in list(sys.modules.items()):
            if (
                name.startswith("simplensq.")
                and module is not clock
                and "monotonic" in vars(module)
            ):
                monkeypatch.setattr(module, "monotonic", lambda: self.now)
        monkeypatch.setattr(backoff, "chance", self.rng.random)
        monkeypatch.setattr(sockets, "unacknowledged", Socket.unacknowledged)

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self.order), action))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
            # Commands that reach two nodes at one moment have no order.
            is_moment_over = not self._events or self._events[0][0] > self.now
            if is_moment_over and until():
                return True
        self.now = end
        return False

    def publish(self, count, node=0, size=0, age=0):
        """Put messages on a node, as if they had been published `age` seconds ago."""
        for _ in range(count):
            body = (b"%d" % len(self.published)).ljust(size, b".")
            self.published[body] = self.now
            self.nodes[node].put(Stored(b"%016x" % len(self.published), body, self.now - age))

    def publish_at_random(self, rate, seconds, **details):
        """Plan a Poisson process over all the nodes."""

        def publish():
            self.publish(1, **{"node": self.rng.randrange(len(self.nodes)), **details})

        time = 0
        while (time := time + self.rng.expovariate(rate)) < seconds:
            self.after(time, publish)

    def is_all_done(self):
        return len(self.done) + len(self.dead_letters) >= len(self.published)

    def count_done(self, since):
        return sum(when >= since for when in self.done.values())

    def latencies(self, since=0):
        waits = ((self.published[body], when) for body, when in self.done.items())
        return sorted(when - began for began, when in waits if began >= since)
