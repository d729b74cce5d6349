"""One handler and its subscription."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from functools import partial

from simplensq._runtime import tasks
from simplensq._runtime.logs import RateLimitedLog
from simplensq._workers import threads as workers
from simplensq.bus._envelope import Malformed
from simplensq.errors import NSQError
from simplensq.message import Message
from simplensq.subscription import Subscription

_RETRY = 1.0


class Registration:
    """It has no thread of its own. ``schedule`` asks the dispatcher to call ``handle_next``."""

    def __init__(
        self,
        subscription: Subscription,
        handler: workers.Handler,
        schedule: Callable[[Registration], None],
        is_listener: bool,
    ) -> None:
        self.is_listener = is_listener
        self.is_cancelled = self.has_ended = False
        self.timer: tasks.Timer | None = None
        self._subscription = subscription
        self._handler = subscription._observed(handler)
        self._schedule = partial(schedule, self)
        self._messages: Generator[Message | None, None, None] | None = None
        self._busy = threading.Lock()
        self._was_called = False  # Another thread called ``handle_next`` while this one was busy.
        self._log = RateLimitedLog()

    def resume(self) -> None:
        self._subscription.resume()
        self._schedule()

    def pause(self) -> None:
        self._subscription.pause()

    def cancel(self) -> None:
        """Stop calling the handler, and disconnect once it has returned."""
        self.is_cancelled = True
        self._subscription.stop()
        if self.timer:
            self.timer.cancel()
        if not self._busy.locked():
            self._subscription.close()

    def handle_next(self) -> bool:
        """Handle one message, and tell whether there may be more.

        If another thread is in the handler, that thread looks for more afterwards.
        """
        self._was_called = True
        if self.has_ended or not self._busy.acquire(blocking=False):
            return False
        message = None
        try:
            self._was_called = False
            if (message := self._take()) is not None:
                workers.handle(message, self._handle)
        finally:
            self._busy.release()
            if self.is_cancelled:
                self._subscription.close()
        return message is not None or self._was_called

    def _take(self) -> Message | None:
        self._messages = self._messages or self._subscription.poll(self._schedule)
        try:
            return next(self._messages)
        except StopIteration:
            self.has_ended = True
        except BaseException as error:
            self._messages = None
            if not isinstance(error, NSQError):
                raise
            # The other handlers must go on, and this subscription is still trying to connect.
            self._log.error("a bus subscription cannot be read: %s", error)
            tasks.Timer(_RETRY, self._schedule)
        return None

    def _handle(self, message: Message) -> object:
        try:
            return self._handler(message)
        except Malformed as error:
            self._log.warning("%s is kept for later, as %s", message.id, error)
            message.requeue(backoff=False)
            return None
