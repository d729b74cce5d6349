"""Recording what is published to a topic, without taking it from the service under test.

The spy has a channel of its own on every nsqd, and reads it when the test asks for the bodies.

nsqd keeps the messages of a topic for its first channel. If the spy's channel is the first, it
gets messages that nsqd would have kept for the service. So the spy watches for a second channel,
and then publishes those messages again. If none appears, it does so when it is closed.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

from simplensq import Client, Message
from simplensq._runtime import checks
from simplensq.admin import ChannelStats, TopicStats
from simplensq.errors import NSQError
from simplensq.testing import _waiting as waiting
from simplensq.testing._node import LookupdNode, NsqdNode, ignore_not_found, running, topic_stats

_POLL_INTERVAL = 0.02


class Spy:
    """Records the messages of one topic. :meth:`Cluster.spy` and ``nsq_spy`` make one.

    :ivar topic: The topic that it records.
    """

    topic: str

    def __init__(
        self,
        topic: str,
        nsqds: list[NsqdNode],
        lookupds: list[LookupdNode],
        connect: Callable[[NsqdNode], Client],
    ) -> None:
        self.topic = topic
        self._channel = f"simplensq-spy-{os.urandom(4).hex()}"
        self._lookupds = lookupds
        self._connect = connect
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._bodies: list[bytes] = []
        self._nsqds = nsqds
        self._republished = {nsqd: Counter[bytes]() for nsqd in nsqds}
        # For each nsqd where the spy's channel is the only one, the messages read from it.
        self._taken: dict[NsqdNode, list[Message]] = {}
        for nsqd in running(nsqds):
            nsqd.admin.create_topic(topic)
            if not self._other_channels(nsqd._topic_stats(topic)):
                self._taken[nsqd] = []
            nsqd.admin.create_channel(topic, self._channel)
        threading.Thread(target=self._watch, name="simplensq-spy", daemon=True).start()

    def __repr__(self) -> str:
        return f"<Spy on {self.topic!r}>"

    @property
    def bodies(self) -> list[bytes]:
        """The bodies of the messages published so far. A delayed message counts once it is due."""
        with self._lock:
            if not self._closed.is_set():
                self._read(running(self._nsqds))
            return list(self._bodies)

    def wait_for(self, n: int, timeout: float = waiting.PATIENCE) -> list[bytes]:
        """Wait until there are at least ``n`` messages, and return all the bodies.

        After ``timeout`` seconds, raise an ``AssertionError`` that shows the bodies so far and
        the state of the topic.
        """
        __tracebackhide__ = True
        checks.integer("n", n, least=0)
        for _ in waiting.attempts(checks.seconds("timeout", timeout)):
            if len(bodies := self.bodies) >= n:
                return bodies
        shown = "".join(f"  {body!r:.200}\n" for body in bodies[:20])
        raise AssertionError(
            f"topic {self.topic!r} got {len(bodies)} of {n} messages in {timeout:g} s\n"
            f"{shown}{waiting.describe(topic_stats(self._nsqds, self.topic))}"
        )

    def close(self) -> None:
        """Stop recording, and delete the spy's channel. :attr:`bodies` can still be read."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._read(running(self._nsqds))
            self._republish()
            for lookupd in running(self._lookupds):
                ignore_not_found(lookupd.admin.delete_channel, self.topic, self._channel)
            for nsqd in running(self._nsqds):
                ignore_not_found(nsqd.admin.delete_channel, self.topic, self._channel)
                taken = self._taken.pop(nsqd, [])
                if not self._other_channels(nsqd._topic_stats(self.topic)):
                    self._publish(nsqd, taken)

    def _watch(self) -> None:
        while self._taken and not self._closed.wait(_POLL_INTERVAL):
            # The test may be stopping an nsqd. The next attempt will come soon.
            with suppress(NSQError):
                self._republish()

    def _republish(self) -> bool:
        """Publish again what another channel has missed. Return whether nothing is left to do."""
        is_done = True
        for nsqd in running(list(self._taken)):
            if self._other_channels(nsqd._topic_stats(self.topic)):
                with self._lock:
                    is_done &= nsqd not in self._taken or self._republish_on(nsqd)
        return is_done

    def _republish_on(self, nsqd: NsqdNode) -> bool:
        topic = nsqd._topic_stats(self.topic)
        with ExitStack() as stack:
            if topic and not topic.paused:  # The counts of the channels must not change now.
                nsqd.admin.pause_topic(self.topic)
                stack.callback(nsqd.admin.unpause_topic, self.topic)
            topic = nsqd._topic_stats(self.topic)
            own, others = topic and topic.channel(self._channel), self._other_channels(topic)
            if own and own.deferred:
                return False  # A delayed message cannot be read until it is due.
            self._read([nsqd])
            # The first of the other channels got the newest messages. Ids grow with time.
            taken = sorted(self._taken[nsqd])
            shared = max((channel.message_count for channel in others), default=0)
            self._publish(nsqd, taken[: max(len(taken) - shared, 0)])
            del self._taken[nsqd]
        return True

    def _read(self, nsqds: list[NsqdNode]) -> None:
        """Read and finish the messages that are waiting for the spy."""
        received = []
        for nsqd in nsqds:
            if not (count := self._count_waiting(nsqd)):
                continue
            with self._connect(nsqd) as nsq:
                for message in nsq.subscribe(
                    self.topic, self._channel, limit=count, idle_timeout=1
                ):
                    if self._republished[nsqd][message.body]:
                        self._republished[nsqd][message.body] -= 1
                    else:
                        received.append(message)
                        self._taken.get(nsqd, []).append(message)
                    message.finish()
        received.sort(key=lambda message: message.timestamp)
        self._bodies += (message.body for message in received)

    def _count_waiting(self, nsqd: NsqdNode) -> int:
        for _ in waiting.attempts(1):
            topic = nsqd._topic_stats(self.topic)
            if not topic or topic.paused or not topic.depth or not topic.channel(self._channel):
                break  # Until then, nsqd is still copying messages from the topic to the channel.
        channel = topic.channel(self._channel) if topic else None
        return channel.depth if channel else 0

    def _publish(self, nsqd: NsqdNode, messages: list[Message]) -> None:
        if bodies := [message.body for message in messages]:
            with self._connect(nsqd) as nsq:
                nsq.publish_many(self.topic, bodies)
            self._republished[nsqd].update(bodies)

    def _other_channels(self, topic: TopicStats | None) -> list[ChannelStats]:
        return [each for each in topic.channels if each.name != self._channel] if topic else []
