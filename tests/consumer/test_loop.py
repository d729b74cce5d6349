"""What the loop yields, and how it ends."""

import itertools
import pickle
import time
from collections import Counter
from datetime import datetime, timezone

import pytest

from simplensq import Backoff, Client, ConnectError
from tests.support import (
    consumers,
    direct,
    drain,
    eventually,
    in_background,
    numbered,
    totals,
)
from tests.support.relay import Relay
from tests.support.stubs import FakeNsqd, frame
from tests.support.stubs import message as message_frame


def test_the_plain_loop_reads_every_node_through_lookupd(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client()
    bodies = numbered(20_000)
    nsq.publish_many(topic, bodies)
    received = []
    with nsq.subscribe(topic, "c", idle_timeout=0.2) as messages:
        for message_id, body in messages:
            received.append(body)
            nsq.finish(message_id)
    assert sorted(received) == sorted(bodies)
    # On a busy machine, some prefetched messages may go back untried. None is left or times out.
    assert totals(cluster, topic) == Counter(requeue_count=messages.stats.returned)


def test_a_message_tells_where_it_came_from(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client(client_id="me", hostname="here")
    nsq.publish(topic, b"hello")
    with nsq.subscribe(topic, "c") as messages:
        message = next(messages)
        (consumer,) = consumers(cluster, topic)
    message_id, body = message
    assert (type(message_id), body) == (str, b"hello")
    assert (message.id, message.body, message.attempts) == (message_id, body, 1)
    assert (message.topic, message.nsqd) == (topic, cluster.nsqds[0].tcp_address)
    assert message_id[16:] == f"@{message.nsqd}/{topic}/c"
    assert abs(datetime.now(timezone.utc) - message.timestamp).total_seconds() < 60
    assert pickle.loads(pickle.dumps(message)) == (message_id, body)
    assert (consumer.client_id, consumer.hostname) == ("me", "here")
    assert consumer.user_agent.startswith("simplensq/")


def test_subscribing_joins_at_once_and_fetches_nothing(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    with nsq.subscribe(topic, "other"), nsq.subscribe(topic, "c") as messages:
        nsq.publish(topic, b"x")
        time.sleep(0.2)
        assert +totals(cluster, topic) == {"depth": 1}
        assert next(messages).body == b"x"


def test_ids_differ_across_nodes_and_topics(make_cluster, topic):
    cluster = make_cluster(nsqds=2, nsqd_flags=["--node-id=7"])
    nsq = direct(cluster)
    topics = [f"{topic}.a", f"{topic}.b"]
    for body in numbered(400):
        nsq.publish(topics[int(body) // 2 % 2], body)
    with nsq.subscribe(topics, "c", limit=400) as messages:
        by_id = dict(messages)
        if len({message_id[:16] for message_id in by_id}) == 400:
            pytest.skip("ids collide only within a millisecond, and publishing took longer")
        assert len(by_id) == 400
        for message_id in by_id:
            nsq.finish(message_id)
    assert not any(+totals(cluster, name) for name in topics)


def test_short_runs_do_not_wear_messages_out(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(10))
    for _ in range(6):
        assert len(drain(nsq, topic, limit=1)) == 1
    assert drain(nsq, topic, limit=0) == []
    with nsq.subscribe(topic, "c", limit=4) as messages:
        assert [message.attempts for message in messages] == [1] * 4


def test_a_limit_fetches_no_more_than_it_yields(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(6000))
    assert len(drain(nsq, topic, limit=4321)) == 4321
    assert +totals(cluster, topic) == {"depth": 6000 - 4321}


def test_a_second_loop_goes_on_where_the_first_stopped(make_cluster, topic):
    nsq = make_cluster().client()
    nsq.publish_many(topic, numbered(30))
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        taken = [next(messages), *itertools.islice(messages, 9), *messages]
        assert sorted(body for _, body in taken) == sorted(numbered(30))
        nsq.publish(topic, b"later")
        assert [body for _, body in messages] == [b"later"]


def test_stop_ends_the_loop_after_the_current_message(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(1000))
    with nsq.subscribe(topic, "c") as messages:
        for count, message in enumerate(messages, 1):
            if count == 500:
                messages.stop()
            message.finish()
        assert (count, list(messages)) == (500, [])
        eventually(lambda: totals(cluster, topic)["depth"] == 500)


@pytest.mark.parametrize("end", ["stop", "close"])
def test_an_idle_loop_is_ended_from_another_thread(make_cluster, topic, end):
    cluster = make_cluster()
    messages = direct(cluster).subscribe(topic, "c")
    loop = in_background(list, messages)
    eventually(lambda: consumers(cluster, topic)[0].ready_count)
    getattr(messages, end)()
    assert loop.result(5) == []


def test_pause_gives_prefetch_back_and_is_not_idleness(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(500))
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        for message in itertools.islice(messages, 200):
            message.finish()
        messages.pause()
        rest = in_background(list, messages)
        eventually(lambda: totals(cluster, topic)["depth"] == 300)
        time.sleep(0.3)
        assert not rest.done()
        messages.resume()
        assert len(rest.result(10)) == 300


def test_sampling_receives_a_share(make_cluster, topic):
    nsq = make_cluster().client()
    nsq.publish_many(topic, numbered(2000))
    assert 200 < len(drain(nsq, topic, sample_rate=25)) < 900


def test_idleness_waits_for_a_slow_handshake(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster).publish_many(topic, numbered(10))
    with Relay(cluster.nsqds[1].tcp_address, delay=0.25) as slow:
        nsq = cluster.client(nsqd=[cluster.nsqds[0].tcp_address, slow.address])
        assert sorted(drain(nsq, topic, idle_timeout=0.1)) == numbered(10)


@pytest.mark.parametrize("max_in_flight", [1, 2500])
def test_idleness_gives_every_node_its_turn(make_cluster, topic, max_in_flight):
    cluster = make_cluster(nsqds=5)
    direct(cluster, 4).publish_many(topic, numbered(50))
    assert len(drain(direct(cluster), topic, idle_timeout=0.05, max_in_flight=max_in_flight)) == 50


@pytest.mark.parametrize("through_lookupd", [False, True])
@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_an_outage_does_not_look_like_an_empty_queue(make_cluster, topic, fault, through_lookupd):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client(timeout=0.7) if through_lookupd else direct(cluster, 0, timeout=0.7)
    direct(cluster, 0).publish(topic, b"x")
    eventually(lambda: cluster.lookupds[0].admin.lookup(topic))
    with nsq.subscribe(topic, "c", idle_timeout=0.3) as messages:
        next(messages).finish()
        getattr(cluster.nsqds[0], fault)()
        with pytest.raises(ConnectError, match="no nsqd could be reached"):
            next(messages)


def test_a_cluster_with_no_nsqd_does_not_look_like_an_empty_queue(make_cluster, topic):
    cluster = make_cluster()
    assert drain(cluster.client(), topic) == []
    for node in cluster.nsqds:
        node.stop()
    if cluster.lookupds[0].admin.nodes():
        pytest.skip("the backend runs nodes beyond this cluster's")
    with pytest.raises(ConnectError, match="lists no nsqd"):
        drain(cluster.client(), topic)


def test_idleness_tries_a_lost_node_again_first(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    node = cluster.nsqds[1]
    node.stop()
    nsq = direct(cluster, reconnect=Backoff(initial=600, maximum=600))
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        node.start()
        direct(cluster, 1).publish(topic, b"x")
        assert [body for _, body in messages] == [b"x"]


def test_idleness_waits_for_a_node_that_is_slow_to_use_its_turn():
    def ready(line):
        if line == b"RDY 1" and backlog:
            time.sleep(0.3)
            return backlog.pop()
        return b""

    backlog, alive = [message_frame(1, b"x")], frame(b"E_TOUCH_FAILED TOUCH 0 failed", 1)
    with FakeNsqd(TOUCH=alive) as empty, FakeNsqd(TOUCH=alive, RDY=ready) as slow:
        with Client([empty.address, slow.address]) as nsq:
            assert drain(nsq, "t", idle_timeout=0.05, max_in_flight=1) == [b"x"]


def test_subscribing_fails_when_nothing_can_be_reached(make_cluster, topic):
    cluster = make_cluster()
    cluster.nsqds[0].stop()
    with pytest.raises(ConnectError, match=cluster.nsqds[0].tcp_address):
        direct(cluster, timeout=0.3).subscribe(topic, "c")
