"""Copying a channel to standard output, and finishing only what has been wholly written.

A batch holds what the output takes in about a tenth of a second. If the output blocks anyway, the
messages that have not been started are requeued, so that other consumers can have them.
"""

from __future__ import annotations

import argparse
import sys
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from simplensq import Batch, Client, Subscription
from simplensq._cli import signals
from simplensq._cli.arguments import count, seconds
from simplensq._cli.output import Output, add_format_option, choose_format
from simplensq._cli.terminal import Progress
from simplensq._runtime.clock import monotonic

WATCH_ADVICE = "create a durable channel first, or give --force"
"""What to do when watching a topic is refused."""

_BATCH_COUNT = 1000
_BATCH_BYTES = 1 << 22
_BATCH_TIME = 0.1
_BLOCKED_AFTER = 1.0  # Seconds after which the output counts as blocked.


def add_printer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--count", type=count, metavar="N", help="end after this many messages")
    add("--idle-timeout", type=seconds, metavar="SECONDS", help="end after this long without one")
    add_format_option(parser)
    add("--force", action="store_true", help="let an ephemeral channel destroy waiting messages")


class Printer:
    """Call ``subscribe``, and then ``copy``. ``written`` counts over all subscriptions."""

    def __init__(self, args: argparse.Namespace, channel: str) -> None:
        self._args = args
        self._channel = channel
        self._output = Output()
        self._format = choose_format(args.json, self._output)
        self._progress = Progress(sys.stdout, " messages", args.count)
        self._subscription: Subscription | None = None
        self.written = 0

    def subscribe(
        self, client: Client, before_join: Callable[[str, str], None] | None = None
    ) -> Subscription:
        """Subscribe before closing the last subscription, so that an ephemeral channel is kept."""
        args, earlier = self._args, self._subscription
        self._limit = None if args.count is None else args.count - self.written
        self._subscription = client.subscribe(
            args.topic,
            self._channel,
            limit=self._limit,
            idle_timeout=args.idle_timeout,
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
            size: int | None = 1
            while size:
                size = self._copy_batches(subscription, size)
        return self.is_done or subscription.stats.received != self._limit

    @property
    def is_done(self) -> bool:
        return bool(self.written == self._args.count)

    def unsubscribe(self) -> None:
        """Send the finishes, and requeue the messages that have not been written."""
        if self._subscription:
            self._subscription.close()

    def close(self) -> None:
        self.unsubscribe()
        self._progress.close()

    def _copy_batches(self, subscription: Subscription, size: int) -> int | None:
        """Return a better size as soon as there is one, or None at the end."""
        for batch in subscription.batches(size, wait=0):
            began, taken = monotonic(), len(batch)
            lines = list(map(self._format, batch))
            data = b"\n".join([*lines, b""])
            self._write(batch, lines, data)
            self._progress.update(self.written)
            load = max((monotonic() - began) / _BATCH_TIME, len(data) / _BATCH_BYTES)
            if (better := max(1, min(int(taken / load), 2 * size, _BATCH_COUNT))) != size:
                return better
        return None

    def _write(self, batch: Batch, lines: list[bytes], data: bytes) -> None:
        output = self._output
        output.load(data)
        try:
            if output.write(_BLOCKED_AFTER):
                return self._finish(batch)
        except BaseException:
            whole, part = _count_whole_lines(lines, output.written)
            self._finish(Batch(batch[:whole]))
            output.remove_tail(part)
            raise
        whole, part = _count_whole_lines(lines, output.written)
        self._finish(Batch(batch[:whole]))
        Batch(batch[whole + 1 :]).requeue(delay=0, backoff=False)
        # This message may be half written. No more are fetched while it waits.
        output.load(lines[whole][part:] + b"\n")
        while not self._postponement.pending:
            if output.write(_BATCH_TIME):
                return self._finish(Batch([batch[whole]]))
        return None

    def _finish(self, batch: Batch) -> None:
        batch.finish()
        self.written += len(batch)


def _count_whole_lines(lines: list[bytes], written: int) -> tuple[int, int]:
    """Return how many lines ``written`` bytes cover with their newlines, and the bytes left."""
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    whole = bisect_right(starts, written) - 1
    return whole, written - starts[whole]
