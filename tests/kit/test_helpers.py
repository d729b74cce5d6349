"""reset(), wait_drained() and spies, on every backend."""

import pytest

from simplensq.testing import Cluster, ClusterError
from tests.support import direct, drain, numbered


def topics(cluster):
    """The topics that any nsqd or nsqlookupd has."""
    on_nsqds = {topic.name for node in cluster.nsqds for topic in node.admin.stats().topics}
    return on_nsqds.union(*(node.admin.topics() for node in cluster.lookupds))


def test_reset_deletes_new_topics_everywhere_and_starts_the_nodes(make_cluster):
    cluster = make_cluster(nsqds=2)
    before = topics(cluster)
    with cluster.client() as nsq:
        nsq.admin.create_channel("orders", "billing")
        nsq.publish_many("orders", numbered(4))
    cluster.lookupds[0].admin.create_topic("registered.only")
    cluster.nsqds[0].stop()
    cluster.nsqds[1].freeze()

    cluster.reset()

    assert not {"orders", "registered.only"} & before
    assert topics(cluster) == before
    cluster.client().publish("orders", b"new")
    assert drain(cluster.client(), "orders", "billing") == [b"new"]


def test_reset_keeps_the_data_that_a_server_started_with(make_cluster, backend, tmp_path, caplog):
    if backend == "embedded":
        pytest.skip("the embedded server keeps nothing on disk")
    flags = [f"--data-path={tmp_path}"]
    with make_cluster(nsqd_flags=flags) as first:
        first.client().publish("old", b"kept")
        first.nsqds[0].stop()
    cluster = make_cluster(nsqd_flags=flags)
    for name in ("old", "new"):
        direct(cluster).publish(name, b"added")

    cluster.reset()

    assert topics(cluster) == {"old"}
    assert sorted(drain(cluster.client(), "old", limit=2)) == [b"added", b"kept"]
    assert "reset() leaves 2 messages in topic 'old'" in caplog.text


@pytest.mark.one_backend
def test_the_default_wait_allows_for_retries_on_a_new_channel(make_cluster):
    cluster = make_cluster()
    nsq = cluster.client()
    nsq.publish("orders", b"x")
    messages = nsq.subscribe("orders", "billing", backoff=None)

    def fail_three_times(message):
        if message.attempts <= 3:
            message.requeue(delay=0.2)

    with messages.start(fail_three_times):
        cluster.wait_drained("orders", "billing")


def test_xdist_workers_may_reset_only_clusters_of_their_own(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "2")
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw1")
    with Cluster(backend="embedded") as cluster:
        cluster.reset()
        cluster.nsqds[0].admin.create_topic("orders")
        server = cluster.nsqds[0]._server
        server.project = "shop"  # As if Compose had made it.
        with pytest.raises(ClusterError, match="2 xdist workers share"):
            cluster.reset()
        assert topics(cluster) == {"orders"}
        server.project = "shop-gw1"
        cluster.reset()
        assert not cluster.nsqds[0].admin.stats().topics


def test_wait_drained_shows_where_the_messages_are(make_cluster):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, 1)

    def assert_not_drained(state, channel="c"):
        with pytest.raises(AssertionError, match=state):
            cluster.wait_drained("jobs", channel, timeout=0.05)

    assert_not_drained("does not have the topic")
    nsq.publish("jobs", b"x")
    assert_not_drained("1 waiting in the topic, no channels")
    with nsq.subscribe("jobs", "c") as messages:
        assert_not_drained("'c': 1 waiting, 0 in flight")
        message = next(messages)
        assert_not_drained("0 waiting, 1 in flight")
        message.requeue(delay=60)
    assert_not_drained("0 in flight, 1 deferred")
    cluster.nsqds[1].admin.empty_channel("jobs", "c")
    assert_not_drained("channel 'c': 0 waiting", channel="mistyped")
    cluster.wait_drained("jobs", "c", timeout=0)


def test_a_spy_sees_every_node_and_leaves_the_messages_to_the_service(make_cluster):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster)
    nsq.admin.create_channel("orders", "billing")
    spy = cluster.spy("orders")
    assert cluster.spy("orders") is spy
    assert spy.bodies == []
    for body in numbered(4):
        nsq.publish("orders", body)

    assert spy.wait_for(4) == numbered(4)
    with pytest.raises(AssertionError, match=r"got 4 of 5 messages(?s:.*)b'3'(?s:.*)'billing'"):
        spy.wait_for(5, timeout=0.01)
    spy.close()
    assert spy.bodies == sorted(drain(nsq, "orders", "billing")) == numbered(4)
    assert [each.name for each in nsq.admin.stats().topic("orders").channels] == ["billing"]


@pytest.mark.parametrize("is_closed_first", [False, True])
def test_a_service_that_subscribes_after_the_spy_gets_each_message_once(
    make_cluster, is_closed_first
):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish("orders", b"before the spy")
    spy = cluster.spy("orders")
    nsq.publish("orders", b"twice")
    spy.wait_for(2)
    nsq.publish("orders", b"not read yet")
    if is_closed_first:
        spy.wait_for(3)
        spy.close()
    nsq.admin.create_channel("orders", "billing")
    nsq.publish("orders", b"twice")

    expected = [b"before the spy", b"twice", b"not read yet", b"twice"]
    assert sorted(drain(nsq, "orders", "billing", limit=4)) == sorted(expected)
    cluster.wait_drained("orders", "billing")
    assert spy.bodies == (expected[:3] if is_closed_first else expected)


def test_bad_arguments(make_cluster):
    cluster = make_cluster()
    with pytest.raises(ValueError, match="topic"):
        cluster.spy("orders.*")
    with pytest.raises(ValueError, match="channel"):
        cluster.wait_drained("orders", "a b")
    with pytest.raises(TypeError, match="timeout"):
        cluster.wait_drained("orders", "c", timeout=None)
    with pytest.raises(TypeError, match="n must be an int"):
        cluster.spy("orders").wait_for("1")
    cluster.close()
    with pytest.raises(ClusterError, match="closed"):
        cluster.reset()
