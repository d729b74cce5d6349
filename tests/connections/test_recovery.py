"""Nodes that restart, fall silent or are administered under a live consumer."""

import threading
import time

import pytest

from simplensq import Backoff, ConnectError
from tests.support import consumers, direct, drain, eventually, in_background, numbered, totals
from tests.support.relay import Relay


def collect(messages):
    bodies = []
    in_background(messages.run, lambda message: bodies.append(message.body))
    return bodies


@pytest.mark.parametrize("through_lookupd", [False, True])
@pytest.mark.parametrize("secure", [False, True])
def test_the_same_loop_resumes_after_a_restart(make_cluster, topic, through_lookupd, secure):
    cluster = make_cluster(**({"tls": True, "auth": "s3cret"} if secure else {}))
    node, events = cluster.nsqds[0], []
    options = {"on_event": events.append, "compression": "snappy" if secure else None}
    nsq = cluster.client(**options) if through_lookupd else direct(cluster, **options)
    direct(cluster).publish(topic, b"before")
    with nsq.subscribe(topic, "c") as messages:
        bodies = collect(messages)
        eventually(lambda: bodies and not totals(cluster, topic)["in_flight"])
        node.stop()
        time.sleep(3 if secure else 0.3)
        node.start()
        direct(cluster).publish(topic, b"after")
        eventually(lambda: bodies == [b"before", b"after"], timeout=4)
    eventually(lambda: events[-1].kind == "closed")
    kinds = [event.kind for event in events if event.kind != "error"]
    assert kinds == ["connected", "disconnected", "reconnected", "closed"]
    assert isinstance(events[1].error, ConnectError)
    assert {event.address for event in events} == {node.tcp_address}


@pytest.mark.parametrize("fault", ["frozen node", "stalled relay"])
def test_a_silent_node_is_noticed_and_delays_no_other(make_cluster, topic, fault):
    cluster = make_cluster(nsqds=2)
    silent, healthy = cluster.nsqds
    events = []
    with Relay(silent.tcp_address) as relay:
        nsq = cluster.client(
            nsqd=[relay.address, healthy.tcp_address], heartbeat_interval=1, on_event=events.append
        )
        with nsq.subscribe(topic, "c") as messages:
            bodies = collect(messages)
            silent.freeze() if fault == "frozen node" else relay.stall()
            direct(cluster, 1).publish_many(topic, numbered(3000))
            eventually(lambda: len(bodies) == 3000)
            lost = eventually(lambda: [e for e in events if e.kind == "disconnected"], timeout=3)
            assert [event.address for event in lost] == [relay.address]

            used = time.process_time()
            time.sleep(0.5)
            assert time.process_time() - used < 0.25  # It waits; it does not spin.

            silent.thaw()
            relay.resume()
            direct(cluster, 0).publish(topic, b"back")
            eventually(lambda: b"back" in bodies)


def test_subscribing_does_not_wait_out_a_frozen_node(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster, 1).publish(topic, b"x")
    cluster.nsqds[0].freeze()
    assert in_background(lambda: drain(direct(cluster, timeout=60), topic, limit=1)).result(10)


def test_reconnection_backs_off_and_can_be_limited(make_cluster, topic):
    cluster = make_cluster()
    times = []
    nsq = direct(
        cluster,
        reconnect=Backoff(initial=0.1, attempts=4),
        on_event=lambda event: event.kind == "error" and times.append(time.monotonic()),
    )
    with nsq.subscribe(topic, "c") as messages:
        cluster.nsqds[0].stop()
        with pytest.raises(ConnectError):
            next(messages)
        assert messages.stats.nodes[0].state == "given up"
    eventually(lambda: len(times) == 4)
    assert times[-1] - times[0] > 0.4


def test_backoff_is_exponential_jittered_and_capped():
    backoff = Backoff(initial=1, maximum=10)
    delays = [backoff.delay(failures) for failures in range(1, 7)]
    assert delays == sorted(delays)
    assert 0.75 <= delays[0] <= 1
    capped = {backoff.delay(10**6) for _ in range(20)}
    assert len(capped) == 20
    assert 7.5 <= min(capped) < max(capped) <= 10


def test_a_slow_or_raising_callback_harms_nothing(make_cluster, topic, caplog):
    release = threading.Event()

    def on_event(event):
        release.wait(30)
        raise RuntimeError("a bad callback")

    nsq = make_cluster().client(on_event=on_event)

    def round_trip():
        nsq.publish(topic, b"x")
        return drain(nsq, topic, limit=1)

    assert in_background(round_trip).result(20) == [b"x"]  # The callback is still waiting.
    release.set()
    eventually(lambda: "a bad callback" in caplog.text)
    assert round_trip() == [b"x"]


@pytest.mark.parametrize("what", ["topic", "channel"])
def test_the_loop_survives_pausing_emptying_and_deleting(make_cluster, topic, what):
    cluster = make_cluster()
    nsq, admin = direct(cluster), cluster.nsqds[0].admin
    names = (topic,) if what == "topic" else (topic, "c")
    with nsq.subscribe(topic, "c", idle_timeout=10) as messages:
        nsq.publish(topic, b"held")
        held = next(messages)
        getattr(admin, f"pause_{what}")(*names)
        nsq.publish(topic, b"discarded")
        eventually(lambda: what == "topic" or totals(cluster, topic)["depth"])
        getattr(admin, f"empty_{what}")(*names)
        getattr(admin, f"unpause_{what}")(*names)
        held.finish()
        nsq.publish(topic, b"after emptying")
        assert next(messages).body == b"after emptying"
        getattr(admin, f"delete_{what}")(*names)
        nsq.publish(topic, b"after deleting")
        assert next(messages).body == b"after deleting"


def test_a_deleted_topic_is_not_created_again_by_a_discovered_node(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client()
    direct(cluster).publish_many(topic, numbered(2))
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == 2)
    with nsq.subscribe(topic, "c") as messages:
        bodies = collect(messages)
        eventually(lambda: len(bodies) == 2 == len(consumers(cluster, topic)))
        retired, kept = cluster.nsqds
        cluster.lookupds[0].admin.tombstone(topic, kept.http_address)
        retired.admin.delete_topic(topic)
        time.sleep(1)
        assert retired.admin.stats().topic(topic) is None
        direct(cluster, 1).publish(topic, b"still connected")
        eventually(lambda: b"still connected" in bodies)
