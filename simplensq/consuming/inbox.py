"""Where the pump leaves messages, and where the loops that read them wait."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from simplensq import threads
from simplensq.consuming.message import Message


class Seat:
    """One running loop, as the pump sees it."""

    __slots__ = ("batch", "door", "message", "wants")

    def __init__(self) -> None:
        self.message: Message | None = None
        self.batch: Sequence[Message] = ()
        self.wants = 0
        """How many messages it is waiting for."""
        self.door: SimpleQueue[bool | Exception] = SimpleQueue()

    @property
    def work(self) -> Sequence[Message]:
        """What the loop body is working on."""
        message = self.message
        return self.batch if message is None else (message,)

    def wake(self, verdict: bool | Exception) -> None:
        """Tell a waiting loop to look again (True), to end (False), or to raise."""
        self.wants = 0
        self.door.put(verdict)


class _Lot(NamedTuple):
    end: int  # The count of messages added, once this lot was.
    size: int
    use_by: float


class Inbox:
    """A loop may ``messages.popleft()`` while ``open`` and before ``fresh_until``.

    Otherwise, or when there is none, it calls ``wait``. The rest is for the pump.
    """

    def __init__(self, summon: Callable[[], bool]) -> None:
        self._summon = summon
        self.messages: deque[Message] = deque()
        self.seats: dict[Seat, None] = {}
        self.open = True
        self.paused = False
        self.stopped = False
        self.fresh_until = math.inf
        self.quorum = 1
        """How many loops must be waiting for the subscription to count as idle."""
        self.skipped = 0
        """Messages taken that do not count towards the limit."""
        self.added = 0
        self.size = 0
        """The bytes in ``messages``, or a little more."""
        self._lots: deque[_Lot] = deque()

    def wait(self, seat: Seat, wants: int, deadline: float = math.inf) -> bool:
        """Wait for news. Return False if no message is coming."""
        seat.wants = wants
        try:
            verdict = self._summon() and threads.wait_for(seat.door, deadline)
        except Empty:
            return False
        finally:
            seat.wants = 0
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    def gate(self) -> None:
        """Bring ``open`` in line with ``paused`` and ``stopped``, whichever thread set them."""
        self.open = not (self.paused or self.stopped)
        if self.stopped:
            self.open = False

    @property
    def taken(self) -> int:
        return self.added - len(self.messages)

    def add(self, messages: list[Message], size: int, use_by: float) -> None:
        self.fresh_until = min(self.fresh_until, use_by)
        self.messages.extend(messages)
        self.added += len(messages)
        self.size += size
        self._lots.append(_Lot(self.added, size, use_by))

    def tidy(self) -> None:
        """Catch up with what the loops have taken."""
        lots, taken = self._lots, self.taken
        while lots and lots[0].end <= taken:
            self.size -= lots.popleft().size
        self.fresh_until = lots[0].use_by if lots else math.inf

    def take_back(self) -> list[Message]:
        """Remove and return every message that no loop gets to first."""
        messages = []
        with suppress(IndexError):
            while True:
                messages.append(self.messages.pop())
        self.added -= len(messages)
        self._lots.clear()
        self.size, self.fresh_until = 0, math.inf
        return messages[::-1]

    def keep_only(self, keep: Callable[[Message], bool]) -> None:
        self.tidy()
        use_by = self.fresh_until
        if kept := list(filter(keep, self.take_back())):
            self.add(kept, sum(len(body) for _, body in kept), use_by)
