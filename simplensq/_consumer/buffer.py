"""The prefetched messages of one subscription, and the readers that wait for them."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from simplensq._consumer.retries import Verdict
from simplensq.message import Message

if TYPE_CHECKING:
    from simplensq._consumer.in_flight import Arrival
    from simplensq._consumer.rate import RateLimit

Entry = tuple[Message, "Arrival"]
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
        """Wake the reader. One with part of a batch yields that before it ends or raises."""
        is_final = outcome is not Signal.MESSAGES
        self.outcome = Signal.YIELD_BATCH if is_final and self.has_batch else outcome
        self.notify(None)


class Reader:
    """One running loop. Only its own thread writes the fields that describe it."""

    __slots__ = ("batch", "clock", "counted", "is_cancelled", "message", "thread", "wait")

    def __init__(self) -> None:
        self.message: Message | None = None
        self.batch: Sequence[Message] = ()
        self.wait: Wait | None = None
        self.is_cancelled = False
        self.thread = 0
        self.clock = 0.0, math.inf
        """Its seconds of work up to its last wait, and when that wait ended."""
        self.counted = 0.0
        """The seconds of work that the I/O thread has taken note of."""

    @property
    def in_hand(self) -> Sequence[Message]:
        """What the loop body is working on."""
        message = self.message
        return self.batch if message is None else (message,)

    def cancel(self) -> None:
        """End the loop at its present or next wait."""
        self.is_cancelled = True
        if wait := self.wait:
            wait.end(Signal.END)


class Buffer:
    """Readers pop from ``messages``. The methods are for the I/O thread."""

    def __init__(self, rate: float | None = None) -> None:
        self.rate: RateLimit | None = None
        """If it is set, readers take messages only while they hold the lock."""
        if rate is not None:
            from simplensq._consumer.rate import RateLimit

            self.rate = RateLimit(rate)
        self.messages: deque[Entry] = deque()
        self.withheld: deque[Entry] = deque()
        """These move to ``messages`` only when a reader is waiting: retries, and all in backoff."""
        self.readers: dict[Reader, None] = {}
        self.is_paused = self.is_stopped = False
        self.is_open = True
        """It is neither paused nor stopped."""
        self.fresh_until = -math.inf
        """No message times out before this. After it, readers wait for the I/O thread to check."""
        self.wake_on_wait = True
        """A reader that starts to wait must wake the I/O thread."""
        self.quorum = 1
        """How many readers must be waiting for the subscription to count as idle."""
        self.skipped = 0
        """Messages that were taken and not yielded. The lock guards changes."""
        self.return_at = math.inf
        """No message is due to be handed back before this."""
        self.added = 0
        """Messages that have been taken or are waiting. Those withdrawn are not counted."""
        self._sizes: deque[tuple[int, float]] = deque()  # ``added`` after each read; its bytes.
        self.size = 0.0
        """About how many bytes of messages were waiting at the last ``update_size``."""

    def __len__(self) -> int:
        return len(self.messages) + len(self.withheld)

    @property
    def taken(self) -> int:
        """How many messages readers have taken so far."""
        return self.added - len(self.messages) - len(self.withheld)

    def is_throttled(self, now: float) -> bool:
        """Tell whether ``rate`` keeps the readers from taking a message now."""
        return self.rate is not None and now < self.rate.next_at

    def waits(self) -> list[Wait]:
        """Return the waits that have not ended."""
        waits = [reader.wait for reader in self.readers.copy()]
        return [wait for wait in waits if wait and wait.outcome is None]

    def update_is_open(self) -> None:
        """Any thread may call this. The second step undoes a race between resume and stop."""
        self.is_open = not (self.is_paused or self.is_stopped)
        if self.is_stopped:
            self.is_open = False

    def update_size(self) -> None:
        """Subtract from ``size`` the reads that have been taken whole."""
        sizes = self._sizes
        if not (self.messages or self.withheld):
            sizes.clear()
            self.size, self.return_at = 0.0, math.inf
            return
        taken = self.taken
        while sizes and sizes[0][0] <= taken:
            self.size -= sizes.popleft()[1]

    def add(self, entries: list[Entry], size_each: float, withhold: bool) -> None:
        """Add messages of one read."""
        if count := len(entries):
            if (return_at := entries[0][1].return_at) < self.return_at:
                self.return_at = return_at
            self.added += count
            self.size += size_each * count
            self._sizes.append((self.added, size_each * count))
            (self.withheld if withhold else self.messages).extend(entries)

    def withdraw(self, is_chosen: Callable[[Message, Arrival], bool]) -> list[Entry]:
        """Remove the chosen messages, except for any that a reader gets to first."""
        chosen: list[Entry] = []
        size = 0
        for queue in self.messages, self.withheld:
            kept: list[Entry] = []
            for entry in _pop_all(queue):
                (chosen if is_chosen(*entry) else kept).append(entry)
            size += sum(len(message[1]) for message, _ in kept)
            queue.extend(kept)
        if chosen:
            self.added -= len(chosen)
            self._sizes, self.size = deque([(self.added, size)]), size
        return chosen

    def ids(self) -> set[str]:
        entries = _pop_all(self.messages)  # A deque cannot be iterated while readers pop from it.
        self.messages.extend(entries)
        return {message.id for message, _ in (*entries, *self.withheld)}

    def withhold_all(self) -> None:
        self.withheld.extendleft(reversed(_pop_all(self.messages)))

    def release_first_deliveries(self, most: float) -> None:
        for entry in _pop_all(self.withheld):
            is_released = not (entry[0]._verdict or entry[1].is_stale) and len(self.messages) < most
            (self.messages if is_released else self.withheld).append(entry)

    def choose_withheld(self, count: int, allow_suspect: bool) -> list[Entry]:
        """Return up to ``count`` withheld messages to ``release``. At most one is a suspect."""
        chosen: list[Entry] = []
        for entry in self.withheld:
            if len(chosen) >= count:
                break
            if entry[1].is_stale:
                continue
            if entry[0]._verdict is not Verdict.SUSPECT:
                chosen.append(entry)
            elif allow_suspect and not chosen and not self.messages:
                return [self._choose_suspect(entry)]
        return chosen

    def _choose_suspect(self, first: Entry) -> Entry:
        """Let the nodes take turns to go first, from one crash to the next.

        Otherwise a node that answers sooner could bring the message that kills the process ahead
        of another node's innocent one every time.
        """
        fresh = (entry for entry in self.withheld if not entry[1].is_stale)
        suspects = (entry for entry in fresh if entry[0]._verdict is Verdict.SUSPECT)
        choose = min if first[1].attempts(first[0].id) % 2 else max
        return choose(suspects, key=lambda each: each[1].connection.target)

    def release(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry in self.withheld:  # It is not if its connection has just been lost.
                self.withheld.remove(entry)
                self.messages.append(entry)

    def verdicts_in_use(self, readers: list[Reader]) -> set[Verdict]:
        """Return the verdicts on what was last released, and on what the readers are running."""
        verdicts = {message._verdict for reader in readers for message in reader.in_hand[:1]}
        with suppress(IndexError):
            verdicts.add(self.messages[-1][0]._verdict)
        return {each for each in verdicts if each and each is not Verdict.SHARED_BATCH}


def _pop_all(queue: deque[Entry]) -> list[Entry]:
    entries = []
    with suppress(IndexError):
        while True:
            entries.append(queue.pop())
    return entries[::-1]
