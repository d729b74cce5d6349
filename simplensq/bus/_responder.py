"""Running a listener for each request, and publishing its reply."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from simplensq._runtime import checks, hooks, tasks
from simplensq._runtime.logs import RateLimitedLog
from simplensq._wire import names
from simplensq._workers import forks
from simplensq._workers.calls import free_locals
from simplensq.bus import _envelope as envelope
from simplensq.client import Client
from simplensq.errors import NSQError, PublishError, ServerError
from simplensq.message import Message

Listener = Callable[[Any], object]

_CLEANUP_INTERVAL = 1.0


class Responder:
    """Replies through the node that the request came from, which both sides must know.

    A reply to a requester that has gone creates its topic again, with no channel, and nsqd
    keeps such a topic for ever. So once the last request for a reply topic has expired, the
    responder subscribes to it and disconnects. That deletes it, unless the requester is there.
    """

    def __init__(self, client: Client, serializer: envelope.Serializer) -> None:
        self._client = client
        self._serializer = serializer
        self._log = RateLimitedLog()
        self._nodes: dict[str, Client] = {}
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()  # Guards the two fields below.
        self._reply_topics: dict[tuple[str, str], float] = {}  # When to delete each.
        self._timer: tasks.Timer | None = None

    def respond(self, listener: Listener, message: Message) -> None:
        request = envelope.load_request(message.body)
        if time.time() >= request.expires:
            self._log.warning(
                "the request %s is not run: it expired, or a clock is wrong", message.id
            )
            return
        body = self.run_listener(listener, request)
        if time.time() < request.expires:
            self._reply(message.nsqd, request, body)
            self._delete_later(message.nsqd, request)

    def run_listener(self, listener: Listener, request: envelope.Request) -> bytes:
        """Run the listener, and return the body of the reply."""
        try:
            value = forks.call(listener, self._serializer.unpack(request.value))
            checks.has_run("the listener", value)
            return envelope.dump_reply(request.id, self._serializer.pack(value))
        except checks.FATAL:
            raise
        except BaseException as error:
            self._log.error("a listener failed, and its error is sent as the reply", cause=error)
            free_locals(error)
            return envelope.dump_failure(request.id, error)

    def close(self) -> None:
        with self._lock:
            timer, self._timer = self._timer, None
            due, self._reply_topics = list(self._reply_topics), {}
        if timer:
            timer.cancel()
            timer.join()
        self._delete(due)
        for client in self._nodes.values():
            client.close()

    def _reply(self, nsqd: str, request: envelope.Request, body: bytes) -> None:
        if nsqd not in self._nodes:
            self._nodes[nsqd] = self._client.for_node(nsqd)
        client = self._nodes[nsqd]
        try:
            try:
                client.publish(request.reply_to, body)
            except PublishError as error:
                if not isinstance(error.__cause__, ServerError):
                    raise
                # The reply may be too large. The requester should get an error, and not a timeout.
                client.publish(request.reply_to, envelope.dump_failure(request.id, error.__cause__))
        except PublishError as error:
            self._log.error("a reply could not be sent: %s", error)

    def _delete_later(self, nsqd: str, request: envelope.Request) -> None:
        key = (nsqd, request.reply_to)
        with self._lock:
            self._reply_topics[key] = max(self._reply_topics.get(key, 0), request.expires)
            self._timer = self._timer or tasks.Timer(_CLEANUP_INTERVAL, self._delete_due)

    def _delete_due(self) -> None:
        with self._lock:
            due = [key for key, when in self._reply_topics.items() if when <= time.time()]
            for key in due:
                del self._reply_topics[key]
        self._delete(due)
        with self._lock:
            self._timer = None
            if self._reply_topics:
                self._timer = tasks.Timer(_CLEANUP_INTERVAL, self._delete_due)

    def _delete(self, topics: list[tuple[str, str]]) -> None:
        failed = set()
        for nsqd, topic in topics:
            try:
                if nsqd not in failed:
                    self._nodes[nsqd].subscribe(topic, f"cleanup{names.EPHEMERAL}").close()
            except NSQError as error:
                failed.add(nsqd)
                self._log.warning("reply topics could not be deleted: %s", error)
