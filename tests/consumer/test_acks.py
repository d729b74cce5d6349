"""Finish, requeue and touch."""

import gc
import json
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from simplensq import Client
from simplensq._net.transport import Transport
from tests.support import consumers, direct, eventually, in_background, numbered, totals
from tests.support.relay import Relay
from tests.support.stubs import FakeNsqd, message


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


def test_an_ack_goes_out_while_the_loop_body_is_busy(cluster, topic):
    nsq = cluster.client()
    nsq.publish(topic, b"x")
    for message_id, _ in nsq.subscribe(topic, "c", limit=1):
        nsq.finish(message_id)
        assert eventually(lambda: consumers(cluster, topic)[0].finish_count == 1)


def test_equal_strings_acknowledge_from_any_thread_after_the_loop(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(500))
    ids = json.loads(json.dumps([id_ for id_, _ in nsq.subscribe(topic, "c", limit=500)]))
    random.Random(1).shuffle(ids)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(nsq.finish, ids))
    # The subscription was dropped, so it leaves once its messages are acknowledged.
    eventually(lambda: not consumers(cluster, topic))
    assert not +totals(cluster, topic)


def test_a_requeued_message_comes_back_with_the_same_id(cluster, topic):
    nsq = cluster.client()
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c") as messages:
        first = next(messages)
        nsq.requeue(first.id, delay=0)
        second = next(messages)
        assert (second, first.attempts, second.attempts) == (first, 1, 2)
        first.finish()  # That delivery has been acknowledged.
        second.requeue(delay=600)
        eventually(lambda: totals(cluster, topic)["deferred"] == 1)


def test_with_finishes_or_requeues(cluster, topic):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(3))
    with nsq.subscribe(topic, "c", limit=3) as messages:
        with next(messages):
            pass
        with pytest.raises(KeyError), next(messages):
            raise KeyError
        with pytest.raises(KeyboardInterrupt), next(messages):
            raise KeyboardInterrupt
    assert +totals(cluster, topic) == {"deferred": 1, "depth": 1, "requeue_count": 2}


def test_the_first_ack_wins(cluster, topic):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(3))
    with nsq.subscribe(topic, "c", max_in_flight=1, limit=3) as messages:
        for message_id, _ in messages:
            nsq.finish(message_id)
            nsq.requeue(message_id, delay=0)
            nsq.finish(message_id)
            nsq.touch(message_id)
        stats = messages.stats
    assert stats[:5] == (3, 3, 0, 0, 0)
    assert [(node.topic, node.state) for node in stats.nodes] == [(topic, "connected")]
    assert not +totals(cluster, topic)


def test_an_ack_after_the_timeout_is_late_and_harmless(cluster, topic, caplog):
    events = []
    nsq = direct(cluster, msg_timeout=1, on_event=events.append)
    direct(cluster).publish(topic, b"x")
    with nsq.subscribe(topic, "c", auto_touch=False, max_in_flight=1) as messages:
        message_id, _ = next(messages)
        eventually(lambda: totals(cluster, topic)["timeout_count"] and not messages.stats.in_flight)
        nsq.finish(message_id)
        again = next(messages)
        assert (again.id, again.attempts, messages.stats.late) == (message_id, 2, 1)
        assert [event.kind for event in events] == ["connected"]
    assert "came after its timeout" in caplog.text


def test_an_ack_never_goes_to_another_connection(cluster, topic):
    direct(cluster).publish_many(topic, numbered(2))
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        nsq = cluster.client(nsqd=relay.address)
        with nsq.subscribe(topic, "c", limit=2) as messages:
            first, second = messages
            relay.cut()
            eventually(lambda: relay.accepted == 2 and messages.stats.nodes[0].state == "connected")
            first.finish()
            nsq.requeue(second.id)
            assert (messages.stats.late, messages.stats.in_flight) == (2, 0)
        assert b"FIN" not in relay.sent
        assert b"REQ" not in relay.sent


def test_a_late_requeue_leaves_the_new_delivery_alone(cluster, topic):
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", auto_touch=False) as messages:
        first, second = next(messages), next(messages)
        first.requeue(delay=600)
        assert (messages.stats.late, messages.stats.requeued) == (1, 0)
        second.finish()
    assert totals(cluster, topic)["deferred"] == 0


@pytest.mark.parametrize("method", ["finish", "requeue", "touch"])
def test_an_id_from_another_client_is_warned_of_and_a_repeat_is_not(cluster, topic, caplog, method):
    nsq, other = direct(cluster), direct(cluster)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c") as messages, other.subscribe(topic, "other"):
        message_id, _ = next(messages)
        getattr(other, method)(message_id)
        nsq.finish(message_id)
        getattr(nsq, method)(message_id)
    (warning,) = caplog.messages
    assert f"{message_id} was not yielded by this client" in warning


def test_a_requeue_that_is_no_failure_makes_no_dead_letter(cluster, topic):
    nsq, dead = direct(cluster), []
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", max_attempts=1, dead_letter=dead.append) as messages:
        for _ in range(3):
            next(messages).requeue(delay=0, backoff=False)
        assert not dead
        next(messages).requeue()
    assert [each.attempts for each in dead] == [4]


MINUTES = timedelta(minutes=1.5)


@pytest.mark.parametrize(
    ("retry_delay", "delay"),
    [(None, MINUTES), (MINUTES, None), (90, None), (lambda _: MINUTES, None)],
)
def test_a_delay_is_seconds_or_a_timedelta(retry_delay, delay):
    deliveries = iter([message(1, b"x")])
    with FakeNsqd(RDY=lambda line: next(deliveries, b"")) as server, Client(server.address) as nsq:
        with nsq.subscribe("t", "c", retry_delay=retry_delay) as messages:
            nsq.requeue(next(messages).id, delay=delay)
    assert b"REQ %016x 90000" % 1 in server.commands


def test_touch_restarts_the_timeout(cluster, topic):
    nsq = cluster.client(msg_timeout=1)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", auto_touch=False) as messages:
        message_id, _ = next(messages)
        for _ in range(8):
            time.sleep(0.2)
            nsq.touch(message_id)
        nsq.finish(message_id)
        assert (messages.stats.finished, messages.stats.late) == (1, 0)
    assert not +totals(cluster, topic)


def test_a_loop_stalled_by_its_own_messages_says_so_once(cluster, topic, caplog):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(3))
    with nsq.subscribe(topic, "c", max_in_flight=2, idle_timeout=0.1) as messages:
        first, _ = next(messages), next(messages)
        third = in_background(next, messages)
        eventually(lambda: "stalled" in caplog.text)
        time.sleep(0.3)
        first.finish()
        assert third.result(5).body == b"2"
    assert caplog.text.count("max_in_flight") == 1


@pytest.mark.parametrize("junk", ["", "0123456789abcdef", "a\nFIN b", None, 7, b"x", ["x"]])
@pytest.mark.parametrize("method", ["finish", "requeue", "touch"])
def test_what_is_not_an_id_is_refused(junk, method):
    with pytest.raises(ValueError, match="not a message id"):
        getattr(Client(), method)(junk)


def test_a_late_finish_counts_for_a_later_subscription_and_keeps_nothing_alive(cluster, topic):
    nsq = direct(cluster)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c", dedupe=True) as messages:
        message_id, dedupe = next(messages).id, weakref.ref(messages._consumer.dedupe)
    with nsq.subscribe(topic, "c") as messages:
        eventually(lambda: gc.collect() >= 0 and dedupe() is None)
        first = next(messages)
    with nsq.subscribe(topic, "c") as messages:
        assert next(messages).id == message_id
        first.finish()
    assert +totals(cluster, topic) == {"requeue_count": 2}


def test_a_failure_that_comes_too_late_makes_no_dead_letter(cluster, topic):
    nsq, dead = direct(cluster, msg_timeout=1), []
    nsq.publish(topic, b"x")
    options = {"max_attempts": 1, "dead_letter": dead.append, "auto_touch": False}
    with nsq.subscribe(topic, "c", **options) as messages:
        first, second = next(messages), next(messages)
        first.requeue()
        second.finish()
    assert not dead


def test_closing_one_subscription_leaves_the_others_delivery_of_a_message_alone():
    def deliver(line):
        return message(1, b"x") if line == b"RDY 1" else b""

    with FakeNsqd(RDY=deliver) as server, Client(server.address) as nsq:
        with nsq.subscribe("t", "c", limit=1) as first, nsq.subscribe("t", "c", limit=1) as second:
            earlier, later = next(first), next(second)
            assert earlier.id == later.id
            first.close()
            later.finish()
            assert (second.stats.finished, first.stats.late) == (1, 0)


def test_acks_all_arrive_if_the_socket_takes_a_few_bytes_at_a_time(cluster, topic, monkeypatch):
    nsq, send = direct(cluster), Transport.send
    nsq.publish_many(topic, numbered(200))
    with nsq.subscribe(topic, "c", limit=200) as messages:
        taken = list(messages)
        monkeypatch.setattr(Transport, "send", lambda transport, data: send(transport, data[:7]))
        for each in taken:
            each.finish()
        eventually(lambda: not +totals(cluster, topic))
