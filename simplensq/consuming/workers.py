"""Calling a handler for each message, on one thread or several."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from queue import SimpleQueue

from simplensq import threads
from simplensq.consuming.message import Message
from simplensq.logs import log

Handler = Callable[[Message], object]


def work(messages: Iterable[Message], handler: Handler) -> None:
    for message in messages:
        try:
            handler(message)
        except Exception:
            log.exception("the handler failed on %s, attempt %d", message.id, message.attempts)
            message.requeue()
        except BaseException:
            message._release()
            raise
        else:
            message.finish()


def work_on_threads(
    messages: Iterable[Message], handler: Handler, count: int, stop: Callable[[], None]
) -> None:
    """Run ``count`` loops over ``messages``. Each takes a message only when it is free.

    An interrupt, or an exception that ends one loop, stops them all. It is raised once their
    handlers have returned; a second interrupt does not wait for that.
    """
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def loop() -> None:
        try:
            work(messages, handler)
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    tasks = []
    try:
        for _ in range(count):
            tasks.append(threads.spawn("worker", loop))
        for _ in range(count):
            if error := threads.wait_for(outcomes):
                raise error
    except BaseException:
        stop()
        raise
    finally:
        for task in tasks:
            task.join()
