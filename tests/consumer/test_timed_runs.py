"""Loops that end on time, wait for a first server, or gather batches from a queue that runs out."""

import math
import time

import pytest

from simplensq import ConnectError
from tests.model.consumers import Process
from tests.model.world import World
from tests.support import direct, eventually, in_background, numbered, totals


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.mark.parametrize("seconds_each", [0, 0.7])
@pytest.mark.parametrize("rate", [0.01, 300])
def test_a_duration_ends_a_busy_or_a_quiet_loop_after_its_current_job(
    monkeypatch, rate, seconds_each
):
    world = World(monkeypatch, nodes=2)
    world.publish_at_random(rate, 20)
    process = Process(world, lambda body: (seconds_each, True), workers=3, duration=10)
    world.run(9.99)
    assert not process.outcomes
    world.run(seconds_each + 0.1)
    assert process.outcomes == [None] * 3
    assert len(world.done) == world.tries.total()
    assert not any(node.in_flight for node in world.nodes)


def test_a_duration_begins_with_the_loop_and_ends_it_for_good(cluster, topic):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(3))
    with nsq.subscribe(topic, "c", duration=1) as messages:
        time.sleep(1.1)
        for batch in messages.batches(10, wait=600):
            batch.finish()
        nsq.publish(topic, b"too late")
        assert (messages.stats.finished, list(messages)) == (3, [])


def test_connect_timeout_takes_the_place_of_the_clients(cluster, topic):
    nsq = direct(cluster, timeout=0.2)
    cluster.nsqds[0].stop()
    patient = in_background(lambda: nsq.subscribe(topic, "c", connect_timeout=math.inf))
    with pytest.raises(ConnectError):
        direct(cluster, timeout=600).subscribe(topic, "c", connect_timeout=0.6)
    assert not patient.done()
    cluster.nsqds[0].start()
    assert patient.result(20).stats.nodes[0].state == "connected"


@pytest.mark.parametrize("idle_timeout", [0, 0.2])
def test_an_empty_queue_yields_part_of_a_batch_at_once(cluster, topic, idle_timeout):
    nsq = direct(cluster)
    with nsq.subscribe(topic, "c", idle_timeout=idle_timeout) as messages:
        nsq.publish_many(topic, numbered(250))
        eventually(lambda: totals(cluster, topic)["depth"] == 250)
        sizes = [len(batch) for batch in messages.batches(100, wait=600) if not batch.finish()]
    assert sizes == [100, 100, 50]


@pytest.mark.parametrize(
    ("flags", "options", "limit"),
    [([], {"max_in_flight": 20}, "max_in_flight (20)"), (["--max-rdy-count=20"], {}, "count (20)")],
)
def test_one_warning_names_what_keeps_batches_small(
    make_cluster, topic, caplog, flags, options, limit
):
    nsq = direct(make_cluster(nsqd_flags=flags))
    nsq.publish_many(topic, numbered(60))
    with nsq.subscribe(topic, "c", limit=60, **options) as messages:
        sizes = [len(batch) for batch in messages.batches(50, wait=600) if not batch.finish()]
    assert sizes == [20, 20, 20]
    (warning,) = caplog.messages
    assert limit in warning


@pytest.mark.parametrize("end", [{"idle_timeout": 0.1}, {"limit": 100}, {"duration": 1}])
@pytest.mark.parametrize("finished", [1, 100])
def test_one_warning_says_how_many_an_ended_loop_left_unfinished(
    cluster, topic, caplog, end, finished
):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(100))
    with nsq.subscribe(topic, "c", **end) as messages:
        for message in list(messages)[:finished]:
            message.finish()
    assert ["99 of its 100" in text for text in caplog.messages] == [True] * (finished < 100)
