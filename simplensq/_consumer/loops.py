"""The generators that take messages from the buffer. Everything here runs on the user's threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import cast

from simplensq._consumer.buffer import Entry, Reader, Signal, Wait
from simplensq._consumer.consumer import Consumer
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq.message import Batch, Message


class Loops:
    """Makes the generators that read the buffer.

    The subscription and each running generator refer to this object, and the I/O thread does not.
    So when it is collected, nobody can read any more, and the subscription starts to close.
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._buffer = consumer.buffer
        self._held = consumer.shared.held.messages
        self._take: Callable[[], Entry] = self._buffer.messages.popleft
        """It raises IndexError if no message may be taken."""
        if consumer.rate:
            self._take = partial(consumer.shared.ioloop.call_locked, consumer.rate.take)
        self._verdicts = verdicts = consumer.max_attempts
        is_repeat = self._is_skipped = consumer.dedupe.is_repeat if consumer.dedupe else None
        if verdicts:
            self._is_skipped = lambda message: (
                verdicts.is_hopeless(message._arrival.attempts(message[0]))
                or (is_repeat is not None and is_repeat(message))
            )

    def __del__(self) -> None:
        if consumer := vars(self).get("_consumer"):  # An interrupt can cut __init__ short.
            consumer.close_when_done()

    def messages(
        self, reader: Reader, notify: Callable[[None], object] | None = None
    ) -> Generator[Message, None, None]:
        """Yield messages. With ``notify``, yield None in place of waiting."""
        buffer, held, take, signals = self._buffer, self._held, self._take, SimpleQueue[None]()
        closed_by, is_skipped = buffer.closed_by, self._is_skipped
        try:
            self._enter(reader)
            while True:
                while not closed_by and monotonic() < buffer.fresh_until:
                    try:
                        message, arrival = take()
                    except IndexError:
                        break
                    message._arrival = arrival
                    reader.message = held[message[0]] = message
                    if is_skipped and is_skipped(message):
                        self._skip(message)
                    else:
                        yield message
                reader.message = None
                wait = Wait(1, False, notify or signals.put)
                signal = self._begin_wait(reader, wait)
                while not (signal or wait.outcome is not None or reader.is_cancelled):
                    if notify:
                        yield cast(Message, None)
                    else:
                        tasks.wait_for(signals)
                if not self._end_wait(reader, signal or wait.outcome):
                    return
        finally:
            self._leave(reader)

    def batches(self, size: int, wait: float) -> Iterator[Batch]:
        held, reader, batch_type = self._held, Reader(), self._consumer.observer.batch_type
        try:
            self._enter(reader)
            while gathered := self._gather(reader, size, wait):
                # Some may have timed out, or lost their connection, while the rest came.
                batch = batch_type([m for m in gathered if held.get(m[0]) is m])
                if len(batch) < len(gathered):
                    self._count_skipped(len(gathered) - len(batch))
                if self._verdicts:
                    self._verdicts.batched(batch)
                if batch:
                    yield batch
        finally:
            self._leave(reader)

    def _gather(self, reader: Reader, size: int, longest_wait: float) -> list[Message]:
        buffer, signals, deadline = self._buffer, SimpleQueue[None](), math.inf
        reader.batch = batch = list[Message]()
        while True:
            is_open = not buffer.closed_by and monotonic() < buffer.fresh_until
            if is_open and self._fill(batch, size):
                return batch
            if batch:
                deadline = min(deadline, monotonic() + longest_wait)
            if monotonic() >= deadline:
                return batch
            wait = Wait(size - len(batch), bool(batch), signals.put)
            signal = self._begin_wait(reader, wait)
            with suppress(Empty):
                while not signal and wait.outcome is None:
                    tasks.wait_for(signals, deadline)
            if not self._end_wait(reader, signal or wait.outcome):
                return batch

    def _fill(self, batch: list[Message], size: int) -> bool:
        """Add the messages that are ready, and tell whether the batch is complete."""
        held, take, verdicts, is_skipped = self._held, self._take, self._verdicts, self._is_skipped
        with suppress(IndexError):
            while len(batch) < size:
                if verdicts and batch and verdicts.needs_own_batch(self._buffer.messages[0]):
                    return True
                message, arrival = entry = take()
                message._arrival = arrival
                batch.append(message)
                held[message[0]] = message
                if is_skipped and is_skipped(message):
                    self._skip(message)
                    batch.pop()
                elif verdicts and verdicts.needs_own_batch(entry):
                    return True
        return len(batch) == size

    def _skip(self, message: Message) -> None:
        """Acknowledge a message in place of the user, as it is hopeless or a repeat."""
        self._count_skipped(1)
        if self._verdicts and self._verdicts.is_hopeless(message.attempts):
            self._consumer.acks.give_up(message)
        else:
            message.finish()

    def _count_skipped(self, count: int) -> None:
        def add() -> None:
            self._buffer.skipped += count

        self._consumer.shared.ioloop.call_locked(add)

    def _enter(self, reader: Reader) -> None:
        hooks.check_fork()
        reader.thread, reader.clock = get_ident(), (0.0, monotonic())
        self._buffer.readers[reader] = None

    def _leave(self, reader: Reader) -> None:
        self._buffer.readers.pop(reader, None)
        self._consumer.wake()

    def _begin_wait(self, reader: Reader, wait: Wait) -> Signal | None:
        """Return a signal if there is no need to wait after all."""
        buffer, now = self._buffer, monotonic()
        worked, since = reader.clock
        reader.clock = worked + now - since, math.inf
        reader.wait = wait
        # In this order, either the I/O thread sees the wait or this thread sees the messages.
        must_wake = buffer.wake_on_wait
        if "stop" in buffer.closed_by or reader.is_cancelled:
            return Signal.END
        if buffer.messages and not buffer.closed_by and buffer.opens_at <= now < buffer.fresh_until:
            return Signal.MESSAGES
        if must_wake or buffer.messages:
            self._consumer.start()
        return None

    def _end_wait(self, reader: Reader, outcome: Signal | Exception | None) -> bool:
        """Tell whether to look at the buffer again."""
        reader.wait = None
        reader.thread, reader.clock = get_ident(), (reader.clock[0], monotonic())
        if isinstance(outcome, Exception):
            raise outcome
        return outcome is Signal.MESSAGES
