"""A topic, which numbers its messages and copies each to all of its channels."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable

from simplensq.testing.embedded.nsqd.channel import Channel
from simplensq.testing.embedded.nsqd.client import Message
from simplensq.testing.embedded.nsqd.options import Options
from simplensq.wire.names import EPHEMERAL


class Topic:
    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.ephemeral = name.endswith(EPHEMERAL)
        self.paused = False
        self.channels: dict[str, Channel] = {}
        self.backlog: deque[tuple[Message, float]] = deque()  # With delays yet to start.
        self.message_count = self.message_bytes = 0
        self._options = options
        self._last_id = 0

    def publish(self, bodies: Iterable[bytes], delay: float = 0) -> None:
        now = time.time_ns()
        # Milliseconds, node and sequence, as in nsqd: ids collide across topics and nodes.
        first_id = (now >> 20) << 22 | self._options.node_id << 12
        for body in bodies:
            self._last_id = max(self._last_id + 1, first_id)
            self.backlog.append((Message(f"{self._last_id:016x}", now, body), delay))
            self.message_count += 1
            self.message_bytes += len(body)
        self.pass_on()
        while self.ephemeral and len(self.backlog) > self._options.mem_queue_size:
            self.backlog.pop()

    def pass_on(self) -> None:
        """Move the backlog to the channels, if there are any."""
        while self.backlog and self.channels and not self.paused:
            message, delay = self.backlog.popleft()
            for channel in self.channels.values():
                channel.put(message, delay)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.pass_on()

    def empty(self) -> None:
        self.backlog.clear()

    def shut_down(self) -> None:
        """Keep only what nsqd's disk would."""
        for channel in self.channels.values():
            channel.shut_down()
        self.channels = {name: each for name, each in self.channels.items() if not each.ephemeral}
        self.backlog = deque((message, 0) for message, _ in self.backlog)
        self.message_count = self.message_bytes = 0
