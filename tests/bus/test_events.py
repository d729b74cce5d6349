import threading
import time
from queue import SimpleQueue

import pytest

from simplensq import Bus, Client, NSQError
from tests.support import channels, consumers, direct, drain, eventually, in_background, totals
from tests.support.relay import Relay


def collector():
    values = []
    return values, lambda value, subject: values.append(value)


def channel_names(cluster, topic):
    stats = (node.admin.stats(topic).topic(topic) for node in cluster.nsqds)
    return {channel.name for found in stats for channel in found.channels}


def test_an_event_is_plain_json(cluster, make_bus, topic):
    make_bus().publish(topic, {"name": "Zoë", "n": [1, None]})
    assert drain(cluster.client(), topic, limit=1) == [b'{"name":"Zo\\u00eb","n":[1,null]}']


def test_each_group_gets_each_value_once(make_bus, topic):
    (first, one), (second, two), (audit, three) = collector(), collector(), collector()
    make_bus(group="billing").process(topic, one)
    make_bus(group="billing").process(topic, two)
    make_bus(group="audit").process(topic, three)
    publisher = make_bus()
    for number in range(100):
        publisher.publish(topic, number)
    eventually(lambda: len(first) + len(second) == len(audit) == 100)
    assert sorted(first + second) == sorted(audit) == list(range(100))


def test_a_work_queue_keeps_values_while_nobody_runs(make_bus, topic):
    values, handler = collector()
    with make_bus() as bus:
        bus.process(topic, handler)
    make_bus().publish(topic, "kept")
    make_bus().process(topic, handler)
    assert eventually(lambda: values) == ["kept"]


def test_a_failed_value_is_retried(make_bus, topic):
    seen = []

    def handler(value, subject):
        seen.append((value, subject))
        if len(seen) == 1:
            raise RuntimeError("not yet")

    bus = make_bus()
    bus.process(topic, handler)
    bus.publish(topic, 7)
    eventually(lambda: len(seen) == 2)
    assert seen == [(7, topic)] * 2


def test_every_subscriber_gets_a_broadcast(make_bus, topic):
    (first, one), (second, two) = collector(), collector()
    bus = make_bus()
    bus.subscribe(topic, one)
    make_bus().subscribe(topic, two)
    for number in range(20):
        bus.publish(topic, number)
    eventually(lambda: len(first) == len(second) == 20)
    assert sorted(first) == sorted(second) == list(range(20))


def test_subscriptions_end_by_count_time_or_request(cluster, make_bus, topic):
    bus = make_bus()
    (once, a), (limited, b), (timed, c), (left, d), (every, e) = (collector() for _ in range(5))
    bus.once(topic, a)
    bus.subscribe(topic, b, limit=3)
    bus.subscribe(topic, c, timeout=0.05)
    bus.unsubscribe(bus.subscribe(topic, d))
    bus.process(topic, e)
    eventually(lambda: len(channel_names(cluster, topic)) == 3)
    for number in range(10):
        bus.publish(topic, number)
    eventually(lambda: len(every) == 10 and channel_names(cluster, topic) == {"default"})
    assert (len(once), len(limited), timed, left) == (1, 3, [], [])


def test_a_pattern_passes_the_subject(make_bus, topic):
    seen = []
    bus = make_bus()
    bus.process(f"{topic}.*", lambda value, subject: seen.append((subject, value)))
    bus.publish(f"{topic}.paid", 1)
    assert eventually(lambda: seen) == [(f"{topic}.paid", 1)]


def test_a_body_that_is_not_json_is_kept_and_blocks_nothing(cluster, make_bus, topic, caplog):
    values, handler = collector()
    bus = make_bus()
    bus.process(topic, handler)
    cluster.client().publish_many(topic, [b"\xff{"] * 9 + [b"[" * 100_000])
    bus.publish(topic, "good")
    assert eventually(lambda: values) == ["good"]
    eventually(lambda: caplog.text.count("not JSON") >= 10)
    bus.close()
    counts = totals(cluster, topic, "default")
    assert counts["deferred"] + counts["depth"] == 10


def test_run_dispatches_on_the_callers_thread_and_can_run_again(cluster, make_bus, topic):
    bus = make_bus(start=False)
    threads = []

    def handler(value, subject):
        threads.append(threading.current_thread())
        bus.stop()

    bus.process(topic, handler)
    for _ in range(2):
        bus.publish(topic, 1)
    bus.run()
    eventually(lambda: totals(cluster, topic, "default")["depth"] == 1)  # Free for other members.
    bus.run()
    assert threads == [threading.current_thread()] * 2


def test_close_waits_for_the_handler_and_sends_its_finish(cluster, make_bus, topic):
    started = threading.Event()
    bus = make_bus()
    bus.process(topic, lambda value, subject: (started.set(), time.sleep(0.3)))
    bus.publish(topic, 1)
    assert started.wait(10)
    bus.close()
    assert not +totals(cluster, topic, "default")
    with pytest.raises(NSQError, match="closed"):
        bus.process(topic, print)


def test_a_handler_may_close_the_bus(cluster, make_bus, topic):
    bus = make_bus(start=False)
    bus.process(topic, lambda value, subject: bus.close())
    bus.publish(topic, 1)
    bus.run()
    eventually(lambda: not consumers(cluster, topic, "default"))
    assert channels(cluster, topic, "default")
    assert not +totals(cluster, topic, "default")


def test_run_follows_start_and_ends_with_the_client(cluster, make_bus, topic):
    nsq = cluster.client()
    bus = make_bus(nsq)
    bus.process(topic, lambda value, subject: nsq.close())
    bus.stop()
    running = in_background(bus.run)
    make_bus().publish(topic, 1)
    assert running.result(10) is None


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("value", [{1, 2}, b"bytes", float("nan"), circular()])
def test_a_value_that_cannot_be_json_is_refused_at_the_call(value):
    with Bus(Client()) as bus:
        with pytest.raises(TypeError, match="JSON"):
            bus.publish("t", value)
        with pytest.raises(TypeError, match="JSON"):
            bus.request("t", value)


@pytest.mark.one_backend
def test_busy_subjects_take_turns_with_few_hand_backs(cluster, make_bus, topic):
    bus, turns, subjects = make_bus(start=False), [], [f"{topic}.a", f"{topic}.b"]

    def handler(value, subject):
        turns.append(subject)
        time.sleep(1.15)  # A subscription hands back what has waited for a second.
        if len(turns) == 6:
            returned.extend(totals(cluster, each, "default")["requeue_count"] for each in subjects)
            bus.stop()

    for subject in subjects:
        bus.process(subject, handler)
        direct(cluster, 0).publish_many(subject, ["1"] * 20)
    returned = []
    bus.run()
    assert min(map(turns.count, subjects)) >= 2
    assert max(returned) <= 1
    eventually(lambda: not any(totals(cluster, each, "default")["in_flight"] for each in subjects))


@pytest.mark.one_backend
@pytest.mark.parametrize("end", ["it is held too long", "its connection is lost"])
def test_a_value_that_waits_for_its_turn_is_not_kept_or_run_stale(cluster, make_bus, topic, end):
    node, gate, (values, collect) = cluster.nsqds[0], SimpleQueue(), collector()

    def publish_while_blocked(value):
        bus.publish(f"{topic}.slow", 0)
        eventually(lambda: totals(cluster, f"{topic}.slow", "default")["in_flight"])
        time.sleep(0.05)
        bus.publish(topic, value)

    with Relay(node.tcp_address) as relay:
        bus = make_bus(cluster.client(nsqd=relay.address))
        bus.process(f"{topic}.slow", lambda value, subject: gate.get(timeout=20))
        bus.process(topic, collect)
        publish_while_blocked(1)
        time.sleep(0.7)  # This turn is late, so the next value is held for about twice as long.
        gate.put(None)
        eventually(lambda: values and not totals(cluster, f"{topic}.slow", "default")["in_flight"])
        publish_while_blocked(2)
        eventually(lambda: totals(cluster, topic, "default")["in_flight"])
        if end == "it is held too long":
            assert drain(direct(cluster, 0), topic, "default", limit=1) == [b"2"]
        else:
            time.sleep(0.1)
            relay.cut()
            time.sleep(0.2)
        gate.put(None)
        bus.publish(topic, 3)
        eventually(lambda: 3 in values)
        bus.close()
    # A publish on the connection that was cut may be repeated.
    assert values == [1, 3] or (end == "its connection is lost" and values == [1, 3, 3])


def test_a_handler_that_returns_a_coroutine_stops_only_itself(cluster, make_bus, topic, caplog):
    async def later(value, subject):
        pass

    bus, (values, collect) = make_bus(), collector()
    bus.process(topic, collect)
    bus.process(f"{topic}.async", lambda value, subject: later(value, subject))
    bus.subscribe(topic, lambda value, subject: later(value, subject))
    bus.publish(f"{topic}.async", 1)
    bus.publish(topic, 1)
    eventually(lambda: caplog.text.count("returned a coroutine") == 2)
    bus.publish(topic, 2)
    eventually(lambda: len(values) == 2)
    eventually(lambda: totals(cluster, f"{topic}.async", "default")["depth"] == 1)
