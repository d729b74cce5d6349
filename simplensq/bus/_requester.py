"""Publishing a request, and waiting for its reply."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from simplensq._runtime import hooks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.logs import RateLimitedLog
from simplensq._wire import names
from simplensq.bus import _envelope as envelope
from simplensq.bus._dispatcher import Dispatcher
from simplensq.client import Client
from simplensq.errors import NSQError, RequestTimeout
from simplensq.message import Message
from simplensq.subscription import Subscription


class _Wait:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.outcome: envelope.Reply | NSQError | None = None


class Requester:
    """Reads replies from one ephemeral topic, on every node that a request may be sent to."""

    def __init__(self, client: Client, dispatcher: Dispatcher) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self._log = RateLimitedLog()
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._topic = f"_reply.{os.urandom(12).hex()}{names.EPHEMERAL}"
        self._serial = itertools.count()
        self._waits: dict[str, _Wait] = {}
        self._lock = threading.RLock()
        self._connecting: tasks.Task | None = None
        self._replies: Subscription | NSQError | None = None
        self._messages: Iterator[Message | None] = iter(())
        self._reading = threading.RLock()
        self.closed = False

    def request(self, subject: str, value: object, timeout: float) -> envelope.Reply:
        hooks.check_fork()
        deadline = monotonic() + timeout
        request = envelope.Request(
            str(next(self._serial)), self._topic, time.time() + timeout, value
        )
        body = envelope.dump_request(request)
        if not isinstance(self._replies, Subscription):
            self._await_connection(timeout)

        woken: SimpleQueue[None] = SimpleQueue()
        in_handler = self._dispatcher.thread is threading.current_thread()
        wait = _Wait(self._dispatcher.wake if in_handler else partial(woken.put, None))
        try:
            self._waits[request.id] = wait
            self._client.publish(subject, body)
            if in_handler:
                self._dispatcher.wait_in_handler(lambda: wait.outcome is not None, deadline)
            else:
                with suppress(Empty):
                    tasks.wait_for(woken, deadline)
        finally:
            self._waits.pop(request.id, None)

        if wait.outcome is None:
            raise RequestTimeout(
                f"no reply on {subject!r} within {timeout:g} s; check that a listener is "
                "running, and that it reads every node that this client publishes to"
            )
        if isinstance(wait.outcome, NSQError):
            raise wait.outcome
        return wait.outcome

    def close(self) -> None:
        self.closed = True
        if isinstance(replies := self._replies, Subscription):
            replies.close()

    def _await_connection(self, timeout: float) -> None:
        """Wait for the one attempt to subscribe that all callers share."""
        with self._lock:
            is_over = self._connecting is None or not self._connecting.is_alive()
            if is_over and not isinstance(self._replies, Subscription):
                self._replies, self._connecting = None, tasks.Task("bus connect", self._connect)
            connecting = self._connecting
        if connecting:
            connecting.start()
            connecting.join(timeout)
        if isinstance(outcome := self._replies, NSQError):
            raise outcome
        if outcome is None:
            raise RequestTimeout(f"no nsqd could be reached for replies within {timeout:g} s")

    def _connect(self) -> None:
        try:
            channel = f"requester{names.EPHEMERAL}"
            self._replies = self._client.subscribe(self._topic, channel, all_nodes=True)
        except NSQError as error:
            self._replies = error
        else:
            self._messages = self._replies.poll(self._read)
            self._read()
            if self.closed:
                self.close()

    def _read(self) -> None:
        """Pass on the replies that have come. The I/O thread calls this, which saves a thread."""
        reason = NSQError("the bus or its client was closed before the reply came")
        with self._reading:
            try:
                for message in self._messages:
                    if message is None:
                        return
                    message.finish()
                    try:
                        reply = envelope.load_reply(message.body)
                    except envelope.Malformed as error:
                        self._log.warning("the reply %s is ignored, as %s", message.id, error)
                    else:
                        self._complete(reply.id, reply)
            except NSQError as error:
                reason = error
        replies, self._replies = self._replies, None
        if isinstance(replies, Subscription):
            replies.close()
        for request_id in list(self._waits):
            self._complete(request_id, reason)

    def _complete(self, request_id: str, outcome: envelope.Reply | NSQError) -> None:
        if wait := self._waits.pop(request_id, None):
            wait.outcome = outcome
            wait.wake()
