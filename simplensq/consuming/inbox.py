"""Where the pump leaves messages, and where the loops that read them wait."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from simplensq import threads
from simplensq.consuming.answers import Outbox
from simplensq.consuming.message import Message, Parcel


class Seat:
    """One running loop, as the pump sees it."""

    __slots__ = ("batch", "door", "message", "wants")

    def __init__(self) -> None:
        self.message: Message | None = None
        self.batch: Sequence[Message] = ()
        self.wants = 0
        """How many messages it is waiting for."""
        self.door: SimpleQueue[bool | Exception | None] = SimpleQueue()

    @property
    def work(self) -> Sequence[Message]:
        """What the loop body is working on."""
        message = self.message
        return self.batch if message is None else (message,)

    def wake(self, verdict: bool | Exception | None) -> None:
        """Tell a loop to look again (True), hand over its part batch (None), end, or raise."""
        self.wants = 0
        self.door.put(verdict)


class Lot(NamedTuple):
    parcel: Parcel
    use_by: float
    """Later than this, its messages are not to be yielded."""
    size_each: float


class Inbox:
    """A loop takes messages from ``next_lot()`` while the inbox is ``open``, or else ``wait``s.

    The rest is for the pump.
    """

    def __init__(self, summon: Callable[[], bool]) -> None:
        self._summon = summon
        self.lots: tuple[Lot, ...] = ()
        self.seats: dict[Seat, None] = {}
        self.open = True
        self.paused = False
        self.stopped = False
        self.quorum = 1
        """How many loops must be waiting for the subscription to count as idle."""
        self.skipped = 0
        """Messages taken that do not count towards the limit."""
        self.added = 0
        self.count = 0
        self.size = 0.0
        """``count`` messages of ``size`` bytes were unread when the pump last looked."""

    def next_lot(self) -> Lot | None:
        if self.open:
            for lot in self.lots:
                if lot.parcel.unread and monotonic() < lot.use_by:
                    return lot
        return None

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
        # A loop may have handed its batch over by itself, just as it was told to.
        return not seat.batch if verdict is None else verdict

    def gate(self) -> None:
        """Bring ``open`` in line with ``paused`` and ``stopped``, whichever thread set them."""
        self.open = not (self.paused or self.stopped)
        if self.stopped:
            self.open = False

    @property
    def taken(self) -> int:
        return self.added - self.count

    def add(self, lot: Lot) -> None:
        count = len(lot.parcel.unread)
        self.added += count
        self.count += count
        self.size += count * lot.size_each
        self.lots += (lot,)

    def recount(self) -> None:
        """Catch up with what the loops have taken."""
        unread, self.count, self.size = [], 0, 0.0
        for lot in self.lots:
            if count := len(lot.parcel.unread):
                unread.append(lot)
                self.count += count
                self.size += count * lot.size_each
        self.lots = tuple(unread)

    def take_back(self, origin: Outbox | None = None) -> list[tuple[Parcel, list[Message]]]:
        """Remove the unread messages: all of them, or those from one connection."""
        parcels = [lot.parcel for lot in self.lots if origin in (None, lot.parcel.outbox)]
        taken = [(parcel, parcel.withdraw()) for parcel in parcels]
        self.added -= sum(len(messages) for _, messages in taken)
        self.recount()
        return taken
