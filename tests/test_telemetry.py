"""OpenTelemetry, with the real SDK."""

import sys

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes
from opentelemetry.semconv._incubating.metrics import messaging_metrics

from simplensq import Bus, Client, PublishError, Reject
from tests.support import direct, drain, eventually, numbered, output_of, python

pytestmark = pytest.mark.one_backend

READER, SPANS = InMemoryMetricReader(), InMemorySpanExporter()


@pytest.fixture(scope="module", autouse=True)
def _sdk():
    if not isinstance(trace.get_tracer_provider(), TracerProvider):  # They can be set only once.
        metrics.set_meter_provider(MeterProvider([READER]))
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(SPANS))


@pytest.fixture
def nsq(make_cluster):
    SPANS.clear()
    return direct(make_cluster(lookupds=0), telemetry=True)


def all_points():
    (resource,) = READER.get_metrics_data().resource_metrics
    (scope,) = resource.scope_metrics
    return [(each.name, point) for each in scope.metrics for point in each.data.data_points]


def read(topic, by="error.type"):
    """Map each metric of the topic, with the attribute `by` if it is there, to its value."""
    return {
        f"{name} {point.attributes.get(by, '')}".strip(): getattr(point, "count", None)
        or point.value
        for name, point in all_points()
        if point.attributes.get("messaging.destination.name") == topic
    }


def spans(operation):
    return [span for span in SPANS.get_finished_spans() if span.name.startswith(operation)]


def test_the_plain_loop_is_counted_across_subscriptions(nsq, topic):
    nsq.publish_many(topic, numbered(30))
    drain(nsq, topic, limit=20)
    with nsq.subscribe(topic, "c", limit=3, dead_letter=print) as messages:
        first, second, _ = messages
        first.requeue(delay=600)
        second.reject()
        eventually(lambda: messages.stats.dead_lettered)
        found = read(topic, by="simplensq.state")
    assert found.pop("simplensq.busy_for") > 0
    assert {name: value for name, value in found.items() if value} == {
        "messaging.client.sent.messages": 30,
        "messaging.client.operation.duration": 1,
        "messaging.client.consumed.messages": 23,
        "simplensq.finished.messages": 21,
        "simplensq.requeued.messages": 1,
        "simplensq.dead_lettered.messages": 1,
        "simplensq.in_flight.messages": 1,
        "simplensq.subscription.count working": 1,
    }
    assert read(topic)["messaging.client.consumed.messages"] == 23
    assert not spans("process")


def test_every_way_to_publish_is_counted_and_so_are_failures(nsq, topic):
    nsq.publish(topic, "x")
    nsq.publish_many(topic, iter(numbered(10)))
    with nsq.pipeline() as pipeline:
        pipeline.publish(topic, "x")
    with pytest.raises(PublishError):
        nsq.publish(topic, bytes(1 << 20) + b"x")
    with pytest.raises(PublishError):
        nsq.publish_many(topic, [b"x", bytes(1 << 20) + b"x"])
    assert read(topic) == {
        "messaging.client.sent.messages": 13,
        "messaging.client.sent.messages ServerError": 2,
        "messaging.client.operation.duration": 2,
        "messaging.client.operation.duration ServerError": 2,
    }
    outcomes = [(span.name, span.status.is_ok) for span in spans("publish")]
    assert outcomes == [(f"publish {topic}", ok) for ok in (True, True, False, False)]


def test_a_spooled_message_counts_as_sent_once_nsqd_confirms_it(make_cluster, topic, tmp_path):
    def waiting():
        points = (point for name, point in all_points() if name == "simplensq.spool.messages")
        return [point.value for point in points if point.attributes["file.path"] == str(path)]

    cluster, path = make_cluster(lookupds=0), tmp_path / "spool.db"
    cluster.nsqds[0].stop()
    nsq = direct(cluster, telemetry=True, spool=path)
    SPANS.clear()
    nsq.publish(topic, b"x", timeout=0.02)
    nsq.publish_many(topic, numbered(4))
    assert (read(topic), waiting()) == ({"messaging.client.operation.duration": 2}, [5])
    cluster.nsqds[0].start()
    nsq.spool.flush()
    nsq.publish(topic, b"y")
    assert read(topic, by="server.address")["messaging.client.sent.messages 127.0.0.1"] == 6
    assert waiting() == [0]
    _, many, one = (span.attributes for span in spans("publish"))
    assert (many["messaging.batch.message_count"], one["server.address"]) == (4, "127.0.0.1")


def in_blocks(messages, handler):
    for message in messages:
        with message:
            handler(message)


def in_run(messages, handler):
    messages.run(handler, workers=2)


def in_blocks_within_run(messages, handler):
    def outer(message):
        with message:
            pass
        handler(message)

    messages.run(outer)


@pytest.mark.parametrize("loop", [in_blocks, in_run, in_blocks_within_run])
def test_each_handled_message_is_one_span_with_no_body_in_it(nsq, topic, loop):
    nsq.publish_many(topic, ["good secret", "bad secret"])

    def handler(message):
        nsq.publish(f"{topic}.next", "secret")
        if message.body.startswith(b"bad"):
            raise Reject(message.body)

    loop(nsq.subscribe(topic, "c", limit=2), handler)
    processed = spans("process")
    assert {span.attributes.get("error.type") for span in processed} == {None, "Reject"}
    assert [(span.name, span.kind.name) for span in processed] == [
        (f"process {topic}", "CONSUMER")
    ] * 2
    parents = {span.parent.span_id for span in spans(f"publish {topic}.next")}
    assert parents == {span.context.span_id for span in processed}
    assert trace.get_current_span() is trace.INVALID_SPAN
    found = read(topic)
    assert found["messaging.process.duration"] == found["messaging.process.duration Reject"] == 1
    recorded = [span.to_json() for span in SPANS.get_finished_spans()], all_points()
    assert "secret" not in repr(recorded)


def fail_with_the_parent_span(message):
    raise Reject(trace.get_current_span().get_span_context().span_id)


def test_a_handler_in_a_process_has_the_span_of_its_message(nsq, topic):
    nsq.publish(topic, "x")
    messages = nsq.subscribe(topic, "c", limit=1, dead_letter=(dead := []).append)
    messages.run(fail_with_the_parent_span, processes=1)
    assert dead[0].error.args == tuple(span.context.span_id for span in spans("process"))


def test_an_sdk_that_is_set_up_during_a_run_gets_the_later_spans(make_cluster, topic):
    source = """
        import sys, simplensq
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        nsq = simplensq.Client(sys.argv[1], telemetry=True)
        def handle(message):
            print(trace.get_current_span().is_recording())
            if message.body == b"first":
                trace.set_tracer_provider(TracerProvider())
                nsq.publish(message.topic, "second")
        nsq.publish(sys.argv[2], "first")
        nsq.subscribe(sys.argv[2], "c", limit=2).run(handle)
    """
    address = make_cluster(lookupds=0).nsqds[0].tcp_address
    assert output_of(python(source, address, topic)).split() == ["False", "True"]


def test_a_failure_keeps_its_traceback(nsq, topic, caplog):
    def faulty(message):
        raise OSError

    nsq.publish(topic, "x")
    nsq.subscribe(topic, "c", limit=1).run(faulty)
    assert "in faulty" in caplog.text


def test_a_batch_is_one_span(nsq, topic):
    nsq.publish_many(topic, numbered(5))
    with next(nsq.subscribe(topic, "c").batches(5, wait=10)):
        pass
    (span,) = spans("process")
    assert span.attributes["messaging.batch.message_count"] == 5


def test_the_bus_is_traced_with_conventional_names_and_no_random_ones(nsq, topic):
    with Bus(nsq) as bus:
        bus.listen(topic, abs)
        bus.start()
        assert bus.request(topic, -1) == 1
    assert [span.name for span in spans("process")] == [f"process {topic}"]
    points = all_points()
    assert "_reply" not in repr(points)
    names = {name for name, _ in points}.union(
        *(point.attributes for _, point in points), *(span.attributes for span in spans(""))
    )
    ours = {name for name in names if name.startswith("messaging.")}
    modules = messaging_attributes, messaging_metrics
    published = {each for module in modules for each in vars(module).values() if type(each) is str}
    assert len(ours) > 10
    assert ours <= published


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "simplensq._telemetry", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ImportError, match=r"simplensq\[telemetry\]"):
        Client(telemetry=True)


def test_the_plain_loop_imports_none_of_the_worker_features(make_cluster, topic):
    source = """
        import sys, simplensq
        with simplensq.Client(sys.argv[1]) as nsq:
            nsq.publish(sys.argv[2], "x")
            for message_id, body in nsq.subscribe(sys.argv[2], "c", limit=1):
                nsq.finish(message_id)
        print(*sys.modules)
    """
    address = make_cluster(lookupds=0).nsqds[0].tcp_address
    loaded = {name.rpartition(".")[2] for name in output_of(python(source, address, topic)).split()}
    assert "subscription" in loaded
    assert not loaded & {"opentelemetry", "multiprocessing", "dead_letters", "_workers"}
