"""What becomes of a message when its handler returns or raises. Every kind of worker uses this."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress

from simplensq._runtime import checks
from simplensq._runtime.logs import RateLimitedLog
from simplensq._workers import forks
from simplensq.errors import Reject
from simplensq.message import Message

Handler = Callable[[Message], object]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Caller:
    """Calls handlers, on any number of threads."""

    def __init__(self, log: RateLimitedLog) -> None:
        self._log = log
        self._has_warned = False

    def handle_each(self, messages: Iterable[Message], handler: Handler) -> None:
        """Run the handler on each message, and finish, requeue or reject the message."""
        for message in messages:
            generation = forks.generation  # This is ``forks.call``, without the cost of a call.
            try:
                result = handler(message)
                if forks.generation != generation:
                    forks.exit_child(None)
                if result is not None:
                    self._check(message, result)
            except BaseException as error:
                if forks.generation != generation:
                    forks.exit_child(error)
                if isinstance(error, checks.FATAL):
                    message._release()
                    raise
                self._fail(message, error)
                del message  # It refers to the error, whose traceback refers to this frame.
            else:
                message._arrival.acks.finish(message[0], message)

    def _check(self, message: Message, result: object) -> None:
        checks.has_run("the handler", result)
        if result is False and not self._has_warned:
            self._has_warned = True
            self._log.warning(
                "the handler returned False for %s, which does not requeue a message. Raise an "
                "exception to have a message tried again",
                message.id,
            )

    def _fail(self, message: Message, error: BaseException) -> None:
        if not isinstance(error, Reject):
            template = "the handler failed on %s at attempt %d"
            self._log.error(template, message.id, message.attempts, cause=error)
        message._fail(error)
        free_locals(error)


def free_locals(error: BaseException) -> None:
    """Free the local variables that an exception keeps, and those of the exceptions behind it.

    They would otherwise wait for the garbage collector, which counts objects and not their size.
    """
    pending: list[object] = [error]
    seen: set[int] = set()
    while pending:
        each = pending.pop()
        if not isinstance(each, BaseException) or id(each) in seen:
            continue
        seen.add(id(each))
        members = getattr(each, "exceptions", ())  # An exception group has them.
        pending += [each.__cause__, each.__context__, *(members if type(members) is tuple else ())]
        for frame, _line in traceback.walk_tb(each.__traceback__):
            if frame.f_code.co_flags & _RESUMABLE:
                each.with_traceback(None)  # Clearing would close a generator that is still in use.
                continue
            with suppress(RuntimeError):  # The frame is still running.
                frame.clear()
                _ = frame.f_locals  # This empties any copy that an error reporter has caused.
