"""The prefetched messages of one subscription, and the readers that wait for them."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from simplensq._consumer.connection import Connection
from simplensq._wire import frames
from simplensq.message import Acknowledger, Message


class Arrival:
    """What the messages of one read share, so that each costs little more than its pair."""

    return_at = math.inf
    """When its messages are handed back, if no reader has taken them. ``HandBack`` sets it."""
    is_surplus = False
    """More came than the loop had asked for, as idle slots were used. ``HandBack`` sets it."""
    review_at = -math.inf
    """None of its messages needs a TOUCH or times out before this. ``Timeouts`` sets it."""

    def __init__(
        self, connection: Connection, acks: Acknowledger, read: frames.Frames, now: float
    ) -> None:
        self.connection = connection
        self.acks = acks
        self.received_at = now
        self.ids = connection.message_ids(read)
        self.size_each = read.size / len(read.ids)
        self.touched_until: dict[str, float] = {}
        """When each message that has been touched times out. ``InFlight`` sets it."""
        self.redeliveries: dict[str, int] = {}
        """The attempts of each message that is not on its first."""
        if frames.has_redeliveries(read.stamps):
            for message_id, stamp in zip(self.ids, read.stamps, strict=True):
                if (attempts := frames.read_stamp(stamp)[1]) != 1:
                    self.redeliveries[message_id] = attempts
        self._stamps = read.stamps
        self._index: dict[str, bytes] | None = None

    def attempts(self, message_id: str) -> int:
        return self.redeliveries.get(message_id, 1)

    def timestamp(self, message_id: str) -> float:
        if self._index is None:
            self._index = dict(zip(self.ids, self._stamps, strict=True))
        return frames.read_stamp(self._index[message_id])[0] / 1e9

    def deadline(self, message_id: str) -> float:
        """Return when nsqd times the message out."""
        first = self.received_at + self.connection.terms.msg_timeout
        return self.touched_until.get(message_id, first)


Entry = tuple[Message, Arrival]
"""The reader joins the two. That is cheaper than doing it for many messages in advance."""


class Signal(enum.Enum):
    """What the I/O thread tells a reader that is waiting."""

    MESSAGES = enum.auto()
    """Look at the buffer again."""
    YIELD_BATCH = enum.auto()
    """No more messages can come for now, so yield the batch as it is."""
    END = enum.auto()


class Wait:
    """One wait for messages. A signal for an earlier wait cannot be mistaken for its own."""

    __slots__ = ("count", "has_batch", "notify", "outcome")

    def __init__(self, count: int, has_batch: bool, notify: Callable[[None], object]) -> None:
        self.count = count
        self.has_batch = has_batch
        self.notify = notify
        self.outcome: Signal | Exception | None = None

    def end(self, outcome: Signal | Exception) -> None:
        """Wake the reader, from the I/O thread. Part of a batch is yielded before any end."""
        is_final = outcome is not Signal.MESSAGES
        self.outcome = Signal.YIELD_BATCH if is_final and self.has_batch else outcome
        self.notify(None)


class Reader:
    """One running loop. Its own thread writes its fields, except for ``is_cancelled``."""

    __slots__ = ("batch", "clock", "is_cancelled", "message", "thread", "wait")

    def __init__(self) -> None:
        self.message: Message | None = None
        self.batch: Sequence[Message] = ()
        self.wait: Wait | None = None
        self.is_cancelled = False
        self.thread = 0
        self.clock = 0.0, math.inf
        """Its seconds of work up to its last wait, and when that wait ended."""

    @property
    def in_hand(self) -> Sequence[Message]:
        """What the loop body is working on."""
        message = self.message
        return self.batch if message is None else (message,)

    def cancel(self) -> None:
        """End the loop at its present or next wait. Any thread may call this."""
        self.is_cancelled = True
        if wait := self.wait:
            wait.notify(None)


class Turn:
    """What a subscription finds at the start of one turn of the I/O loop."""

    __slots__ = ("asked", "now", "readers", "round_trip", "waits")

    def __init__(self, buffer: Buffer, now: float, round_trip: float) -> None:
        self.now = now
        self.round_trip = round_trip
        """The longest of any connection."""
        self.readers = [*buffer.readers.copy()]
        self.waits: list[Wait] = []
        self.asked = 0
        """How many messages those waits are for."""
        for reader in self.readers:
            if (wait := reader.wait) and wait.outcome is None:
                self.waits.append(wait)
                self.asked += wait.count


class Buffer:
    """A prefetched message is in one of three queues. The methods are for the I/O thread."""

    def __init__(self) -> None:
        self.messages: deque[Entry] = deque()
        """Readers pop from this one."""
        self.withheld: deque[Entry] = deque()
        """A rule releases these into ``messages``, and only for a reader that is waiting."""
        self.stale: deque[Entry] = deque()
        """These may have timed out, so they are only waiting to be handed back."""
        self.added = 0
        """Messages that have been taken or are waiting. Those withdrawn are not counted."""
        self.size = 0.0
        """About how many bytes of messages were waiting at the last ``update_size``."""
        self._sizes: deque[tuple[int, float]] = deque()  # ``added`` after each read; its bytes.

        self.readers: dict[Reader, None] = {}
        """Each reader adds and removes itself."""
        self.skipped = 0
        """Messages that were taken and not yielded. Readers add to it under the lock."""
        self.closed_by: set[Literal["pause", "stop"]] = set()
        """Readers take nothing unless this is empty. Any thread may add to it."""
        self.quorum = 1
        """How many readers must be waiting for the subscription to be idle. ``run`` sets it."""
        self.hold_for = 0.0
        """Seconds for which a new message is kept at least. The bus sets it, if turns are late."""
        self.opens_at = -math.inf
        """A reader that has had to wait is not served before this. ``RateLimit`` sets it."""
        self.fresh_until = -math.inf
        """No message times out before this, so readers may take them. ``Delivery`` sets it."""
        self.wake_on_wait = True
        """A reader that starts to wait must wake the I/O thread. ``Delivery`` sets it."""

    def __len__(self) -> int:
        return len(self.messages) + len(self.withheld) + len(self.stale)

    @property
    def taken(self) -> int:
        """How many messages readers have taken so far."""
        return self.added - len(self)

    def waits(self) -> list[Wait]:
        """Return the waits that have not ended."""
        return Turn(self, 0, 0).waits

    def add(self, entries: list[Entry], queue: deque[Entry]) -> None:
        """Add messages of one read to one of the three queues."""
        if entries:
            size = entries[0][1].size_each * len(entries)
            self.added += len(entries)
            self.size += size
            self._sizes.append((self.added, size))
            queue.extend(entries)

    def update_size(self) -> None:
        """Subtract from ``size`` the reads that have been taken whole."""
        sizes = self._sizes
        if not (self.messages or self.withheld or self.stale):
            sizes.clear()
            self.size = 0.0
            return
        taken = self.taken
        while sizes and sizes[0][0] <= taken:
            self.size -= sizes.popleft()[1]

    def withdraw(
        self, is_chosen: Callable[[Message, Arrival], bool], *queues: deque[Entry]
    ) -> list[Entry]:
        """Remove the chosen messages from these queues or all, unless a reader is first."""
        chosen: list[Entry] = []
        for queue in queues or (self.messages, self.withheld, self.stale):
            kept: list[Entry] = []
            for entry in _pop_all(queue):
                (chosen if is_chosen(*entry) else kept).append(entry)
            queue.extend(kept)
        if chosen:
            self.added -= len(chosen)
            self.size = sum(len(message[1]) for message, _ in self._entries())
            self._sizes = deque([(self.added, self.size)])
        return chosen

    def ids(self) -> set[str]:
        return {message[0] for message, _ in self._entries()}

    def withhold_all(self) -> None:
        self.withheld.extendleft(reversed(_pop_all(self.messages)))

    def make_all_stale(self) -> None:
        self.stale.extend(_pop_all(self.messages) + _pop_all(self.withheld))

    def release(self, entries: list[Entry]) -> None:
        for entry in entries:
            with suppress(ValueError):  # Its connection has just been lost.
                self.withheld.remove(entry)
                self.messages.append(entry)

    def _entries(self) -> list[Entry]:
        entries = _pop_all(self.messages)  # A deque cannot be iterated while readers pop from it.
        self.messages.extend(entries)
        return [*entries, *self.withheld, *self.stale]


def _pop_all(queue: deque[Entry]) -> list[Entry]:
    entries = []
    with suppress(IndexError):
        while True:
            entries.append(queue.pop())
    return entries[::-1]
