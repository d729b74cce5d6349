"""The loop that the user writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from time import monotonic

from simplensq import checks
from simplensq.consuming import workers as worker_loops
from simplensq.consuming.feed import Feed, Stats
from simplensq.consuming.inbox import Seat
from simplensq.consuming.message import Batch, Message


class Subscription:
    """The messages of a channel, as an iterator and a context manager.

    Made by :meth:`Client.subscribe`. A new loop goes on where the last one was left, unless
    that ended by ``limit`` or :meth:`stop`. Several threads may each run a loop over it. If it
    is dropped without :meth:`close`, it disconnects once its messages have been answered.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._inbox = feed.inbox
        self._held = feed.ledger.held
        self._dedupe = feed.dedupe
        self._suspended: list[Iterator[Message]] = []  # The loops that next() has begun.

    def __iter__(self) -> Iterator[Message]:
        self._suspended.clear()
        return self._loop()

    def __next__(self) -> Message:
        try:
            loop = self._suspended.pop()
        except IndexError:
            loop = self._loop()
        message = next(loop)
        self._suspended.append(loop)
        return message

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if feed := vars(self).get("_feed"):  # An interrupt can cut __init__ short.
            feed.retire()

    def batches(self, size: int, *, wait: float = 1.0) -> Iterator[Batch]:
        """Yield lists of up to ``size`` messages, each at most ``wait`` seconds after its first.

        A batch also ends early when ``max_in_flight`` lets no more be fetched.
        """
        self._suspended.clear()
        return self._batches(checks.integer("size", size), checks.seconds("wait", wait))

    def run(self, handler: Callable[[Message], object], *, workers: int = 1) -> None:
        """Call ``handler(message)`` until the loop ends, on ``workers`` threads if more than one.

        A message is finished when the handler returns. If it raises, that is logged and the
        message is requeued.
        """
        checks.function("handler", handler)
        if checks.integer("workers", workers) == 1:
            worker_loops.work(self, handler)
            return
        self._inbox.quorum = workers
        try:
            worker_loops.work_on_threads(self, handler, workers, self.stop)
        finally:
            self._inbox.quorum = 1

    def stop(self) -> None:
        """End the loop for good, after its current message. Safe in a signal handler."""
        self._feed.stop()

    def pause(self) -> None:
        """Give back what was prefetched, and make the loop wait until :meth:`resume`."""
        self._feed.pause(True)

    def resume(self) -> None:
        """Undo :meth:`pause`."""
        self._feed.pause(False)

    def close(self) -> None:
        """Deliver every answer given, requeue everything unanswered, and disconnect."""
        self._feed.close()
        self._suspended.clear()

    @property
    def stats(self) -> Stats:
        """The counts so far, and the state of each node."""
        return self._feed.stats()

    def _loop(self) -> Iterator[Message]:
        messages = self._messages()
        return messages if self._dedupe is None else filter(self._is_new, messages)

    def _messages(self) -> Generator[Message, None, None]:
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

    def _batches(self, size: int, wait: float) -> Iterator[Batch]:
        inbox, held, seat = self._inbox, self._held, Seat()
        try:
            inbox.seats[seat] = None
            while gathered := self._gather(seat, size, wait):
                # Some may have timed out, or lost their connection, while the rest came.
                if batch := Batch([m for m in gathered if held.get(m[0]) is m]):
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
