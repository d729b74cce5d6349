"""Messages that fail or repeat: retries, backoff, dead letters and dedupe."""

import itertools
import json
import time

import pytest

from simplensq import Backoff, Client
from tests.support import direct, drain, eventually, in_background, numbered, totals
from tests.support.stubs import FakeNsqd, message


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


def test_the_requeue_delay_grows_with_the_attempts():
    frames = [message(n, b"x", attempts=n) for n in (1, 2, 3, 8, 65535)]

    def ready(line):
        return b"".join(frames.pop(0) for _ in range(int(line.split()[1]) - 5 + len(frames)))

    with FakeNsqd(RDY=ready) as server:
        with Client(server.address) as nsq:
            for held in list(nsq.subscribe("t", "c", limit=5)):
                held.requeue(backoff=False)
        delays = [int(line.split()[2]) for line in server.commands if line.startswith(b"REQ")]
    assert delays == sorted(set(delays))
    assert 750 <= delays[0] <= 1000
    assert 450_000 <= delays[4] <= 600_000


def test_a_message_that_always_fails_is_kept_and_slows_nothing(cluster, topic, caplog):
    nsq = cluster.client()
    nsq.publish(topic, b"poison")
    good = 0
    with nsq.subscribe(topic, "c", backoff=Backoff(initial=600, maximum=600)) as messages:
        for held in messages:
            if held.body == b"poison":
                held.requeue(delay=0)
                if held.attempts == 20:
                    nsq.publish_many(topic, numbered(100))
            else:
                held.finish()
                if (good := good + 1) == 100:
                    break
    assert totals(cluster, topic)["depth"] == 1
    assert "keep failing" not in caplog.text


def test_many_failures_slow_the_subscription_until_a_success(cluster, topic, caplog):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(3000))
    with nsq.subscribe(topic, "c", backoff=Backoff(initial=0.2, maximum=0.3)) as messages:
        arrivals = []
        for held in itertools.islice(messages, 10):
            arrivals.append(time.monotonic())
            held.requeue(delay=0)
            time.sleep(0.03)
        assert all(b - a > 0.14 for a, b in itertools.pairwise(arrivals[-3:]))
        assert caplog.text.count("keep failing") == 1
        loop = in_background(lambda: [m.finish() for m in itertools.islice(messages, 3000)])
        loop.result(20)  # One at a time, with those pauses, would take ten minutes.


@pytest.mark.parametrize(("option", "blame"), [(None, True), (Backoff(initial=9), False)])
def test_backoff_can_be_left_out(cluster, topic, caplog, option, blame):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(50))
    with nsq.subscribe(topic, "c", limit=200, backoff=option) as messages:
        for held in messages:
            held.requeue(delay=0, backoff=blame)
    assert "keep failing" not in caplog.text


def test_a_dead_letter_topic_gets_what_has_had_its_attempts(cluster, topic):
    nsq = cluster.client()
    nsq.publish(topic, b"poison")
    options = {"max_attempts": 3, "dead_letter": f"{topic}.dead", "idle_timeout": 0.2}
    with nsq.subscribe(topic, "c", **options) as messages:
        assert [nsq.requeue(m.id, delay=0) or m.attempts for m in messages] == [1, 2, 3]
    assert totals(cluster, topic)["depth"] == 0
    assert drain(nsq, f"{topic}.dead") == [b"poison"]


def test_a_message_is_finished_only_once_its_dead_letter_is_safe(cluster, topic):
    calls = []

    def dead_letter(held):
        calls.append(held.attempts)
        if len(calls) == 1:
            raise OSError("disk full")

    nsq = cluster.client()
    nsq.publish(topic, b"poison")
    with nsq.subscribe(topic, "c", max_attempts=1, dead_letter=dead_letter, limit=2) as messages:
        for held in messages:
            held.requeue(delay=0)
    assert calls == [1, 2]
    assert +totals(cluster, topic) == {"requeue_count": 1}


def test_a_message_past_its_attempts_is_still_tried(cluster, topic):
    nsq = cluster.client()
    nsq.publish(topic, b"worn")
    with nsq.subscribe(topic, "c", limit=3) as messages:
        for held in messages:
            held.requeue(delay=0)
    dead = []
    assert drain(nsq, topic, limit=1, max_attempts=2, dead_letter=dead.append) == [b"worn"]
    assert dead == []


def order_key(held):
    return json.loads(held.body).get("order")


def test_dedupe_skips_finished_keys_and_nothing_else(cluster, topic):
    nsq = cluster.client()
    one, two = b'{"order":1}', b'{"order":2}'
    nsq.publish_many(topic, [one, one, b"{}", b"{}", b"junk", b"junk", one, two])
    expected = [one, b"{}", b"{}", b"junk", b"junk", two]
    assert drain(nsq, topic, dedupe=order_key, limit=6) == expected
    assert not +totals(cluster, topic)


def test_dedupe_lets_through_a_key_that_failed_or_is_still_open(cluster, topic):
    nsq = cluster.client()
    nsq.publish_many(topic, [b'{"order":1}'] * 5)
    with nsq.subscribe(topic, "c", dedupe=order_key, idle_timeout=0.1) as messages:
        next(messages).requeue(delay=600)
        next(messages)
        next(messages).finish()
        assert list(messages.batches(10, wait=0)) == []
        assert messages.stats.finished == 3


def test_dedupe_knows_the_redelivery_after_a_late_finish(cluster, topic):
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", dedupe=True, auto_touch=False, idle_timeout=0.2) as messages:
        message_id, _ = next(messages)
        eventually(lambda: totals(cluster, topic)["timeout_count"] and not messages.stats.in_flight)
        nsq.finish(message_id)
        assert list(messages) == []
    assert +totals(cluster, topic) == {"timeout_count": 1}


def test_dedupe_does_not_take_a_repeated_ack_for_a_late_finish(cluster, topic):
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", dedupe=True, idle_timeout=10) as messages:
        next(messages)
        with next(messages) as after_timeout:
            after_timeout.requeue(delay=0)
        assert (next(messages).attempts, messages.stats.late) == (3, 0)
