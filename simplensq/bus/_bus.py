"""The public class of the bus."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from simplensq._producer.arguments import Body
from simplensq._runtime import checks, hooks, tasks
from simplensq._runtime.logs import RateLimitedLog, log
from simplensq._wire import names
from simplensq._workers import forks, signals
from simplensq._workers.calls import free_locals
from simplensq.bus import _envelope as envelope
from simplensq.bus._dispatcher import Dispatcher
from simplensq.bus._registration import Registration
from simplensq.bus._requester import Requester
from simplensq.bus._responder import Responder
from simplensq.client import Client
from simplensq.errors import NSQError, Reject
from simplensq.message import Message

_LISTENERS = "_listeners"  # One channel for all groups, so that a request gets one reply.
_FAILURE_OPTIONS = ("dead_letter", "max_attempts", "retry_delay", "backoff")
_WATCH_ADVICE = (
    "register the group with process() first, use a subject that ends in #ephemeral "
    "for broadcast only, or pass discard_waiting=True"
)


class Bus:
    """Carries values between services. A subject is a topic, or with lookupd a pattern.

    Handlers run one at a time, on the thread that dispatches: see :meth:`run` and
    :meth:`start`. Each call that registers one has subscribed when it returns, and returns a
    ``sid`` for :meth:`unsubscribe`.

    :param client: The bus does not close this client.
    :param group: The channel that :meth:`process` shares with the other members of the group. Give
        each service a name of its own.
    :param request_timeout: The default for :meth:`request`, in seconds.
    :param encode: Turns a value into bytes or text, in place of JSON.
    :param decode: Turns those bytes into a value. Give both, and the same in every service.
    """

    def __init__(
        self,
        client: Client,
        *,
        group: str = "default",
        request_timeout: float = 10,
        encode: Callable[[Any], Body] | None = None,
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        checks.instance("client", client, Client, "a simplensq.Client")
        self._client = client
        self._group = names.check("group", group)
        self._request_timeout = checks.timeout("request_timeout", request_timeout)
        self._serializer = envelope.Serializer(encode, decode)
        self._dispatcher = Dispatcher()
        self._requester = Requester(client, self._dispatcher)
        self._responder = Responder(client, self._serializer)
        self._lock = threading.RLock()  # Keeps registrations in step with dispatching.
        self._registrations: dict[int, Registration] = {}
        self._log = RateLimitedLog()
        self._running = threading.local()  # The listener that this thread is running.
        self._sids = itertools.count(1)
        self._background: tasks.Task | None = None
        self._closed = False

    def __enter__(self) -> Bus:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def publish(self, subject: str, value: object) -> None:
        """Publish an event. The body is the encoded value, with no envelope."""
        self._client.publish(subject, self._serializer.encode(value))

    def process(self, subject: str, handler: Callable[[Any, str], object], **options: Any) -> int:
        """Read a durable work queue. One member of the group gets each value.

        If ``handler(value, subject)`` raises, the value is retried after a growing delay. If it
        raises :class:`Reject`, or if the body cannot be decoded, the value goes to ``dead_letter``.

        :param options: ``dead_letter``, ``max_attempts``, ``retry_delay`` and ``backoff``, as for
            :meth:`Client.subscribe`.
        """
        checks.function("handler", handler)
        for name in options.keys() - _FAILURE_OPTIONS:
            raise TypeError(f"process() takes {', '.join(_FAILURE_OPTIONS)}, and not {name!r}")
        decode = self._serializer.decode

        def handle(message: Message) -> object:
            try:
                value = decode(message[1])
            except envelope.Malformed as error:
                if options.get("dead_letter") is None:
                    raise
                raise Reject(str(error)) from error
            return handler(value, message.topic)

        return self._register(next(self._sids), subject, self._group, handle, **options)

    def subscribe(
        self,
        subject: str,
        handler: Callable[[Any, str], object],
        *,
        limit: int | None = None,
        timeout: float | None = None,
        discard_waiting: bool = False,
    ) -> int:
        """Get every value from now on, until ``limit`` of them or ``timeout`` seconds.

        If ``handler(value, subject)`` raises, that is logged and the value is not retried.

        On a subject with no group yet, a subscriber would take the values that are waiting for
        one, and they would be gone when it ends. So that raises :class:`BacklogError`, as does a
        node that cannot be checked over HTTP, unless ``discard_waiting`` is set or the subject
        ends in ``#ephemeral``.
        """
        checks.function("handler", handler)
        left = math.inf if limit is None else checks.integer("limit", limit)
        if timeout is not None:
            checks.timeout("timeout", timeout)
        checks.instance("subject", subject, str, "a str")
        checks.flag("discard_waiting", discard_waiting)
        self._check_open()
        before_join = None
        if not discard_waiting:
            from simplensq.admin._watch import Watch  # It is slow to import.

            watch = Watch(self._client.admin, subject, _WATCH_ADVICE)
            watch.begin()
            before_join = watch.before_join
        sid = next(self._sids)

        def handle(message: Message) -> None:
            nonlocal left
            value = self._serializer.decode(message.body)
            if (left := left - 1) == 0:
                self.unsubscribe(sid)
            try:
                checks.has_run("the handler", forks.call(handler, value, message.topic))
            except checks.FATAL:
                raise
            except BaseException as error:
                self._log.error("a subscriber failed on %s", message.id, cause=error)
                free_locals(error)

        channel = f"{os.urandom(12).hex()}{names.EPHEMERAL}"
        return self._register(sid, subject, channel, handle, timeout, before_join=before_join)

    def once(
        self, subject: str, handler: Callable[[Any, str], object], *, discard_waiting: bool = False
    ) -> int:
        """Get the next value only. See :meth:`subscribe`."""
        return self.subscribe(subject, handler, limit=1, discard_waiting=discard_waiting)

    def listen(self, subject: str, handler: Callable[[Any], object]) -> int:
        """Reply to each request with the result of ``handler(value)``.

        One listener gets each request.
        """
        checks.function("handler", handler)
        topics = names.Topics([subject])

        def listener(value: Any) -> object:
            self._running.listener = topics, handler
            try:
                return handler(value)
            finally:
                self._running.listener = None

        handle = partial(self._responder.respond, listener)
        return self._register(next(self._sids), subject, _LISTENERS, handle)

    def request(self, subject: str, value: object = None, *, timeout: float | None = None) -> Any:
        """Return a listener's reply, or raise :class:`RemoteError` or :class:`RequestTimeout`.

        It works from any thread, with or without dispatching. While a handler waits here, the
        bus's listeners go on running, on threads of their own.
        """
        subject = names.check("subject", subject)
        timeout = self._request_timeout if timeout is None else checks.timeout("timeout", timeout)
        if self._requester.closed:
            raise NSQError("the bus is closed")
        topics, listener = getattr(self._running, "listener", None) or (None, None)
        serializer = self._serializer
        if topics and listener and (subject in topics.names or topics.matches(subject)):
            # A listener that asks itself would wait behind its own request.
            request = envelope.Request("", "", math.inf, envelope.Encoded(serializer.encode(value)))
            reply = envelope.load_reply(self._responder.run_listener(listener, request))
        else:
            reply = self._requester.request(subject, serializer.pack(value), timeout)
        return serializer.result(reply)

    def unsubscribe(self, sid: int) -> None:
        """Stop calling that handler. A ``sid`` that has already ended is ignored."""
        with self._lock:
            registration = self._registrations.pop(checks.integer("sid", sid), None)
        if registration:
            registration.cancel()

    def run(self) -> None:
        """Dispatch on this thread until :meth:`stop`, or until the client is closed.

        On the main thread, and unless the program handles that signal itself, SIGTERM lets the
        running handler end, closes the bus and raises ``SystemExit(143)``.
        """
        with signals.handling_sigterm(self.stop, self.close):
            self._open()
            self._dispatch(in_background=False)

    def start(self) -> None:
        """Dispatch on a background thread until :meth:`stop`."""
        self._open()
        self._dispatcher.stopping = False
        self._background = tasks.spawn("bus", self._dispatch_in_background)

    def stop(self) -> None:
        """End dispatching after the current handler. A signal handler may call this.

        If it comes before :meth:`run`, as a signal may, that returns at once.
        """
        self._dispatcher.stop()

    def close(self) -> None:
        """Stop, wait for the current handler, and end every subscription."""
        hooks.check_fork()
        self._closed = True
        self.stop()
        for sid in list(self._registrations):
            self.unsubscribe(sid)
        if not self._dispatcher.is_in_handler():
            self._join_background()
            self._dispatcher.join()
            self._release()

    def _register(
        self,
        sid: int,
        subject: str,
        channel: str,
        handle: Callable[[Message], object],
        timeout: float | None = None,
        **options: Any,
    ) -> int:
        checks.instance("subject", subject, str, "a str")
        self._check_open()
        subscription = self._client.subscribe(subject, channel, all_nodes=True, **options)
        schedule = self._dispatcher.schedule
        registration = Registration(subject, subscription, handle, schedule, channel == _LISTENERS)
        with self._lock:
            self._registrations[sid] = registration
            if timeout is not None:
                registration.timer = tasks.Timer(timeout, partial(self.unsubscribe, sid))
            if self._dispatcher.is_open:
                registration.resume()
        return sid

    def _open(self) -> None:
        self._check_open()
        if self._dispatcher.stopping:
            self._join_background()
        with self._lock:
            self._dispatcher.open()
            for registration in self._registrations.values():
                registration.resume()

    def _dispatch(self, in_background: bool) -> None:
        try:
            self._dispatcher.run(in_background)
        finally:
            with self._lock:
                for registration in self._registrations.values():
                    registration.pause()
                self._dispatcher.close()
            if self._closed:  # Perhaps by a handler, which could not wait for itself.
                self._release()

    def _dispatch_in_background(self) -> None:
        try:
            self._dispatch(in_background=True)
        except BaseException:
            log.exception("a handler has ended the bus's dispatching")

    def _join_background(self) -> None:
        if self._background:
            self._background.join()

    def _release(self) -> None:
        self._requester.close()
        self._responder.close()

    def _check_open(self) -> None:
        hooks.check_fork()
        if self._closed:
            raise NSQError("the bus is closed")
