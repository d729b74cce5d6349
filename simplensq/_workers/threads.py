"""Running several workers on threads of their own, so that they all end together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from queue import SimpleQueue

from simplensq._runtime import tasks
from simplensq._workers.signals import ExitNow


def run_on_threads(workers: Sequence[Callable[[], None]], cancel: Callable[[], None]) -> None:
    """Return when every worker has.

    After an interrupt, or an exception that ends one worker, ``cancel`` must end the others. The
    exception is raised once they have ended; a second interrupt does not wait for that.
    """
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(worker: Callable[[], None]) -> None:
        try:
            worker()
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    awaited = []
    try:
        for worker in workers:
            awaited.append(tasks.spawn("worker", run, worker))
        for _ in workers:
            if (error := tasks.wait_for(outcomes)) is not None:
                raise error
    except ExitNow:
        awaited.clear()
        raise
    finally:
        cancel()
        for task in awaited:
            task.join()
