"""Copying a channel to standard output, and finishing only what has arrived there.

A line has arrived once it is synced to a file, or the reader has taken it out of a pipe. One batch
is under way at a time. If the output blocks, the messages that have not been started are requeued,
so that other consumers can have them.
"""

from __future__ import annotations

import argparse
import sys
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from simplensq import Batch, Client, Subscription
from simplensq._cli import signals
from simplensq._cli.arguments import add_end_options
from simplensq._cli.failures import Failure
from simplensq._cli.output import Output, add_format_option, choose_format
from simplensq._cli.terminal import Progress
from simplensq._runtime.clock import monotonic

WATCH_ADVICE = "create a durable channel first, or give --force"
"""What to do when watching a topic is refused."""

_BATCH_COUNT = 1250  # Half of max_in_flight, so the next batch comes while this one is written.
_BATCH_TIME = 0.1  # Seconds in which a reader should get through a batch.
# A reader such as head drops what it has read ahead. So it has to take this many lines for each
# one that is put in the pipe beside another.
_LINES_FOR_TRUST = 32
_BLOCKED_AFTER = 1.0  # Seconds after which the output counts as blocked.


def add_printer_options(parser: argparse.ArgumentParser) -> None:
    add_end_options(parser)
    add_format_option(parser)
    meaning = "let an ephemeral channel destroy waiting messages"
    parser.add_argument("--force", action="store_true", help=meaning)


class Printer:
    """Call ``subscribe``, and then ``copy``. The count and the duration cover all subscriptions.

    :param is_copy: Nobody else reads the channel and it ends with this process, so a message is
        finished before it is written.
    """

    def __init__(self, args: argparse.Namespace, channel: str, is_copy: bool = False) -> None:
        self._args = args
        self._channel = channel
        self._output = Output()
        self._format = choose_format(args.json, self._output)
        self._print = self._print_copies if is_copy else self._print_safely
        self._is_paced = not (is_copy or self._output.is_file)
        self._progress = Progress(sys.stdout, " messages", args.count)
        self._subscription: Subscription | None = None
        self._began_at: float | None = None
        self.finished = 0

    def time_left(self) -> float | None:
        """Return what is left of the duration, which begins at the first call."""
        if self._args.duration is None:
            return None
        self._began_at = self._began_at or monotonic()
        return max(float(self._began_at + self._args.duration - monotonic()), 0)

    def subscribe(
        self, client: Client, before_join: Callable[[str, str], None] | None
    ) -> Subscription:
        """Subscribe before closing the last subscription, so that an ephemeral channel is kept."""
        args, earlier = self._args, self._subscription
        self._limit = None if args.count is None else args.count - self.finished
        self._subscription = client.subscribe(
            args.topic,
            self._channel,
            limit=self._limit,
            idle_timeout=args.idle_timeout,
            duration=self.time_left(),
            before_join=before_join,
        )
        if earlier:
            earlier.close()
        return self._subscription

    def copy(self, subscription: Subscription) -> bool:
        """Print until the subscription ends. Return False if another is needed to reach the count.

        That happens when messages were requeued, because they count towards the limit too.
        """
        with signals.postponed(subscription.stop) as self._postponement:
            size: int | None = 1 if self._is_paced else _BATCH_COUNT
            while size:
                size = self._copy_batches(subscription, size)
        return self.is_done or subscription.stats.received != self._limit

    @property
    def is_done(self) -> bool:
        return bool(self.finished == self._args.count or self.time_left() == 0)

    def close(self) -> None:
        self._progress.close()

    def _copy_batches(self, subscription: Subscription, size: int) -> int | None:
        """Return a better size as soon as there is one, or None at the end."""
        for batch in subscription.batches(size, wait=0):
            began = monotonic()
            lines = list(map(self._format, batch))
            self._output.load(b"\n".join([*lines, b""]))
            try:
                self._print(batch, lines)
            except Failure:
                subscription.stop()
                self._output.remove_tail(_count_whole_lines(lines, self._output.written)[1])
                raise
            self._progress.update(self.finished)
            if self._is_paced:
                fitting = int(len(batch) * _BATCH_TIME / (monotonic() - began))
                trusted = 1 + self.finished // _LINES_FOR_TRUST
                if (better := max(1, min(fitting, trusted, 2 * size, _BATCH_COUNT))) != size:
                    return better
        return None

    def _print_copies(self, batch: Batch, lines: list[bytes]) -> None:
        self._finish(batch)
        while not (self._output.write(_BATCH_TIME) or self._postponement.pending):
            pass

    def _print_safely(self, batch: Batch, lines: list[bytes]) -> None:
        output, finished_before = self._output, self.finished

        def finish_arrived() -> None:
            arrived, _ = _count_whole_lines(lines, output.secure())
            self._finish(Batch(batch[self.finished - finished_before : arrived]))

        try:
            if output.deliver(_BLOCKED_AFTER):
                output.sync()
                self._finish(batch)
                return
            # The next line may be half written. No more are fetched while it waits.
            kept = _count_whole_lines(lines, output.written)[0] + 1
            Batch(batch[kept:]).requeue(delay=0, backoff=False)
            output.end_at(sum(len(line) + 1 for line in lines[:kept]))
            while not (self._postponement.pending or output.deliver(_BATCH_TIME)):
                finish_arrived()
        finally:
            if self.finished < finished_before + len(batch):
                finish_arrived()
                batch.requeue(delay=0, backoff=False)

    def _finish(self, batch: Batch) -> None:
        batch.finish()
        self.finished += len(batch)


def _count_whole_lines(lines: list[bytes], size: int) -> tuple[int, int]:
    """Return how many lines ``size`` bytes cover with their newlines, and the bytes left."""
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    whole = bisect_right(starts, size) - 1
    return whole, size - starts[whole]
