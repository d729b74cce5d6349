"""The subscription that the user loops over."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager

from simplensq._consumer.buffer import Reader
from simplensq._consumer.consumer import Consumer
from simplensq._consumer.loops import Loops
from simplensq._consumer.stats import Stats
from simplensq._runtime import checks, hooks
from simplensq.message import Batch, Message


class Subscription:
    """The messages of a channel, as an iterator and a context manager.

    :meth:`Client.subscribe` makes it. A new loop goes on where the last one stopped, unless that
    was ended by ``limit`` or :meth:`stop`. Several threads may each run a loop over it. If it is
    dropped without :meth:`close`, it disconnects once its messages have been acknowledged.
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._loops = Loops(consumer)
        self._suspended: list[Iterator[Message]] = []  # The loops that next() has begun.

    def __iter__(self) -> Iterator[Message]:
        self._suspended.clear()
        return self._loops.messages(Reader())

    def __next__(self) -> Message:
        try:
            loop = self._suspended.pop()
        except IndexError:
            loop = self._loops.messages(Reader())
        hooks.check_fork()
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

        A batch also ends early when ``max_in_flight`` lets no more be fetched, or when
        ``idle_timeout`` finds the queue empty. With ``max_attempts``, a message on its last try
        comes in a batch of its own.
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
        initializer: Callable[[], object] | None = None,
    ) -> None:
        """Call ``handler(message)`` until the loop ends.

        A message is finished when the handler returns. If it raises :class:`Reject`, the message
        is rejected. ``KeyboardInterrupt`` and ``SystemExit`` end the run. Any other exception is
        logged, and the message is requeued. If the handler returns a coroutine or a generator, it
        has not done its work: the message is requeued, and ``TypeError`` is raised.

        On the main thread, and unless the program handles that signal itself, SIGTERM lets the
        running handlers end, closes the subscription and raises ``SystemExit(143)``.

        :param workers: Run the handler on this many threads. With 1, it runs on the caller's.
        :param processes: Run the handler in this many spawned processes instead, so it must be
            picklable. A process that dies fails its one message with ``ChildProcessError``, and
            is replaced.
        :param time_limit: With ``processes``: kill a process that has spent this many seconds on
            one message, which then fails with ``TimeoutError``.
        :param initializer: Called once in each thread or process, before its first message. A
            process calls it before it imports the handler's module.
        """
        from simplensq._workers.run import Run

        self._suspended.clear()
        run = Run(self._consumer, self._loops, handler, workers, processes, time_limit, initializer)
        run.work()

    def start(
        self,
        handler: Callable[[Message], object],
        *,
        workers: int = 1,
        processes: int | None = None,
        time_limit: float | None = None,
        initializer: Callable[[], object] | None = None,
    ) -> AbstractContextManager[Subscription]:
        """Begin :meth:`run` in the background, and return a context manager that gives ``self``.

        Its exit stops the worker, waits for the running handlers, closes the subscription, and
        raises what ``run`` has raised. Such an exception is also logged when it happens.
        """
        from simplensq._workers.run import BackgroundRun, Run

        self._suspended.clear()
        run = Run(self._consumer, self._loops, handler, workers, processes, time_limit, initializer)
        return BackgroundRun(run, self)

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
