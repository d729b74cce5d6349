"""The loop that the user writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from simplensq import checks
from simplensq.consuming import workers as worker_loops
from simplensq.consuming.feed import Feed, Stats
from simplensq.consuming.message import Batch, Message
from simplensq.consuming.reader import Reader


class Subscription:
    """The messages of a channel, as an iterator and a context manager.

    Made by :meth:`Client.subscribe`. A new loop goes on where the last one was left, unless
    that ended by ``limit`` or :meth:`stop`. Several threads may each run a loop over it. If it
    is dropped without :meth:`close`, it disconnects once its messages have been answered.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._reader = Reader(feed)
        self._suspended: list[Iterator[Message]] = []  # The loops that next() has begun.

    def __iter__(self) -> Iterator[Message]:
        self._suspended.clear()
        return self._reader.messages()

    def __next__(self) -> Message:
        try:
            loop = self._suspended.pop()
        except IndexError:
            loop = self._reader.messages()
        message = next(loop)
        self._suspended.append(loop)
        return message

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def batches(self, size: int, *, wait: float = 1.0) -> Iterator[Batch]:
        """Yield lists of up to ``size`` messages, each at most ``wait`` seconds after its first.

        A batch also ends early when ``max_in_flight`` lets no more be fetched.
        """
        self._suspended.clear()
        return self._reader.batches(checks.integer("size", size), checks.seconds("wait", wait))

    def run(self, handler: Callable[[Message], object], *, workers: int = 1) -> None:
        """Call ``handler(message)`` until the loop ends, on ``workers`` threads if more than one.

        A message is finished when the handler returns. If it raises, that is logged and the
        message is requeued.
        """
        checks.function("handler", handler)
        if checks.integer("workers", workers) == 1:
            worker_loops.work(self, handler)
            return
        self._feed.inbox.quorum = workers
        try:
            worker_loops.work_on_threads(self, handler, workers, self.stop)
        finally:
            self._feed.inbox.quorum = 1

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
