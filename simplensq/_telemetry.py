"""OpenTelemetry metrics and spans, named by version 1.45 of its messaging conventions.

A subscription's counts are read when the SDK collects them, so the plain loop pays nothing for
each message. An exception is recorded only by its type, because its text may quote a body.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, get_args

from simplensq._consumer.observer import Observer
from simplensq._consumer.stats import State, Stats
from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._runtime import hooks
from simplensq._version import __version__
from simplensq._wire.names import EPHEMERAL
from simplensq.errors import NSQError, PublishError, SpoolError
from simplensq.message import Batch, Message, _Acknowledgeable

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise ImportError("telemetry=True needs: pip install 'simplensq[telemetry]'") from error

if TYPE_CHECKING:
    from simplensq._consumer.options import Options
    from simplensq._workers.calls import Handler

Attributes = dict[str, str | int | bool]
_Key = tuple[tuple[str, str | int | bool], ...]  # Attributes in a form that can be hashed.

_SCHEMA = "https://opentelemetry.io/schemas/1.45.0"
_BATCH_COUNT = "messaging.batch.message_count"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

_tracer = trace.get_tracer("simplensq", __version__, schema_url=_SCHEMA)
_meter = metrics.get_meter("simplensq", __version__, schema_url=_SCHEMA)
_histogram = partial(_meter.create_histogram, explicit_bucket_boundaries_advisory=_BUCKETS)
_publish_duration = _histogram("messaging.client.operation.duration", "s", "Time to publish.")
_process_duration = _histogram("messaging.process.duration", "s", "Time to handle a message.")
_sent = _meter.create_counter(
    "messaging.client.sent.messages", "{message}", "Messages that the client tried to publish."
)


def _attributes(topic: str, channel: str | None = None) -> Attributes:
    """Ephemeral names are left out. They are often random, and each would be a new time series."""
    # The conventions have renamed the first of these, and many tools still look for it.
    attributes: Attributes = {"messaging.system": "nsq", "messaging.system.name": "nsq"}
    if EPHEMERAL in topic:
        attributes["messaging.destination.temporary"] = True
    elif set(topic) & set("*>,"):
        attributes["messaging.destination.template"] = topic
    else:
        attributes["messaging.destination.name"] = topic
    if channel and EPHEMERAL not in channel:
        attributes["messaging.consumer.group.name"] = channel
    return attributes


def _operation(name: str, kind: str) -> Attributes:
    return {"messaging.operation.name": name, "messaging.operation.type": kind}


def _error_type(error: BaseException | None) -> Attributes:
    if isinstance(error, PublishError) and error.__cause__:
        error = error.__cause__
    return {} if error is None else {"error.type": type(error).__qualname__}


@contextmanager
def _measure(
    kind: trace.SpanKind, duration: metrics.Histogram, attributes: Attributes, details: Attributes
) -> Iterator[trace.Span]:
    """Record the block as a span and a duration. Only the span gets the ``details``."""
    name, topic = attributes["messaging.operation.name"], "messaging.destination.name"
    with _tracer.start_as_current_span(
        f"{name} {attributes.get(topic, '')}".strip(),
        kind=kind,
        attributes=attributes | details,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        began = time.perf_counter()
        try:
            yield span
        except BaseException as error:
            attributes = attributes | _error_type(error)
            span.set_attributes(attributes)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            duration.record(time.perf_counter() - began, attributes)


def _publishing(topic: str) -> AbstractContextManager[trace.Span]:
    attributes = _attributes(topic) | _operation("publish", "send")
    return _measure(trace.SpanKind.CLIENT, _publish_duration, attributes, {})


def _server(address: Address) -> Attributes:
    server: Attributes = {"server.address": address.host}
    return server if address.is_unix else server | {"server.port": address.port}


class Telemetry:
    """What a client calls."""

    def publish_one(self, topic: str, publish: Callable[[], Address | None]) -> None:
        try:
            with _publishing(topic) as span:
                if node := publish():
                    span.set_attributes(_server(node))
                    self.count_sent(topic, 1, node)
        except PublishError as error:
            self.count_sent(topic, 1, error)
            raise

    def publish_many(self, topic: str, publish: Callable[[], int]) -> int:
        with _publishing(topic) as span:
            try:
                span.set_attribute(_BATCH_COUNT, count := publish())
            except PublishError as error:
                span.set_attribute(_BATCH_COUNT, error.confirmed + len(error.unconfirmed))
                raise
        return count

    def count_sent(self, topic: str, count: int, outcome: Address | NSQError) -> None:
        details = _server(outcome) if isinstance(outcome, Address) else _error_type(outcome)
        _sent.add(count, _attributes(topic) | _operation("publish", "send") | details)

    def watch_spool(self, path: str, spool: Sized) -> None:
        self.spool = path, spool
        _with_spools.add(self)

    def observer(self, options: Options) -> Observer:
        return _SubscriptionObserver(options)


@lru_cache(maxsize=1024)
def _process_attributes(nsqd: str, topic: str, channel: str) -> Attributes:
    server = _server(addresses.nsqd(nsqd))
    return _attributes(topic, channel) | _operation("process", "process") | server


def _has_sdk() -> bool:
    """Tell whether anything is recorded. The providers in the API's own packages do nothing."""
    providers = trace.get_tracer_provider(), metrics.get_meter_provider()
    api = trace.__name__, metrics.__name__
    return not all(type(each).__module__.startswith(api) for each in providers)


def describe_span() -> dict[str, str]:
    """Return what ``call_in_span`` needs of the current span, or nothing if there is none."""
    description: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(description)
    return description


def call_in_span(description: dict[str, str], function: Callable[[], object]) -> object:
    """Make a span of another process the parent of those that the function starts."""
    token = context.attach(TraceContextTextMapPropagator().extract(description))
    try:
        return function()
    finally:
        context.detach(token)


def _processing(first: Message, details: Attributes) -> AbstractContextManager[object]:
    attributes = _process_attributes(first.nsqd, first.topic, first.channel)
    return _measure(trace.SpanKind.CONSUMER, _process_duration, attributes, details)


class _Traced(_Acknowledgeable):
    """Measures the call of a handler, or else the outermost ``with`` block."""

    _depth = 0

    def _span(self) -> AbstractContextManager[object]:
        raise NotImplementedError

    def begin_span(self) -> None:
        if not self._depth:
            self._open_span = self._span()
            self._open_span.__enter__()
        self._depth += 1

    def end_span(self, error: BaseException | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        if error is None:
            self._open_span.__exit__(None, None, None)
        else:
            self._open_span.__exit__(type(error), error, error.__traceback__)

    def __enter__(self) -> Any:
        self.begin_span()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool | None:
        self.end_span(error)
        return super().__exit__(kind, error, trace)


class _TracedMessage(_Traced, Message):
    def _span(self) -> AbstractContextManager[object]:
        return _processing(self, {"messaging.message.id": self.id})


class _TracedBatch(_Traced, Batch):
    def _span(self) -> AbstractContextManager[object]:
        if not self:
            return nullcontext()
        return _processing(self[0], {_BATCH_COUNT: len(self)})


class _SubscriptionObserver(Observer):
    message_type = _TracedMessage
    batch_type = _TracedBatch

    def __init__(self, options: Options) -> None:
        topics = ",".join([*options.topics.names, *options.topics.patterns])
        self._key = tuple(_attributes(topics, options.channel).items())
        self._counted: Counter[str] = Counter()
        self._read_stats: Callable[[], Stats] | None = None

    def wrap(self, handler: Handler) -> Handler:
        no_sdk_at = None

        def traced(message: Message) -> object:
            # An SDK can be set up at any time. Asking is slow, so it is done once for each read.
            nonlocal no_sdk_at
            if message._arrival.received_at == no_sdk_at:
                return handler(message)
            if not _has_sdk():
                no_sdk_at = message._arrival.received_at
                return handler(message)
            assert isinstance(message, _TracedMessage)
            message.begin_span()
            try:
                result = handler(message)
            except BaseException as error:
                message.end_span(error)
                raise
            message.end_span(None)
            return result

        return traced

    def opened(self, read_stats: Callable[[], Stats]) -> None:
        self._read_stats = read_stats
        _subscriptions.open.add(self)

    def closed(self) -> None:
        self.read()
        self._read_stats = None

    def read(self) -> tuple[_Key, Stats] | None:
        if (read_stats := self._read_stats) is None:
            return None
        self._add_to_totals(stats := read_stats())
        return self._key, stats

    def _add_to_totals(self, stats: Stats) -> None:
        with _subscriptions.lock:
            for field, total in _subscriptions.totals.items():
                increase = max(getattr(stats, field) - self._counted[field], 0)
                self._counted[field] += increase
                total[self._key] += increase


_COUNTERS = {
    "received": ("messaging.client.consumed.messages", "Messages that the loop has taken."),
    "finished": ("simplensq.finished.messages", "Messages that were finished."),
    "requeued": ("simplensq.requeued.messages", "Messages that the program has requeued."),
    "dead_lettered": ("simplensq.dead_lettered.messages", "Messages that became dead letters."),
    "returned": ("simplensq.returned.messages", "Prefetched messages that were requeued untried."),
    "late": ("simplensq.late.messages", "Messages that were acknowledged too late."),
}


class _Subscriptions:
    """The counts of the whole process. They go on growing when a subscription is replaced."""

    def __init__(self) -> None:
        self.open: hooks.Registry[_SubscriptionObserver] = hooks.Registry()
        self.totals = {field: Counter[_Key]() for field in _COUNTERS}
        self.after_fork()
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()

    def read(self) -> list[tuple[_Key, Stats]]:
        return [reading for observer in self.open if (reading := observer.read())]

    def observe_count(self, field: str, options: object) -> list[metrics.Observation]:
        self.read()
        with self.lock:
            totals = self.totals[field].copy()
        operation = _operation("receive", "receive") if field == "received" else {}
        return [metrics.Observation(total, dict(key) | operation) for key, total in totals.items()]

    def observe_in_flight(self, options: object) -> list[metrics.Observation]:
        totals = Counter[_Key]()
        for key, stats in self.read():
            totals[key] += stats.in_flight
        return [metrics.Observation(total, dict(key)) for key, total in totals.items()]

    def observe_busy_for(self, options: object) -> list[metrics.Observation]:
        readings = sorted(self.read(), key=lambda reading: reading[1].busy_for)
        longest = dict(readings)
        return [metrics.Observation(stats.busy_for, dict(key)) for key, stats in longest.items()]

    def observe_states(self, options: object) -> list[metrics.Observation]:
        counts = Counter((key, stats.state) for key, stats in self.read())
        return [
            metrics.Observation(counts[key, state], {**dict(key), "simplensq.state": state})
            for key in {key for key, _ in counts}
            for state in get_args(State)
        ]


def _observe_spools(options: object) -> list[metrics.Observation]:
    observations = []
    for path, spool in dict(each.spool for each in _with_spools).items():
        with suppress(SpoolError):
            observations.append(metrics.Observation(len(spool), {"file.path": path}))
    return observations


def _create_observable_instruments(subscriptions: _Subscriptions) -> None:
    _meter.create_observable_gauge(
        "simplensq.spool.messages",
        [_observe_spools],
        "{message}",
        "Messages that are waiting in a spool.",
    )
    for field, (name, description) in _COUNTERS.items():
        callback = partial(subscriptions.observe_count, field)
        _meter.create_observable_counter(name, [callback], "{message}", description)
    _meter.create_observable_up_down_counter(
        "simplensq.in_flight.messages",
        [subscriptions.observe_in_flight],
        "{message}",
        "Messages that nsqd is waiting to hear about.",
    )
    _meter.create_observable_up_down_counter(
        "simplensq.subscription.count",
        [subscriptions.observe_states],
        "{subscription}",
        "Subscriptions in each state.",
    )
    _meter.create_observable_gauge(
        "simplensq.busy_for",
        [subscriptions.observe_busy_for],
        "s",
        "The age of the oldest message that the program is working on.",
    )


_subscriptions = _Subscriptions()
_with_spools: hooks.Registry[Telemetry] = hooks.Registry()
_create_observable_instruments(_subscriptions)
