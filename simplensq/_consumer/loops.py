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
from simplensq._consumer.consumer import Consumer, Phase
from simplensq._consumer.retries import Verdict
from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq.message import Batch, Message

_ALONE = (Verdict.LAST_TRY, Verdict.SUSPECT)


class Loops:
    """Makes the generators that read the buffer.

    The subscription and each running generator refer to this object, and the I/O thread does not.
    So when it is collected, nobody can read any more, and the subscription starts to close.
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._buffer = consumer.buffer
        self._held = consumer.shared.held.messages
        self._may_skip = bool(consumer.dedupe or consumer.options.max_attempts)

    def __del__(self) -> None:
        if consumer := vars(self).get("_consumer"):  # An interrupt can cut __init__ short.
            consumer.close_when_done()

    def messages(
        self, reader: Reader, notify: Callable[[None], object] | None = None
    ) -> Generator[Message, None, None]:
        """Yield messages. With ``notify``, yield None in place of waiting."""
        buffer, held, may_skip = self._buffer, self._held, self._may_skip
        take, signals = self._choose_take(), SimpleQueue[None]()
        try:
            self._enter(reader)
            while True:
                while buffer.is_open and monotonic() < buffer.fresh_until:
                    try:
                        message, arrival = take()
                    except IndexError:
                        break
                    message._arrival = arrival
                    reader.message = held[message[0]] = message
                    if not (may_skip and self._skip(message)):
                        yield message
                reader.message = None
                wait = self._begin_wait(reader, Wait(1, False, notify or signals.put))
                while wait.outcome is None:
                    if notify:
                        yield cast(Message, None)
                    else:
                        tasks.wait_for(signals)
                if not self._end_wait(reader, wait):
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
                if len(batch) > 1 and self._consumer.options.max_attempts == 1:
                    for message in batch:
                        message._verdict = Verdict.SHARED_BATCH
                if batch:
                    yield batch
        finally:
            self._leave(reader)

    def _gather(self, reader: Reader, size: int, longest_wait: float) -> list[Message]:
        buffer, held, may_skip = self._buffer, self._held, self._may_skip
        take, signals = self._choose_take(), SimpleQueue[None]()
        reader.batch = batch = list[Message]()
        deadline = math.inf
        while True:
            count = size - len(batch) if buffer.is_open and monotonic() < buffer.fresh_until else 0
            with suppress(IndexError):
                for _ in range(count):
                    message, arrival = take()
                    is_alone = may_skip and message._verdict in _ALONE
                    if is_alone and batch:
                        buffer.messages.appendleft((message, arrival))
                        return batch
                    message._arrival = arrival
                    batch.append(message)
                    held[message[0]] = message
                    if may_skip and self._skip(message):
                        batch.pop()
                    elif is_alone:
                        return batch
            if batch:
                deadline = min(deadline, monotonic() + longest_wait)
            if len(batch) == size or monotonic() >= deadline:
                return batch
            wait = self._begin_wait(reader, Wait(size - len(batch), bool(batch), signals.put))
            with suppress(Empty):
                while wait.outcome is None:
                    tasks.wait_for(signals, deadline)
            if not self._end_wait(reader, wait):
                return batch

    def _choose_take(self) -> Callable[[], Entry]:
        """Return a function that takes a message, or raises IndexError if none may be taken."""
        buffer, rate = self._buffer, self._buffer.rate
        if rate is None:
            return buffer.messages.popleft

        def take_at_rate() -> Entry:
            if buffer.is_throttled(now := monotonic()):
                raise IndexError
            entry = buffer.messages.popleft()
            rate.taken(now)
            return entry

        return partial(self._consumer.shared.ioloop.call_locked, take_at_rate)

    def _skip(self, message: Message) -> bool:
        """Acknowledge the message in place of the user, if it is hopeless or a repeat."""
        consumer = self._consumer
        is_hopeless = message._verdict is Verdict.HOPELESS
        if not (is_hopeless or (consumer.dedupe and consumer.dedupe.is_repeat(message))):
            return False
        self._count_skipped(1)
        if is_hopeless:
            consumer.acks.give_up(message)
        else:
            message.finish()
        return True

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

    def _begin_wait(self, reader: Reader, wait: Wait) -> Wait:
        buffer, consumer, now = self._buffer, self._consumer, monotonic()
        worked, since = reader.clock
        reader.clock = worked + now - since, math.inf
        reader.wait = wait
        # In this order, either the I/O thread sees the wait or this thread sees the messages.
        must_wake = buffer.wake_on_wait
        if buffer.is_stopped or reader.is_cancelled or consumer.phase is Phase.CLOSED:
            wait.outcome = Signal.END
        elif (
            buffer.messages
            and buffer.is_open
            and now < buffer.fresh_until
            and not buffer.is_throttled(now)
        ):
            wait.outcome = Signal.MESSAGES
        elif must_wake or buffer.messages:
            consumer.start()
        return wait

    def _end_wait(self, reader: Reader, wait: Wait) -> bool:
        """Tell whether to look at the buffer again."""
        reader.wait = None
        reader.thread, reader.clock = get_ident(), (reader.clock[0], monotonic())
        if isinstance(wait.outcome, Exception):
            raise wait.outcome
        return wait.outcome is Signal.MESSAGES
