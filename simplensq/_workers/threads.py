"""Calling a handler for each message, on one thread or several."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from simplensq._consumer.buffer import Reader
from simplensq._runtime import checks, tasks
from simplensq._runtime.logs import RateLimitedLog
from simplensq.errors import Reject
from simplensq.message import Message

Handler = Callable[[Message], object]
Loop = Generator[Message, None, None]

_log = RateLimitedLog()


class Worker(NamedTuple):
    reader: Reader
    loop: Loop
    handler: Handler


def handle(message: Message, handler: Handler) -> None:
    """Run the handler, and finish, requeue or reject the message."""
    try:
        if (result := handler(message)) is not None:
            checks.has_run("the handler", result)
    except BaseException as error:
        if not isinstance(error, Exception) or isinstance(error, checks.NotRun):
            message._release()  # The message is not at fault, and the loop cannot go on.
            raise
        if not isinstance(error, Reject):
            template = "the handler failed on %s at attempt %d"
            _log.error(template, message.id, message.attempts, cause=error)
        message._fail(error)
    else:
        message._arrival.acks.finish(message)


def work(messages: Iterable[Message], handler: Handler) -> None:
    for message in messages:
        handle(message, handler)


def work_on_threads(workers: Sequence[Worker]) -> None:
    """Run each loop on a thread of its own. A loop takes a message only when it is free.

    An interrupt, or an exception that ends one loop, ends them all. It is raised once their
    handlers have returned; a second interrupt does not wait for that.
    """
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work_until_cancelled(reader: Reader, loop: Loop, handler: Handler) -> None:
        outcome = None
        try:
            for message in loop:
                handle(message, handler)
                if reader.is_cancelled:
                    break
        except BaseException as error:
            outcome = error
        loop.close()
        outcomes.put(outcome)

    started = []
    try:
        for worker in workers:
            started.append(tasks.spawn("worker", work_until_cancelled, *worker))
        for _ in workers:
            if error := tasks.wait_for(outcomes):
                raise error
    finally:
        for worker in workers:
            worker.reader.cancel()
        for task in started:
            task.join()
