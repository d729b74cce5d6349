"""The generators behind a subscription's loops. They run on the user's threads."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from time import monotonic

from simplensq.consuming.feed import Feed
from simplensq.consuming.inbox import Seat
from simplensq.consuming.message import Batch, Message


class Reader:
    """It lives as long as its subscription or any loop does. Then nobody can read any more."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._inbox = feed.inbox
        self._held = feed.ledger.held
        self._dedupe = feed.dedupe

    def __del__(self) -> None:
        if feed := vars(self).get("_feed"):  # An interrupt can cut __init__ short.
            feed.retire()

    def messages(self) -> Iterator[Message]:
        messages = self._take()
        return messages if self._dedupe is None else filter(self._is_new, messages)

    def _take(self) -> Generator[Message, None, None]:
        inbox, held, seat = self._inbox, self._held, Seat()
        try:
            inbox.seats[seat] = None
            while True:
                while lot := inbox.next_lot():
                    parcel, use_by, _ = lot
                    unread = parcel.unread
                    while inbox.open and monotonic() < use_by:
                        try:
                            message = unread.popleft()
                        except IndexError:
                            break
                        message._parcel = parcel
                        held[message[0]] = seat.message = message
                        yield message
                seat.message = None
                if not inbox.wait(seat, 1):
                    return
        finally:
            inbox.seats.pop(seat, None)

    def batches(self, size: int, wait: float) -> Iterator[Batch]:
        inbox, held, seat = self._inbox, self._held, Seat()
        try:
            inbox.seats[seat] = None
            while gathered := self._gather(seat, size, wait):
                # Some may have timed out, or lost their connection, while the rest came.
                batch = Batch([m for m in gathered if held.get(m[0]) is m])
                inbox.skipped += len(gathered) - len(batch)
                if batch:
                    yield batch
        finally:
            inbox.seats.pop(seat, None)

    def _gather(self, seat: Seat, size: int, wait: float) -> list[Message]:
        inbox, held = self._inbox, self._held
        seat.batch = batch = list[Message]()
        deadline = math.inf
        while True:
            while len(batch) < size and (lot := inbox.next_lot()):
                parcel, unread = lot.parcel, lot.parcel.unread
                with suppress(IndexError):
                    for _ in range(min(size - len(batch), len(unread))):
                        message = unread.popleft()
                        message._parcel = parcel
                        held[message[0]] = message
                        if self._dedupe is None or self._is_new(message):
                            batch.append(message)
            if batch:
                deadline = min(deadline, monotonic() + wait)
            if len(batch) == size or monotonic() >= deadline:
                return batch
            if not inbox.wait(seat, size - len(batch), deadline):
                return batch

    def _is_new(self, message: Message) -> bool:
        if self._dedupe and self._dedupe.is_repeat(message):
            self._inbox.skipped += 1
            message.finish()
            return False
        return True
