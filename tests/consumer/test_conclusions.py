"""What a subscription concludes, and what it tells the user, against a server."""

import itertools
import logging
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from simplensq import Bus, ConnectError, NSQError, events
from tests.support import (
    direct,
    drain,
    eventually,
    in_background,
    numbered,
    python,
    totals,
)
from tests.support.stubs import FakeLookupd, listing


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


LOOPS = {
    "plain": lambda messages, handle: [(handle(each), each.finish()) for each in messages],
    "batches": lambda messages, handle: [
        (list(map(handle, batch)), batch.finish()) for batch in messages.batches(20, wait=0.05)
    ],
    "workers": lambda messages, handle: messages.run(handle, workers=4),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_a_drain_takes_what_it_can_and_names_the_node_that_it_cannot_check(
    make_cluster, topic, loop, fault
):
    cluster, taken = make_cluster(nsqds=2), []
    nsq = direct(cluster, timeout=0.7)
    direct(cluster, 0).publish_many(topic, numbered(50))
    with nsq.subscribe(topic, "c", idle_timeout=0.2) as messages:
        getattr(cluster.nsqds[1], fault)()
        with pytest.raises(ConnectError, match=f"not be empty.*{cluster.nsqds[1].tcp_address}"):
            LOOPS[loop](messages, taken.append)
    assert len(taken) == 50


def test_a_node_that_left_lookupd_with_a_backlog_is_reported_once(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster).publish_many(topic, numbered(10))
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == 2)
    with cluster.client().subscribe(topic, "c", idle_timeout=0.4) as messages:
        cluster.nsqds[1].stop()
        with pytest.raises(ConnectError, match=cluster.nsqds[1].tcp_address):
            messages.run(lambda message: None)
        assert list(messages) == []


@pytest.mark.parametrize("why", ["it was empty", "its topic was deleted"])
def test_a_node_may_leave_lookupd_if_it_has_nothing(make_cluster, topic, why):
    cluster = make_cluster(nsqds=2)
    direct(cluster).publish_many(topic, numbered(2))
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == 2)
    with cluster.client().subscribe(topic, "c", idle_timeout=2.2) as messages:
        loop = in_background(messages.run, lambda message: None)
        eventually(lambda: messages.stats.finished == 2)
        if why == "it was empty":
            time.sleep(1.2)
            cluster.nsqds[1].stop()
        else:
            cluster.nsqds[1].admin.delete_topic(topic)
        assert loop.result(10) is None


@pytest.mark.parametrize(
    ("other", "match"), [(None, "2 nodes advertise"), ("no name:1", "address is unusable")]
)
def test_a_node_that_cannot_be_addressed_is_not_taken_for_empty(make_cluster, topic, other, match):
    cluster = make_cluster()
    address = cluster.nsqds[0].tcp_address
    with FakeLookupd(listing(address, other or address)) as lookupd:
        with pytest.raises(ConnectError, match=match):
            drain(cluster.client(lookupd=lookupd.address), topic)


def test_a_drain_needs_one_lookupd_to_say_which_nodes_there_are(make_cluster, topic):
    cluster = make_cluster(lookupds=2)
    nsq = cluster.client()
    nsq.publish(topic, b"one")
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        next(messages).finish()
        cluster.lookupds[0].stop()
        assert list(messages) == []
    nsq.publish(topic, b"two")
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        next(messages).finish()
        cluster.lookupds[1].stop()
        with pytest.raises(ConnectError, match="may not be empty: .*lookupd"):
            next(messages)


def test_an_idle_end_warns_of_an_unknown_topic_and_of_retries_and_of_nothing_else(
    make_cluster, topic, caplog
):
    nsq = make_cluster().client()
    assert drain(nsq, topic) == []
    nsq.publish_many(topic, numbered(3))
    nsq.publish(topic, b"delayed", delay=600)
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        next(messages).requeue(delay=600)
        messages.run(lambda message: None)
    assert drain(nsq, topic) == []
    unknown, retries = warnings(caplog)
    assert f"no nsqd has had the topic {topic}" in unknown
    assert "1 requeued message(s) are still to come" in retries


def test_a_retry_is_kept_through_a_slow_job_and_gets_all_its_tries(make_cluster, topic):
    nsq, tries, dead = make_cluster().client(), Counter(), []
    nsq.publish_many(topic, numbered(300))
    options = {"max_attempts": 3, "dead_letter": dead.append, "idle_timeout": 0.1}
    with nsq.subscribe(topic, "c", **options) as messages:
        for held in messages:
            tries[held.body] += 1
            if tries.total() in (250, 305):
                time.sleep(1.2)
            is_bad = int(held.body) % 10 == 0
            held.requeue(delay=0) if is_bad else held.finish()
    assert sorted(int(held.body) for held in dead) == list(range(0, 300, 10))
    assert {tries[held.body] for held in dead} <= {3, 4}


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_one_bad_message_does_not_make_dead_letters_of_its_batch(make_cluster, topic, max_attempts):
    cluster, dead = make_cluster(), []
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(100))
    options = {"max_attempts": max_attempts, "dead_letter": dead.append, "idle_timeout": 0.2}
    with nsq.subscribe(topic, "c", **options) as messages:
        for batch in messages.batches(100, wait=0.1):
            is_bad = any(held.body == b"37" for held in batch)
            batch.requeue(delay=0) if is_bad else batch.finish()
    assert [held.body for held in dead] == [b"37"]
    assert totals(cluster, topic)["depth"] == 0


def test_a_message_that_was_never_acknowledged_becomes_a_dead_letter_unrun(make_cluster, topic):
    nsq, dead = make_cluster().client(), []
    nsq.publish(topic, b"kills")
    options = {"max_attempts": 1, "dead_letter": dead.append}
    for attempts in range(1, 9):
        with nsq.subscribe(topic, "c", **options) as messages:
            assert next(messages).attempts == attempts
    nsq.publish(topic, b"good")
    assert drain(nsq, topic, limit=1, **options) == [b"good"]
    assert [held.body for held in dead] == [b"kills"]


def test_a_job_past_the_maximum_is_reported_and_goes_to_no_second_worker(
    make_cluster, topic, caplog
):
    flags = ["--msg-timeout=1s", "--max-msg-timeout=1s"]
    cluster, calls = make_cluster(nsqd_flags=flags), []
    nsq = direct(cluster)
    nsq.publish(topic, b"x")

    def wait_for_redelivery(message):
        calls.append(message.attempts)
        eventually(lambda: totals(cluster, topic)["timeout_count"] and messages.stats.in_flight)

    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        messages.run(wait_for_redelivery, workers=2)
        assert (calls, messages.stats.finished, messages.stats.late) == ([1], 1, 0)
    assert totals(cluster, topic)["depth"] == 0
    assert "--max-msg-timeout" in warnings(caplog)[0]
    assert "in wait_for_redelivery" in warnings(caplog)[0]


def test_a_burst_of_bad_messages_is_crossed_in_seconds(make_cluster, topic, caplog):
    nsq, good = make_cluster().client(), []
    nsq.publish_many(topic, [b"bad"] * 20 + numbered(1000))
    with nsq.subscribe(topic, "c") as messages:
        in_background(messages.run, lambda message: good.append(int(message.body)))
        eventually(lambda: len(good) == 1000)
    assert sum("the handler failed" in line for line in warnings(caplog)) == 10


def test_jobs_that_wait_in_a_pool_are_kept_alive_and_run_once(make_cluster, topic, caplog):
    cluster, runs = make_cluster(), []
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish_many(topic, numbered(200))

    def job(message):
        with message:
            runs.append(time.sleep(0.05))

    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        with ThreadPoolExecutor(4) as pool:
            for held in messages:
                pool.submit(job, held)
        assert (len(runs), messages.stats.late) == (200, 0)
    # A busy machine can hold the loop up for long enough that prefetched messages go back untried.
    assert totals(cluster, topic) == Counter(requeue_count=messages.stats.returned)
    assert not warnings(caplog)


def test_a_finish_counts_on_whichever_delivery_nsqd_can_take(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c") as messages:
        first, second = next(messages), next(messages)
        first.finish()
        second.requeue(delay=0)
        assert messages.stats[:4] == (2, 1, 0, 0)
    assert +totals(cluster, topic) == {"timeout_count": 1}


def test_collecting_more_than_the_window_raises_and_names_batches(make_cluster, topic, caplog):
    nsq = direct(make_cluster(), msg_timeout=1)
    nsq.publish_many(topic, numbered(30))
    with nsq.subscribe(topic, "c", max_in_flight=20, idle_timeout=0.1) as messages:
        with pytest.raises(NSQError, match=r"batches\(\)"):
            list(messages)
        assert messages.stats.received == 20
    assert any("Call finish()" in line for line in warnings(caplog))


async def coroutine(*arguments):
    pass


def generator(*arguments):
    yield


@pytest.mark.parametrize("lazy", [coroutine, generator])
@pytest.mark.parametrize("through", ["run", "workers", "dead_letter", "process", "listen"])
def test_a_handler_that_has_not_run_raises_and_its_message_is_kept(
    make_cluster, topic, lazy, through
):
    cluster, channel = make_cluster(), "_listeners" if through == "listen" else "default"
    nsq, handler = cluster.client(), lambda *arguments: lazy(*arguments)
    request = f'{{"version":1,"id":"1","reply_to":"r#ephemeral","expires":{time.time() + 99}}}'
    nsq.publish_many(topic, [request] * 5)
    with nsq, Bus(nsq) as bus, pytest.raises(TypeError, match=f"returned a {lazy.__name__}"):  # noqa: PT012
        if through in ("process", "listen"):
            getattr(bus, through)(topic, handler)
            bus.run()
        elif through == "dead_letter":
            next(nsq.subscribe(topic, channel, max_attempts=1, dead_letter=handler)).requeue(
                delay=0
            )
        else:
            nsq.subscribe(topic, channel).run(handler, workers=1 + 2 * (through == "workers"))
    assert totals(cluster, topic, channel)["depth"] == 5


@pytest.mark.parametrize(
    ("loop", "complaint"),
    [
        ("messages.run(lambda message: message.bdoy)", "AttributeError"),
        ("for message in messages: pass", "Call finish()"),
        ("messages.run(lambda message: None)", ""),
    ],
)
def test_with_no_logging_configured_trouble_reaches_standard_error(
    make_cluster, topic, loop, complaint
):
    cluster = make_cluster()
    source = f"""
        import sys, simplensq
        simplensq.Client([sys.argv[1], "127.0.0.1:1"]).publish_many(sys.argv[2], ["a", "b"])
        messages = simplensq.Client(sys.argv[1]).subscribe(sys.argv[2], "c", limit=2)
        {loop}
    """
    _, error = python(source, cluster.nsqds[0].tcp_address, topic).communicate(timeout=30)
    assert complaint in error
    assert complaint or not error


def test_an_outage_is_one_warning_once_it_has_lasted(make_cluster, topic, caplog, monkeypatch):
    monkeypatch.setattr(events, "LASTING_OUTAGE", 0.5)
    cluster = make_cluster()
    nsq = direct(cluster)
    with nsq.subscribe(topic, "a"), nsq.subscribe(topic, "b"):
        cluster.nsqds[0].stop()
        eventually(lambda: warnings(caplog))
        time.sleep(0.7)
        (warning,) = warnings(caplog)
    assert cluster.nsqds[0].tcp_address in warning


def test_limit_is_exact_with_dedupe_and_workers(make_cluster, topic):
    nsq, handled, lock = make_cluster().client(), [], threading.Lock()
    nsq.publish_many(topic, list(itertools.chain(*zip(*[numbered(3000)] * 3, strict=True))))

    def handle(message):
        with lock:
            handled.append(message.body)

    with nsq.subscribe(topic, "c", limit=2500, dedupe=lambda message: message.body) as messages:
        messages.run(handle, workers=4)
    assert len(handled) == 2500


def test_dedupe_counts_the_bytes_inside_a_key(make_cluster, topic, monkeypatch):
    monkeypatch.setattr("simplensq._consumer.dedupe.MAX_SIZE", 50_000)
    nsq, bodies = make_cluster().client(), numbered(20, size=10_000)
    nsq.publish_many(topic, [*bodies, bodies[-1], bodies[0]])
    assert drain(nsq, topic, dedupe=lambda held: (held.topic, held.body)) == [*bodies, bodies[0]]


def test_part_of_a_batch_does_not_hide_that_a_node_has_left_lookupd(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    for index in 0, 1:
        direct(cluster, index).publish(topic, b"x")
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == 2)
    with cluster.client().subscribe(topic, "c", idle_timeout=0.5) as messages:
        cluster.nsqds[1].stop()
        eventually(lambda: len(messages.stats.nodes) == 1)
        batches = messages.batches(10, wait=600)
        next(batches).finish()
        with pytest.raises(ConnectError, match="no longer listed"):
            next(batches)
