"""One handler and its subscription.

A subscription hands back a message that its loop does not take within a second. While other
handlers are slow, a registration would lose every message that way before its turn came. So one
whose turns have been late has its subscription keep messages for longer. They still go back, for
another member of the group, if a turn is much later than usual.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator
from functools import partial

from simplensq._runtime import tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import RateLimitedLog
from simplensq._workers.calls import Caller, Handler
from simplensq.bus._envelope import Malformed
from simplensq.errors import NSQError
from simplensq.message import Message
from simplensq.subscription import Subscription

_RETRY = 1.0  # Seconds until a subscription that has raised an error is read again.
_MARGIN = 2  # A message is held so many times as long as the latest turns have been late.
_FADING = 0.99  # That time shrinks by this factor with each wait for a turn.
_LONGEST_REQUEST_HOLD = 3.0  # Another listener can then still reply within the default timeout.


class Registration:
    """It has no thread of its own. ``schedule`` asks the dispatcher to call ``handle_next``."""

    def __init__(
        self,
        subject: str,
        subscription: Subscription,
        handler: Handler,
        schedule: Callable[[Registration], None],
        is_listener: bool,
    ) -> None:
        self.subject = subject
        self.is_listener = is_listener
        self.is_cancelled = self.has_ended = False
        self.timer: tasks.Timer | None = None
        self._subscription = subscription
        self._handler = subscription._consumer.observer.wrap(handler)
        self._schedule = partial(schedule, self)
        self._log = RateLimitedLog()
        self._caller = Caller(self._log)
        self._busy = threading.Lock()
        self._was_called = False  # Another thread called ``handle_next`` while this one was busy.
        self._ready_at = math.inf  # Since when a message has been waiting for its turn.
        self._buffer = subscription._consumer.buffer
        self._longest_hold = _LONGEST_REQUEST_HOLD if is_listener else math.inf
        self._messages: Generator[Message | None, None, None] | None = None

    def resume(self) -> None:
        self._ready_at = math.inf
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
        try:
            self._was_called = False
            if self._ready_at < math.inf:
                self._note_lateness()
            has_message = bool(taken := self._take())
            self._caller.handle_each(taken, self._handle)
            taken.clear()  # A failed message refers to its error, and so to this frame.
        finally:
            self._busy.release()
            if self.is_cancelled:
                self._subscription.close()
        return has_message or self._was_called

    def _note_lateness(self) -> None:
        lateness, self._ready_at = monotonic() - self._ready_at, math.inf
        hold_for = max(self._buffer.hold_for * _FADING, _MARGIN * lateness)
        self._buffer.hold_for = min(hold_for, self._longest_hold)

    def _take(self) -> list[Message]:
        """Return the message for this turn, if there is one."""
        self._messages = self._messages or self._subscription.poll(self._on_ready)
        try:
            message = next(self._messages)
            return [] if message is None else [message]
        except StopIteration:
            self.has_ended = True
        except BaseException as error:
            self._messages = None
            if not isinstance(error, NSQError):
                raise
            # The other handlers must go on, and this subscription is still trying to connect.
            self._log.error("a bus subscription cannot be read: %s", error)
            tasks.Timer(_RETRY, self._schedule)
        return []

    def _on_ready(self) -> None:
        self._ready_at = min(self._ready_at, monotonic())
        self._schedule()

    def _handle(self, message: Message) -> object:
        try:
            return self._handler(message)
        except Malformed as error:
            self._log.warning("%s is kept for later, as %s", message.id, error)
            message.requeue(backoff=False)
            return None
