import pickle
import threading
import time
from contextlib import suppress

import pytest

from simplensq import Backoff, Client, ConnectError, PublishError
from tests.support import direct, drain, eventually, in_background, numbered, stored
from tests.support.server import Server
from tests.support.stubs import FakeNsqd, frame, hold_open


def test_publishing_goes_on_after_a_restart(make_cluster, topic):
    cluster = make_cluster()
    events = []
    nsq = direct(cluster, on_event=events.append)
    nsq.publish(topic, b"before")
    cluster.nsqds[0].stop()
    cluster.nsqds[0].start()
    nsq.publish(topic, b"after")
    eventually(lambda: [e.kind for e in events] == ["connected", "disconnected", "reconnected"])
    assert sorted(drain(nsq, topic)) == [b"after", b"before"]


def test_a_short_outage_is_ridden_out_within_the_call(make_cluster, topic):
    cluster = make_cluster()
    node = cluster.nsqds[0]
    node.stop()
    starter = threading.Timer(0.3, node.start)
    starter.start()
    cluster.client(timeout=20).publish(topic, b"x")
    starter.join()
    assert stored(node, topic) == 1


@pytest.mark.parametrize("warm", [False, True])
def test_only_one_call_pays_for_a_frozen_node(make_cluster, topic, warm):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, timeout=2)
    nsq.publish_many(topic, numbered(2 * warm))
    cluster.nsqds[0].freeze()
    durations = []
    for body in numbered(60):
        started = time.monotonic()
        nsq.publish(topic, body)
        durations.append(time.monotonic() - started)
        time.sleep(0.005)
    assert stored(cluster.nsqds[1], topic) == 60 + warm
    assert [0.9 < duration < 2 for duration in durations if duration > 0.9] == [True]

    cluster.nsqds[0].thaw()
    eventually(lambda: nsq.publish(topic, b"x") or stored(cluster.nsqds[0], topic) > 5)


@pytest.mark.parametrize("fault", ["freeze", "stop"])
def test_a_node_that_fails_in_mid_pipeline_loses_nothing(make_cluster, topic, fault):
    cluster = make_cluster(nsqds=2)
    victim = cluster.nsqds[0]
    nsq = direct(cluster, timeout=2)
    bodies = numbered(12_000, size=1000)
    with nsq.pipeline() as pipe:
        for number, body in enumerate(bodies):
            if number == 3000:
                pipe.flush()
                getattr(victim, fault)()
            pipe.publish(topic, body)
    assert pipe.confirmed == len(bodies)
    victim.thaw()
    victim.start()
    assert set(drain(direct(cluster), topic)) == set(bodies)


@pytest.mark.parametrize("fault", ["freeze", "stop"])
@pytest.mark.parametrize("many", [False, True])
def test_with_no_node_left_the_call_fails_at_its_deadline(make_cluster, topic, fault, many):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, timeout=0.6)
    nsq.publish_many(topic, numbered(2))
    for node in cluster.nsqds:
        getattr(node, fault)()
    bodies = numbered(5000 if many else 1, size=2000)
    started = time.monotonic()
    with pytest.raises(PublishError, match="nsqd 127.0.0.1:") as caught:
        nsq.publish_many(topic, bodies) if many else nsq.publish(topic, bodies[0])
    assert time.monotonic() - started < 1.5
    assert isinstance(caught.value.__cause__, ConnectError)
    assert caught.value.confirmed == 0
    assert sorted(caught.value.unconfirmed) == sorted((topic, body) for body in bodies)


def test_limited_attempts_end_the_call_early(make_cluster, topic):
    cluster = make_cluster()
    cluster.nsqds[0].stop()
    events = []
    reconnect = Backoff(initial=0.01, attempts=2)
    nsq = direct(cluster, timeout=600, reconnect=reconnect, on_event=events.append)
    with pytest.raises(PublishError):
        nsq.publish(topic, b"x")
    eventually(lambda: [event.kind for event in events] == ["error"] * 3)


def test_a_node_that_cannot_store_is_passed_over():
    broken = FakeNsqd(PUB=frame(b"E_PUB_FAILED PUB failed no space left on device", 1))
    with broken, FakeNsqd() as sound, Client([broken.address, sound.address]) as nsq:
        nsq.publish("t", b"x")
    assert broken.commands[-1] == sound.commands[-1] == b"PUB t"


def test_a_late_reply_is_not_taken_for_the_next_one():
    def answer(line):
        if line == b"PUB slow":
            time.sleep(0.5)
            return frame(b"OK")
        return frame(b"E_BAD_TOPIC no", 1)

    with FakeNsqd(PUB=answer) as server, Client(server.address, timeout=0.4) as nsq:
        with pytest.raises(PublishError, match="no answer in time"):
            nsq.publish("slow", b"x")
        with pytest.raises(PublishError, match="E_BAD_TOPIC"):
            nsq.publish("refused", b"x")


@pytest.mark.parametrize("many", [False, True])
def test_a_second_ok_is_not_taken_for_the_next_message(many):
    replies = {b"PUB first": frame(b"OK") * 2, b"PUB refused": frame(b"E_BAD_TOPIC no", 1)}
    with FakeNsqd(PUB=replies.get) as server, Client(server.address) as nsq:
        with suppress(PublishError):
            nsq.publish_many("first", [b"x"]) if many else nsq.publish("first", b"x")
        with pytest.raises(PublishError, match="E_BAD_TOPIC"):
            nsq.publish("refused", b"x")


def test_a_flush_waits_for_what_the_pipeline_has_already_sent():
    def confirm_late(line):
        time.sleep(0.2)
        return frame(b"OK")

    with FakeNsqd(PUB=confirm_late) as server, Client(server.address) as nsq:
        with nsq.pipeline() as pipe:
            pipe.publish("t", b"x")
            eventually(lambda: b"PUB t" in server.commands)
        assert pipe.confirmed == 1


def test_a_publish_error_survives_a_process_pool():
    copy = pickle.loads(pickle.dumps(PublishError("why", 3, [("t", b"x")])))
    assert (str(copy), copy.confirmed, copy.unconfirmed) == ("why", 3, [("t", b"x")])


def test_a_node_that_greets_and_then_hangs_is_soon_left_alone():
    with FakeNsqd(PUB=b"") as hung, FakeNsqd() as sound:
        with Client([hung.address, sound.address], timeout=0.4) as nsq:
            for _ in range(150):
                nsq.publish("t", b"x")
                time.sleep(0.01)
    assert (hung.commands.count(b"PUB t"), sound.commands.count(b"PUB t")) == (2, 150)


def test_a_hanging_lookupd_does_not_hide_a_node_that_is_back(make_cluster, topic):
    cluster = make_cluster()
    node = cluster.nsqds[0]
    with Server(hold_open) as hanging:
        nsq = cluster.client(
            lookupd=[cluster.lookupds[0].http_address, hanging.address], timeout=60
        )
        nsq.publish(topic, b"before")
        node.stop()
        publishing = in_background(nsq.publish, topic, b"after")
        time.sleep(0.3)
        node.start()
        publishing.result(10)
