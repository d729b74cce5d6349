import array
import enum
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from simplensq import Client, NSQError, PublishError, ServerError
from tests.support import direct, drain, eventually, numbered, stored, totals


def counts(cluster, topic):
    return [stored(node, topic) for node in cluster.nsqds]


def test_bodies_arrive_as_they_were_sent(make_cluster, topic):
    nsq = make_cluster().client()
    binary = bytes(range(256))
    for body in (
        binary,
        "Zoë\n",
        bytearray(b"ba"),
        memoryview(b"abcd")[::2],
        array.array("B", b"r"),
    ):
        nsq.publish(topic, body)
    assert drain(nsq, topic, limit=5) == [binary, "Zoë\n".encode(), b"ba", b"ac", b"r"]


def test_a_topic_may_be_an_enum_member(make_cluster, topic):
    member = enum.Enum("Topics", {"ORDERS": topic}, type=str).ORDERS
    nsq = make_cluster().client()
    nsq.publish(member, b"x")
    assert drain(nsq, member, limit=1) == [b"x"]


@pytest.mark.parametrize("through_lookupd", [False, True])
def test_round_robin_lands_half_on_each_node(make_cluster, topic, through_lookupd):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client() if through_lookupd else direct(cluster)
    for body in numbered(100):
        nsq.publish(topic, body)
    assert counts(cluster, topic) == [50, 50]
    assert nsq.publish_many(topic, numbered(100)) == 100
    assert counts(cluster, topic) == [100, 100]


def test_random_uses_every_node(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, strategy="random")
    for body in numbered(100):
        nsq.publish(topic, body)
    assert sum(counts(cluster, topic)) == 100
    assert all(counts(cluster, topic))


def test_failover_uses_the_first_healthy_node(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    first, second = cluster.nsqds
    nsq = direct(cluster, strategy="failover")
    nsq.publish_many(topic, numbered(10))
    assert counts(cluster, topic) == [10, 0]
    first.stop()
    nsq.publish(topic, b"x")
    assert stored(second, topic) == 1
    first.start()
    eventually(lambda: nsq.publish(topic, b"x") or stored(first, topic))


def test_a_delay_holds_messages_back(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    with nsq.subscribe(topic, "c") as messages:
        nsq.publish(topic, b"one", delay=600)
        nsq.publish_many(topic, numbered(600), delay=600.5)
        nsq.publish(topic, b"now")
        assert next(messages).body == b"now"
        assert totals(cluster, topic)["deferred"] == 601


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_publish_many_keeps_order_on_one_node(make_cluster, topic, kind):
    nsq = make_cluster().client()
    bodies = [body * (1 + number % 300) for number, body in enumerate(numbered(3000))]
    assert nsq.publish_many(topic, kind(bodies)) == 3000
    assert nsq.publish_many(topic, kind([])) == 0
    assert drain(nsq, topic, limit=3000) == bodies


def test_publish_many_reads_lazily(make_cluster, topic):
    cluster = make_cluster()
    lead = []

    def bodies():
        for number in range(64):
            lead.append(number - stored(cluster.nsqds[0], topic))
            yield b"x" * 2**20

    assert cluster.client().publish_many(topic, bodies()) == 64
    assert max(lead) < 10


def test_a_reused_buffer_is_copied_when_it_is_taken(make_cluster, topic):
    def bodies(buffer=bytearray(1)):  # noqa: B008
        for buffer[0] in b"abc":
            yield buffer

    nsq = make_cluster().client()
    nsq.publish_many(topic, bodies())
    assert drain(nsq, topic, limit=3) == [b"a", b"b", b"c"]


def test_what_an_iterator_gave_before_it_failed_is_published(make_cluster, topic):
    def bodies():
        yield b"one"
        raise OSError("the source broke")

    cluster = make_cluster()
    with pytest.raises(OSError, match="source broke"):
        cluster.client().publish_many(topic, bodies())
    assert counts(cluster, topic) == [1]


def test_a_bad_body_in_an_iterator_says_how_far_it_got(make_cluster, topic):
    bodies = iter([b"a", b"b", b"", b"c"])
    with pytest.raises(PublishError, match="empty") as caught:
        make_cluster().client().publish_many(topic, bodies)
    assert (caught.value.confirmed, caught.value.unconfirmed) == (2, [(topic, b"")])
    assert list(bodies) == [b"c"]


def test_a_pipeline_carries_several_topics(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    with cluster.client().pipeline() as pipe:
        for number, body in enumerate(numbered(3000)):
            pipe.publish(f"{topic}.{number % 3}", body)
        pipe.flush()
        assert pipe.confirmed == 3000
        pipe.publish(f"{topic}.0", "last")
    assert [sum(counts(cluster, f"{topic}.{n}")) for n in range(3)] == [1001, 1000, 1000]


def test_a_pipeline_sends_when_the_caller_has_stopped_calling(make_cluster, topic):
    cluster = make_cluster()
    with cluster.client().pipeline() as pipe:
        for count in (1, 2):
            pipe.publish(topic, b"x")
            eventually(lambda count=count: counts(cluster, topic) == [count])


def test_threads_may_share_a_client_and_a_pipeline(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client()
    bodies = numbered(3200)
    with nsq.pipeline() as pipe, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda body: nsq.publish(topic, body), bodies[:1600]))
        list(pool.map(lambda body: pipe.publish(topic, body), bodies[1600:]))
    assert sorted(drain(nsq, topic)) == sorted(bodies)


def test_closing_flushes_pipelines_and_ends_publishing(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client()
    nsq.pipeline().publish(topic, b"x")
    nsq.close()
    assert counts(cluster, topic) == [1]
    with pytest.raises(NSQError, match="closed"):
        nsq.publish(topic, b"x")


def test_an_oversize_message_gets_the_servers_reason(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    events = []
    nsq = direct(cluster, on_event=events.append)
    body = b"x" * 8 * 2**20
    with pytest.raises(PublishError, match="too big.*--max-msg-size") as caught:
        nsq.publish(topic, body)
    assert isinstance(caught.value.__cause__, ServerError)
    assert caught.value.__cause__.code == "E_BAD_MESSAGE"
    assert (caught.value.confirmed, caught.value.unconfirmed) == (0, [(topic, body)])
    eventually(lambda: events)
    assert [event.kind for event in events] == ["connected"]  # The other node was not tried.
    for _ in range(2):
        nsq.publish(topic, b"x")
    assert counts(cluster, topic) == [1, 1]


def test_a_batch_over_the_body_limit_is_split(make_cluster, topic):
    nsq = make_cluster(nsqd_flags=["--max-body-size=2000"]).client()
    bodies = numbered(5000, size=100)
    assert nsq.publish_many(topic, bodies) == 5000
    assert sorted(drain(nsq, topic)) == sorted(bodies)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("size", [2000, 2**21])
def test_one_oversize_body_among_many_is_accounted_for_exactly(make_cluster, topic, kind, size):
    nsq = make_cluster(nsqds=2, nsqd_flags=["--max-msg-size=1000"]).client()
    good, bad = numbered(9999), b"x" * size
    source = kind([*good[:5000], bad, *good[5000:]])
    with pytest.raises(PublishError, match="too big") as caught:
        nsq.publish_many(topic, source)
    untaken = list(source) if kind is iter else []
    assert caught.value.unconfirmed == [(topic, bad)]
    assert caught.value.confirmed == 9999 - len(untaken)
    assert sorted(drain(nsq, topic) + untaken) == sorted(good)


def test_each_message_of_a_pipeline_keeps_its_own_delay_and_outcome(make_cluster, topic):
    cluster = make_cluster()
    nsq, bodies = direct(cluster), numbered(3000)
    delays = [(0, 0.001, 600 + number, 600)[number % 4] for number in range(3000)]
    delays[1502] = delays[1503] = delays[2001] = 10**6
    nsq.admin.create_channel(topic, "c")
    pipe, refused = nsq.pipeline(), []
    calls = [
        partial(pipe.publish, topic, body, delay=it)
        for body, it in zip(bodies, delays, strict=True)
    ]
    for call in *calls, pipe.flush:
        try:
            call()
        except PublishError as error:
            refused += (body for _, body in error.unconfirmed)
    assert (sorted(refused), pipe.confirmed) == ([b"1502", b"1503", b"2001"], 2997)
    due = {body for body, delay in zip(bodies, delays, strict=True) if delay < 1}
    assert set(drain(nsq, topic, limit=len(due), dedupe=lambda message: message.body)) == due
    assert totals(cluster, topic)["deferred"] >= 1498


def test_a_pipeline_reports_a_failure_once_and_goes_on(make_cluster, topic):
    cluster = make_cluster()
    with cluster.client().pipeline() as pipe:
        pipe.publish(topic, b"too late", delay=10**6)
        with pytest.raises(PublishError, match="max-req-timeout") as caught:
            pipe.flush()
        assert caught.value.unconfirmed == [(topic, b"too late")]
        pipe.publish(topic, b"fine")
    assert counts(cluster, topic) == [1]


def test_an_idle_publisher_needs_no_heartbeats(make_cluster, topic):
    cluster = make_cluster()
    events = []
    nsq = direct(cluster, heartbeat_interval=1, on_event=events.append)
    nsq.publish(topic, b"before")
    time.sleep(2.3)
    nsq.publish(topic, b"after")
    nsq.close()
    assert counts(cluster, topic) == [2]
    assert eventually(lambda: [event.kind for event in events] == ["connected", "closed"])


def test_a_client_connects_to_nothing_until_it_is_used(monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    with Client("127.0.0.1:1", lookupd="127.0.0.1:2") as nsq:
        assert "127.0.0.1:1" in repr(nsq)
