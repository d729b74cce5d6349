"""The subscription that the user loops over. Everything here runs on the user's threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import cast

from simplensq import checks, process, threads
from simplensq.clock import monotonic
from simplensq.consumer.buffer import Entry, Reader, Signal, Wait
from simplensq.consumer.consumer import Consumer, Phase
from simplensq.consumer.retries import Verdict
from simplensq.consumer.stats import Stats
from simplensq.consumer.workers import Handler, Worker, work, work_on_threads
from simplensq.message import Batch, Message

_ALONE = (Verdict.LAST_TRY, Verdict.SUSPECT)


class Subscription:
    """The messages of a channel, as an iterator and a context manager.

    :meth:`Client.subscribe` makes it. A new loop goes on where the last one stopped, unless that
    was ended by ``limit`` or :meth:`stop`. Several threads may each run a loop over it. If it is
    dropped without :meth:`close`, it disconnects once its messages have been acknowledged.
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._loops = _Loops(consumer)
        self._suspended: list[Iterator[Message]] = []  # The loops that next() has begun.

    def __iter__(self) -> Iterator[Message]:
        self._suspended.clear()
        return self._loops.messages(Reader())

    def __next__(self) -> Message:
        try:
            loop = self._suspended.pop()
        except IndexError:
            loop = self._loops.messages(Reader())
        process.check_fork()
        message = next(loop)
        self._suspended.append(loop)
        return message

    def __repr__(self) -> str:
        stats = self._consumer.read_stats()  # A debugger may have stopped the I/O thread.
        return (
            f"<Subscription to {self._consumer.options}: {stats.state}, "
            f"{stats.received} received, {stats.finished} finished, {stats.in_flight} in flight>"
        )

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def batches(self, size: int, *, wait: float = 1.0) -> Iterator[Batch]:
        """Yield lists of up to ``size`` messages, each at most ``wait`` seconds after its first.

        A batch also ends early when ``max_in_flight`` lets no more be fetched. With
        ``max_attempts``, a message on its last try comes in a batch of its own.
        """
        self._suspended.clear()
        return self._loops.batches(checks.integer("size", size), checks.seconds("wait", wait))

    def poll(self, on_ready: Callable[[], object]) -> Generator[Message | None, None, None]:
        """Return a loop that yields ``None`` instead of blocking, so that one thread can run many.

        After a ``None``, ``on_ready`` is called when a message may be ready. It is called on the
        I/O thread, and must return at once. If it raises, that is logged.
        """
        checks.function("on_ready", on_ready)
        self._suspended.clear()
        log = self._consumer.acks.log

        def notify(_: None) -> None:
            try:
                on_ready()
            except BaseException as error:  # Even an exit must not end the I/O thread.
                log.error("on_ready raised an exception", cause=error)

        return self._loops.messages(Reader(), notify)

    def run(
        self,
        handler: Callable[[Message], object],
        *,
        workers: int = 1,
        processes: int | None = None,
        time_limit: float | None = None,
    ) -> None:
        """Call ``handler(message)`` until the loop ends.

        A message is finished when the handler returns. If it raises :class:`Reject`, the message
        is rejected. Any other exception is logged, and the message is requeued. If it returns a
        coroutine or a generator, it has not done its work: the message is requeued, and
        ``TypeError`` is raised.

        :param workers: Run the handler on this many threads. With 1, it runs on the caller's.
        :param processes: Run the handler in this many spawned processes instead, so it must be
            picklable. A process that dies fails its one message with ``ChildProcessError``, and
            is replaced.
        :param time_limit: With ``processes``: kill a process that has spent this many seconds on
            one message, which then fails with ``TimeoutError``.
        """
        checks.function("handler", handler)
        checks.integer("workers", workers)
        if time_limit is not None:
            checks.timeout("time_limit", time_limit)
            if processes is None:
                raise ValueError("time_limit needs processes, because a thread cannot be killed")
        if processes is not None:
            if workers != 1:
                raise ValueError("give workers (threads) or processes, not both")
            self._run_in_processes(handler, checks.integer("processes", processes), time_limit)
        elif workers == 1:
            work(self, self._observed(handler))
        else:
            handler = self._observed(handler)
            readers = [Reader() for _ in range(workers)]
            self._run_on_threads([Worker(r, self._loops.messages(r), handler) for r in readers])

    def _observed(self, handler: Handler) -> Handler:
        return self._consumer.observer.wrap(handler)

    def _run_in_processes(self, handler: Handler, count: int, time_limit: float | None) -> None:
        from simplensq.consumer.processes import start_workers

        with start_workers(handler, count, time_limit) as processes:
            workers = []
            for each in processes:
                loop = each.feed(self._loops.messages(reader := Reader()))
                workers.append(Worker(reader, loop, self._observed(each.run_handler)))
            self._run_on_threads(workers)

    def _run_on_threads(self, workers: list[Worker]) -> None:
        self._suspended.clear()
        self._consumer.buffer.quorum = len(workers)
        try:
            work_on_threads(workers)
        finally:
            self._consumer.buffer.quorum = 1

    def stop(self) -> None:
        """End the loop permanently, after its current message. A signal handler may call this."""
        self._consumer.stop()

    def pause(self) -> None:
        """Requeue the prefetched messages, and make the loop wait until :meth:`resume`."""
        self._consumer.pause(True)

    def resume(self) -> None:
        """Undo :meth:`pause`."""
        self._consumer.pause(False)

    def close(self) -> None:
        """Send every finish and requeue so far, requeue all other messages, and disconnect."""
        self._consumer.close()
        self._suspended.clear()

    @property
    def stats(self) -> Stats:
        """The counts so far, and the state of the subscription and of each node."""
        return self._consumer.stats()


class _Loops:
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
                        threads.wait_for(signals)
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
                    threads.wait_for(signals, deadline)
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
        process.check_fork()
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
