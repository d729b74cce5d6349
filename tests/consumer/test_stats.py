"""What a liveness probe can learn from a subscription."""

import threading
import time

import pytest

from simplensq import Backoff
from tests.support import direct, eventually, in_background, numbered, totals


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


def becomes(messages, state):
    eventually(lambda: messages.stats.state == state)


def test_the_state_follows_the_loop(cluster, topic):
    nsq, may_end = cluster.client(), threading.Event()
    with nsq.subscribe(topic, "c") as messages:
        assert messages.stats.state == "idle"  # No node has the topic yet, and that is no fault.
        loop = in_background(messages.run, lambda message: may_end.wait(20))
        nsq.publish(topic, "x")
        becomes(messages, "working")
        assert repr(messages).startswith(f"<Subscription to {topic} on channel c: working, ")
        may_end.set()
        becomes(messages, "idle")
        messages.pause()
        assert messages.stats.state == "paused"
        messages.resume()
        assert messages.stats[-4:] == ("idle", 0, 0, 0)
    loop.result(10)
    assert repr(messages).endswith("disconnected, 1 received, 1 finished, 0 in flight>")


def test_disconnected_while_the_node_is_down(make_cluster, topic):
    cluster = make_cluster(lookupds=0)
    with direct(cluster).subscribe(topic, "c") as messages:
        cluster.nsqds[0].stop()
        becomes(messages, "disconnected")
        cluster.nsqds[0].start()
        becomes(messages, "idle")


def test_stalled_only_while_nothing_is_acknowledged(cluster, topic):
    nsq, held = direct(cluster), []
    nsq.publish_many(topic, numbered(2))
    with nsq.subscribe(topic, "c", max_in_flight=2) as messages:
        in_background(held.extend, messages)
        becomes(messages, "stalled")
        assert messages.stats.busy_for >= 1
        for message in held:
            message.finish()
        becomes(messages, "idle")


def test_backing_off(cluster, topic):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(1000))
    with nsq.subscribe(topic, "c", backoff=Backoff(initial=600, maximum=600)) as messages:
        in_background(messages.run, lambda message: 1 / 0)
        becomes(messages, "backing off")


def test_busy_for_is_the_age_of_the_oldest_job(cluster, topic):
    nsq, may_end = direct(cluster), threading.Event()
    with nsq.subscribe(topic, "c") as messages:
        in_background(
            lambda: messages.run(lambda m: m.body != b"hang" or may_end.wait(20), workers=2)
        )
        published_at = time.monotonic()
        nsq.publish_many(topic, ["hang", *numbered(10)])
        eventually(lambda: messages.stats.finished == 10)
        time.sleep(0.2)
        nsq.publish(topic, "quick")
        assert 0.19 <= messages.stats.busy_for <= time.monotonic() - published_at + 0.02
        may_end.set()
        eventually(lambda: messages.stats.busy_for == 0)


def test_a_finished_message_is_not_work(cluster, topic):
    nsq = direct(cluster)
    nsq.publish(topic, "x")
    with nsq.subscribe(topic, "c") as messages:
        next(messages).finish()
        assert (messages.stats.state, messages.stats.busy_for) == ("idle", 0)


def test_dead_letters_and_returned_messages_are_counted(cluster, topic):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(5000))
    with nsq.subscribe(topic, "c", dead_letter=print) as messages:
        for number, message in enumerate(messages):
            message.reject() if number < 3 else message.finish()
            if number > 1000 and messages.stats.prefetched:
                break
        messages.pause()
        eventually(lambda: not messages.stats.in_flight)
        stats = messages.stats
    assert (stats.dead_lettered, stats.requeued, stats.finished) == (3, 0, number + 1)
    assert 0 < stats.returned <= totals(cluster, topic)["requeue_count"]
