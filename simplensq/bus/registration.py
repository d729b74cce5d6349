"""One handler's subscription, and the thread that takes its messages to the dispatcher."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from simplensq import threads
from simplensq.bus.dispatcher import Dispatcher
from simplensq.bus.envelope import Malformed
from simplensq.consuming.message import Message
from simplensq.consuming.subscription import Subscription
from simplensq.errors import NSQError
from simplensq.logs import log

_RETRY = 1.0


class Registration:
    """The thread waits while its message is handled, so the subscription sees the true pace."""

    def __init__(
        self,
        subscription: Subscription,
        handle: Callable[[Message], None],
        dispatcher: Dispatcher,
        is_listener: bool,
    ) -> None:
        self._subscription = subscription
        self._handle = handle
        self._dispatcher = dispatcher
        self._is_listener = is_listener
        self._reader: threads.Task | None = None
        self._cancelled = False
        self.timer: threads.Timer | None = None

    def resume(self) -> None:
        self._subscription.resume()
        if self._reader is None or not self._reader.is_alive():
            self._reader = threads.spawn("bus reader", self._read)

    def pause(self) -> None:
        self._subscription.pause()

    def cancel(self) -> None:
        """Start the handler no more, and disconnect once it has returned."""
        self._cancelled = True
        self._subscription.stop()
        if self.timer:
            self.timer.cancel()
        if self._reader is None or not self._reader.is_alive():
            self._subscription.close()

    def join(self) -> None:
        if self._reader:
            self._reader.join()

    def _read(self) -> None:
        while not self._cancelled:
            try:
                for message in self._subscription:
                    if not self._dispatcher.submit(partial(self._run, message), self._is_listener):
                        self._step_back(message)
                break
            except NSQError as error:
                # The other handlers must go on, and this subscription is still dialling.
                log.error("a bus subscription cannot be read: %s", error)
                time.sleep(_RETRY)
        if not self._cancelled:  # The client has been closed, so nothing more can come.
            self._dispatcher.stop()
        self._subscription.close()

    def _step_back(self, message: Message) -> None:
        """Leave the message to another instance, and take no more while this one is busy."""
        message.requeue(delay=0, backoff=False)
        dispatcher = self._dispatcher
        while dispatcher.is_open and not self._cancelled:
            if dispatcher.submit(lambda: None, self._is_listener):
                return

    def _run(self, message: Message) -> None:
        if self._cancelled:
            return  # Closing requeues it.
        try:
            self._handle(message)
        except Malformed as error:
            log.warning("%s is kept for later, as %s", message.id, error)
            message.requeue(backoff=False)
        except Exception:
            log.exception("the handler failed on %s, attempt %d", message.id, message.attempts)
            message.requeue()
        else:
            message.finish()
