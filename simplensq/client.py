"""The client, which checks its arguments and joins the producer and the consumer."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, ParamSpec, TypeVar, get_args

from simplensq._consumer.acks import Held
from simplensq._consumer.ioloop import IOLoop
from simplensq._net.addresses import Address
from simplensq._net.dialer import Dialer
from simplensq._producer.arguments import (
    Body,
    check_bodies,
    check_body,
    check_iterable,
    check_topic,
)
from simplensq._producer.batcher import Batcher, unconfirmed_error
from simplensq._producer.pipeline import Pipeline
from simplensq._producer.pool import Call, Pool
from simplensq._runtime import checks, hooks, lazy
from simplensq._runtime.clock import monotonic
from simplensq._settings import (
    LARGEST_SPOOL_LIMIT,
    SPOOL_LIMIT,
    Compression,
    Servers,
    Settings,
    Strategy,
    check_secret,
    check_spool,
    check_tls,
    from_environment,
    make_identity,
)
from simplensq._wire import commands
from simplensq.backoff import Backoff
from simplensq.errors import NSQError, SpoolError
from simplensq.events import Event, Events
from simplensq.message import Message, check_requeue

if TYPE_CHECKING:
    import ssl
    from datetime import timedelta

    from simplensq._consumer.consumer import Consumer, Shared
    from simplensq._producer.spool import Spool
    from simplensq._telemetry import Telemetry
    from simplensq.admin import ClusterAdmin
    from simplensq.dead_letters import DeadLetterTopic
    from simplensq.subscription import Subscription

_Options = ParamSpec("_Options")
_Client = TypeVar("_Client", bound="Client")
_State = tuple[Settings, Callable[[Event], object] | None]

_made_from_env: hooks.Registry[Client] = hooks.Registry()
"""The fixture ``nsq_env`` points these at its cluster."""

_RECONNECT = Backoff()
_MESSAGE_BACKOFF = Backoff(initial=0.1, maximum=0.1)


class Client:
    """Publishes to and consumes from an NSQ cluster.

    It does not connect until it is used. Threads may share it, and both processes can use it after
    a ``fork()``. :meth:`close`, a ``with`` block and a normal exit all close it cleanly. It is
    pickled as its options, including its secrets. All durations are in seconds.

    :param nsqd: TCP addresses: one, a sequence or a comma-separated string, each as ``host``,
        ``host:port``, ``[::1]:4150``, ``tcp://host:port`` or ``unix:///path``. A name with
        several addresses stands for all of them. If ``lookupd`` is not given either, it is
        ``127.0.0.1:4150``.
    :param lookupd: HTTP addresses of nsqlookupd in the same forms, or full URLs.
    :param nsqd_http: The HTTP address or URL of each ``nsqd``, in the same order, for
        :attr:`admin`. Without it, the port after the TCP port is tried.
    :param tls: ``True`` verifies nsqd against the system's roots; an ``ssl.SSLContext`` brings
        your own CA or a client certificate; ``False`` is plain. ``None`` is plain, but acts as
        ``True`` where nsqd demands TLS or where the secret would leave this machine.
    :param compression: ``"snappy"`` or ``"deflate"``.
    :param deflate_level: From 1 to 9. nsqd may use a lower level.
    :param auth_secret: Sent to nsqd if it asks for one, and to nothing else.
    :param timeout: The longest time for one call, including DNS, connecting and retries. For
        :meth:`publish_many`, a pipeline and the spool, it is the longest time with no progress.
    :param heartbeat_interval: A subscription drops a node that is silent for nearly twice this.
    :param msg_timeout: How long nsqd waits for a finish or a requeue. The default is nsqd's own.
    :param lookupd_poll_interval: The longest time between two lookups.
    :param reconnect: The waits between attempts to reconnect to a lost node.
    :param strategy: How a node is chosen to publish to: ``"round_robin"``, ``"random"``, or
        ``"failover"`` for the first healthy one.
    :param address_map: Maps a ``host:port`` that lookupd advertises to one that can be reached.
    :param max_message_size: A larger incoming message is a :class:`ProtocolError`.
    :param client_id: The name that nsqadmin shows. The default is the short host name.
    :param hostname: The host that nsqadmin shows. The default is the host name.
    :param lookupd_tls: An ``ssl.SSLContext`` for an ``https://`` lookupd with its own CA.
    :param lookupd_token: Sent to lookupd as a Bearer token, and to nothing else.
    :param topology_region: Sent to nsqd, which may prefer consumers in its own region.
    :param topology_zone: The same for the zone.
    :param spool: A file that keeps the messages that no node confirms in time, until one does.
        If it cannot be used, :class:`SpoolError` is raised here.
    :param spool_limit: The most bytes that the spool may hold.
    :param telemetry: Report metrics and spans through OpenTelemetry. It needs the ``telemetry``
        extra.
    :param on_event: Called with each :class:`Event`, in order, on a thread of its own.
    """

    def __init__(
        self,
        nsqd: str | Iterable[str] | None = None,
        *,
        lookupd: str | Iterable[str] | None = None,
        nsqd_http: str | Iterable[str] | None = None,
        tls: bool | ssl.SSLContext | None = None,
        compression: Compression | None = None,
        deflate_level: int = 6,
        auth_secret: str | bytes | None = None,
        timeout: float = 5,
        heartbeat_interval: float = 30,
        msg_timeout: float | None = None,
        lookupd_poll_interval: float = 15,
        reconnect: Backoff = _RECONNECT,
        strategy: Strategy = "round_robin",
        address_map: Mapping[str, str] | None = None,
        max_message_size: int = 64 << 20,
        client_id: str | None = None,
        hostname: str | None = None,
        lookupd_tls: ssl.SSLContext | None = None,
        lookupd_token: str | None = None,
        topology_region: str | None = None,
        topology_zone: str | None = None,
        spool: str | os.PathLike[str] | None = None,
        spool_limit: int = SPOOL_LIMIT,
        telemetry: bool = False,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if nsqd is None and lookupd is None:
            nsqd = "127.0.0.1"
        settings = Settings()
        settings.servers = Servers(
            nsqd, lookupd, nsqd_http, address_map, lookupd_tls, lookupd_token
        )
        if lookupd_tls and not any(url.startswith("https") for url in settings.lookupds):
            raise ValueError("lookupd_tls needs an https:// URL in lookupd")
        settings.tls = check_tls(tls)
        settings.secret = check_secret(auth_secret)
        settings.identity = make_identity(
            compression,
            deflate_level,
            msg_timeout,
            client_id=client_id,
            hostname=hostname,
            topology_region=topology_region,
            topology_zone=topology_zone,
        )
        settings.timeout = checks.timeout("timeout", timeout)
        settings.heartbeat_interval = checks.seconds(
            "heartbeat_interval", heartbeat_interval, least=1
        )
        settings.poll_interval = checks.timeout("lookupd_poll_interval", lookupd_poll_interval)
        checks.instance("reconnect", reconnect, Backoff, "a Backoff")
        settings.reconnect = reconnect
        settings.strategy = checks.choice("strategy", strategy, get_args(Strategy))
        settings.max_message_size = checks.integer("max_message_size", max_message_size)
        settings.spool = None if spool is None else check_spool(spool)
        settings.spool_limit = checks.integer("spool_limit", spool_limit, most=LARGEST_SPOOL_LIMIT)
        settings.telemetry = checks.flag("telemetry", telemetry)
        if on_event is not None:
            checks.function("on_event", on_event)
        self.__setstate__((settings, on_event))

    def __getstate__(self) -> _State:
        settings = self._dialer.settings
        if settings.servers.lookupd_tls or not isinstance(settings.tls, bool | None):
            raise TypeError(
                "a Client with an ssl.SSLContext cannot be pickled, as the context cannot; "
                "make the Client in the process that uses it"
            )
        return settings, self._dialer.events.callback

    def __setstate__(self, state: _State) -> None:
        settings, on_event = state
        self._assemble(Dialer(settings, Events(on_event)), IOLoop())

    def _assemble(self, dialer: Dialer, ioloop: IOLoop) -> None:
        self._dialer = dialer
        self._pool = Pool(dialer)
        self._ioloop = ioloop
        self._held = Held(ioloop)
        self._shared: list[Shared] = []
        self._consumers: hooks.Registry[Consumer] = hooks.Registry()
        self._pipelines: hooks.Registry[Pipeline] = hooks.Registry()
        self._closed = False
        self._imports = lazy.ImportsAtExit(dialer.settings.modules_for_publishing())
        self._telemetry: Telemetry | None = None
        if dialer.settings.telemetry:
            from simplensq._telemetry import Telemetry

            self._telemetry = Telemetry()
        self._count_sent = self._telemetry.count_sent if self._telemetry else None
        self._spool: Spool | None = None
        if path := dialer.settings.spool:
            from simplensq._producer.spool import Spool
            from simplensq._producer.spool_file import SpoolFile

            file = SpoolFile(path, dialer.settings.spool_limit, dialer.settings.timeout)
            self._spool = Spool(file, self._pool, dialer.events, self._count_sent)
            if self._telemetry:
                self._telemetry.watch_spool(path, self._spool)

    @property
    def spool(self) -> Spool | None:
        """The spool, or ``None`` if the client has none."""
        return self._spool

    @classmethod
    def from_env(
        cls: Callable[_Options, _Client], *args: _Options.args, **options: _Options.kwargs
    ) -> _Client:
        """Make a client from the environment; the arguments, those of ``Client``, come first.

        It reads ``NSQD_TCP_ADDRESSES`` and ``NSQLOOKUPD_HTTP_ADDRESSES`` (both, unless ``nsqd``
        or ``lookupd`` is given), ``NSQ_AUTH_SECRET`` and ``NSQ_LOOKUPD_TOKEN``. An empty variable
        counts as unset.
        """
        options.update(from_environment(options, has_nsqd=bool(args)))
        client = cls(*args, **options)
        _made_from_env.add(client)
        return client

    def for_node(self, nsqd: str) -> Client:
        """Return a new client with the same options, for this one node. Close it separately.

        It has no spool.
        """
        client, parent = object.__new__(Client), self._dialer
        settings = copy.copy(parent.settings)
        settings.servers = settings.servers.only(nsqd)
        settings.spool = None  # Another client would send this one's messages to any node.
        client._assemble(Dialer(settings, parent.events, parent.resolver), self._ioloop)
        return client

    @cached_property
    def admin(self) -> ClusterAdmin:
        """The statistics and the administration of every node, over HTTP."""
        from simplensq.admin._cluster import admin_of

        return admin_of(self._dialer.settings, self._dialer.resolver)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self._dialer.settings
        nsqds = ", ".join(map(str, settings.nsqds))
        return f"<Client nsqd=[{nsqds}] lookupd=[{settings.describe_lookupds()}]>"

    def close(self) -> None:
        """Flush every pipeline and close every subscription and connection.

        The spool is sent for as long as nodes confirm, and the rest stays in its file.
        Raises :class:`PublishError` if a pipeline had messages that could not be confirmed.
        """
        hooks.check_fork()
        self._closed = True
        self._imports.names.clear()
        with ExitStack() as steps:  # Each runs, last first, whatever the others raise.
            steps.callback(self._dialer.events.flush)
            steps.callback(self._pool.close)
            if self._spool is not None:
                steps.callback(self._spool.close)
            for consumer in self._consumers:
                consumer.begin_close()  # All at once, so that they share one timeout.
                steps.callback(consumer.close)
            for pipeline in self._pipelines:
                steps.callback(pipeline.flush)

    def publish(
        self, topic: str, body: Body, *, delay: float | timedelta = 0, timeout: float | None = None
    ) -> None:
        """Return once an nsqd has confirmed the message, or raise :class:`PublishError`.

        With a spool, a message that an outage holds up is saved there, and the call returns.

        :param body: Bytes, or a ``str`` to send as UTF-8. It may not be empty.
        :param delay: How long consumers must wait for it, in seconds or as a ``timedelta``.
        :param timeout: Takes the place of the client's timeout for this call.
        """
        hooks.check_fork()
        topic = check_topic(topic)
        if type(body) is not bytes or not 0 < len(body) <= commands.MAX_BODY:
            body = check_body(body)
        delay = 0 if delay == 0 else checks.delay("delay", delay)
        timeout = self._pool.timeout if timeout is None else checks.timeout("timeout", timeout)
        if self._telemetry is None:
            self._publish(topic, body, delay, timeout)
        else:
            self._telemetry.publish_one(topic, partial(self._publish, topic, body, delay, timeout))

    def _publish(self, topic: str, body: bytes, delay: float, timeout: float) -> Address | None:
        """Return the node that has confirmed the message, or None if the spool has it."""
        call, spool = Call(timeout, topic), self._spool
        if spool is not None and (outage := spool.outage()):
            with suppress(SpoolError):
                spool.keep(topic, [(delay, [body])], outage, call.deadline - timeout / 2)
                return None
            call = Call(timeout / 2, topic)  # The nodes get the other half of the time.
        try:
            try:
                return self._pool.deliver(commands.pub(topic, body, delay), call)
            except NSQError as error:
                if spool is None or call.is_refused:
                    raise
                waited = monotonic() - (call.deadline - call.timeout)
                spool.keep(topic, [(max(delay - waited, 0), [body])], error, call.deadline)
                return None
        except NSQError as error:
            raise unconfirmed_error(error, 0, [(topic, body)]) from error

    def publish_many(
        self,
        topic: str,
        bodies: Iterable[Body],
        *,
        delay: float | timedelta = 0,
        timeout: float | None = None,
    ) -> int:
        """Publish in batches spread over the nodes, and return the count. It is not atomic.

        A list or tuple is checked whole before any I/O, and each body ends up either confirmed
        or in ``PublishError.unconfirmed``. Any other iterable is read lazily, and no further
        once something has failed. What the spool takes counts as confirmed.

        :param timeout: The seconds allowed with no progress, in place of the client's.
        """
        hooks.check_fork()
        topic, delay = check_topic(topic), checks.delay("delay", delay)
        check_iterable(bodies)
        if timeout is not None:
            checks.timeout("timeout", timeout)

        def publish() -> int:
            if isinstance(bodies, list | tuple):
                return self._batchers(timeout)().send_all(topic, delay, check_bodies(bodies))
            with self._pipeline(timeout) as pipeline:
                pipeline._publish_all(topic, delay, bodies)
            return pipeline.confirmed

        return self._telemetry.publish_many(topic, publish) if self._telemetry else publish()

    def pipeline(self) -> Pipeline:
        """Return a :class:`Pipeline`, whose ``publish`` does not wait for a confirmation."""
        return self._pipeline(None)

    def _pipeline(self, timeout: float | None) -> Pipeline:
        pipeline = Pipeline(self._batchers(timeout))
        self._pipelines.add(pipeline)
        return pipeline

    def _batchers(self, timeout: float | None) -> Callable[[], Batcher]:
        return partial(Batcher, self._pool, self._spool, timeout, self._count_sent)

    def subscribe(
        self,
        topic: str | Iterable[str],
        channel: str,
        *,
        limit: int | None = None,
        idle_timeout: float | None = None,
        duration: float | None = None,
        connect_timeout: float | None = None,
        max_in_flight: int = 2500,
        rate: float | None = None,
        auto_touch: bool = True,
        backoff: Backoff | None = _MESSAGE_BACKOFF,
        max_attempts: int | None = None,
        dead_letter: str | DeadLetterTopic | Callable[[Message], object] | None = None,
        retry_delay: float
        | timedelta
        | Backoff
        | Callable[[Message], float | timedelta]
        | None = None,
        dedupe: bool | Callable[[Message], Hashable] = False,
        sample_rate: int = 0,
        all_nodes: bool = False,
        before_join: Callable[[str, str], object] | None = None,
    ) -> Subscription:
        """Subscribe to a channel. No message is fetched until you loop over the result.

        It raises an error if no server can be reached in time, or if every node refuses.
        If lookupd does not know the topic yet, the loop waits for it.

        :param topic: A name or several. With lookupd, also a pattern over dot-separated names:
            ``*`` is one part and ``>`` is the rest.
        :param limit: End the loop after this many messages, and fetch no more than that.
        :param idle_timeout: End the loop when the queue has been empty for this long. If some
            node could not be checked, raise :class:`ConnectError` instead.
        :param duration: End the loop this many seconds after it began, as :meth:`Subscription.stop`
            does.
        :param connect_timeout: How long to wait here for a first server. The default is the
            client's ``timeout``, and ``math.inf`` is for ever.
        :param max_in_flight: The most unacknowledged messages, over all nodes.
        :param rate: The most messages a second, evenly spaced, over all the loops and workers of
            this subscription. The others stay in nsqd.
        :param auto_touch: Touch the message or batch that the loop body is working on. Also touch
            earlier messages, while you continue to finish or requeue some of them.
        :param backoff: The waits between messages while every new one fails, or ``None``.
        :param max_attempts: A message that has failed this many times goes to ``dead_letter``.
            It may get one try more.
        :param dead_letter: Where a message goes if it is rejected or reaches ``max_attempts``: a
            :class:`DeadLetterTopic`, the name of a topic for the body alone, or a function of the
            message. The message is finished once that has succeeded.
        :param retry_delay: How long a failed message waits: seconds or a ``timedelta``, a function
            from the message to either, or a :class:`Backoff`. The default is about one second,
            multiplied by 1.5 for each later attempt, up to ten minutes.
        :param dedupe: Finish and skip repeats of recently finished messages. ``True`` compares
            ids; a function of the message gives another key, or ``None`` for no key.
        :param sample_rate: The percentage to receive. nsqd discards the rest, for the whole
            channel.
        :param all_nodes: Subscribe on every node that lookupd knows, which creates the topic
            there. Then the first message on a node does not wait for a lookup.
        :param before_join: Called with a node's ``host:port`` and the topic before each attempt
            to subscribe there, on a thread of its own. If it raises :class:`BacklogError`, the
            node is left out until a later attempt.
        """
        # Imported here, so that a program that only publishes starts sooner.
        from simplensq._consumer.consumer import Consumer, Shared
        from simplensq._consumer.options import Options
        from simplensq.subscription import Subscription

        options = Options(
            topic,
            channel,
            limit=limit,
            idle_timeout=idle_timeout,
            duration=duration,
            connect_timeout=connect_timeout,
            max_in_flight=max_in_flight,
            rate=rate,
            auto_touch=auto_touch,
            backoff=backoff,
            max_attempts=max_attempts,
            dead_letter=dead_letter,
            retry_delay=retry_delay,
            dedupe=dedupe,
            sample_rate=sample_rate,
            all_nodes=all_nodes,
            before_join=before_join,
        )
        if options.topics.patterns and not self._dialer.settings.lookupds:
            raise ValueError("a topic pattern needs lookupd, which knows what topics there are")
        if self._closed:
            raise NSQError("the client is closed")

        hooks.check_fork()
        if not self._shared:  # If several threads each add one, they all use the first.
            self._shared.append(Shared(self._dialer, self._ioloop, self._held))
        observer = self._telemetry.observer(options) if self._telemetry else None
        consumer = Consumer(options, self._shared[0], self.publish, observer)
        self._consumers.add(consumer)
        subscription = Subscription(consumer)
        consumer.open()
        if self._spool is not None:
            self._spool.wake()
        return subscription

    def finish(self, message_id: str) -> None:
        """Tell nsqd that a message has been dealt with.

        Like :meth:`requeue`, it may come from any thread, also after the loop has ended, and is
        sent within 50 ms. Only the first finish or requeue counts. If the message is yielded again,
        the id stands for the new delivery.
        """
        self._held.finish(message_id)

    def requeue(
        self, message_id: str, *, delay: float | timedelta | None = None, backoff: bool = True
    ) -> None:
        """Ask nsqd to deliver a message again.

        :param delay: How long to wait first. By default, the subscription's ``retry_delay``.
        :param backoff: Whether this is a failure. Only a failure can slow the subscription or make
            a dead letter.
        """
        self._held.requeue(message_id, check_requeue(delay, backoff), backoff)

    def touch(self, message_id: str) -> None:
        """Restart a message's timeout, up to nsqd's ``--max-msg-timeout`` after its delivery."""
        self._held.touch(message_id)
