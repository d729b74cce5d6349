"""One handler and its subscription.

A subscription hands back a message that its loop does not take within a second. While other
handlers are slow, a registration would lose every message that way before its turn came. So one
whose turns have been late takes its next message at once, and holds it until its turn. It still
hands the message back, for another member of the group, if the turn is much later than usual.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator, Iterator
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
_PREFETCH_WAIT = 1.0  # Seconds for which the subscription keeps a message by itself.
_MARGIN = 2  # A message is held so many times as long as the latest turns have been late.
_FADING = 0.99  # That time shrinks by this factor with each message.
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
        self._may_have_more = False
        self._ready_at = math.inf  # Since when a message has been waiting for its turn.
        self._hold_for = 0.0
        self._reading = threading.RLock()  # Guards the three fields below.
        self._messages: Generator[Message | None, None, None] | None = None
        self._is_waiting = False  # The last read has found no message.
        self._held: tuple[Message, tasks.Timer] | None = None

    def resume(self) -> None:
        self._ready_at = math.inf
        self._subscription.resume()
        self._schedule()

    def pause(self) -> None:
        self._subscription.pause()
        self._hand_back()

    def cancel(self) -> None:
        """Stop calling the handler, and disconnect once it has returned."""
        self.is_cancelled = True
        self._subscription.stop()
        self._hand_back()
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
            self._was_called = self._may_have_more = False
            self._caller.handle_each(self._take(), self._handle)
        finally:
            self._busy.release()
            if self.is_cancelled:
                self._subscription.close()
        return self._may_have_more or self._was_called

    def _take(self) -> Iterator[Message]:
        """Yield the message for this turn, if there is one."""
        lateness, self._ready_at = monotonic() - self._ready_at, math.inf
        self._hold_for = max(self._hold_for, _MARGIN * lateness)
        with self._reading:
            message = self._end_hold()
            if message is None or self._has_expired():
                message = self._read()
        if message is not None:
            self._hold_for *= _FADING
            yield message
            self._may_have_more = True

    def _read(self) -> Message | None:
        self._messages = self._messages or self._subscription.poll(self._on_ready)
        self._is_waiting = False
        try:
            message = next(self._messages)
            self._is_waiting = message is None
            return message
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

    def _on_ready(self) -> None:
        """The I/O thread calls this. Taking a message can run ``dead_letter``, so it does not."""
        self._ready_at = min(self._ready_at, monotonic())
        self._schedule()
        if self._hold_for > _PREFETCH_WAIT:
            tasks.spawn("bus hold", self._begin_hold)

    def _begin_hold(self) -> None:
        longest = _LONGEST_REQUEST_HOLD if self.is_listener else math.inf
        with self._reading:
            if self._is_waiting and (message := self._read()) is not None:
                self._held = message, tasks.Timer(min(self._hold_for, longest), self._hand_back)

    def _end_hold(self) -> Message | None:
        if self._held is None:
            return None
        (message, timer), self._held = self._held, None
        timer.cancel()
        return message

    def _hand_back(self) -> None:
        with self._reading:
            if (message := self._end_hold()) is not None:
                message._release()

    def _has_expired(self) -> bool:
        """Tell whether the held message has timed out, or lost its connection."""
        stats = self._subscription.stats
        return stats.in_flight <= stats.prefetched

    def _handle(self, message: Message) -> object:
        try:
            return self._handler(message)
        except Malformed as error:
            self._log.warning("%s is kept for later, as %s", message.id, error)
            message.requeue(backoff=False)
            return None
