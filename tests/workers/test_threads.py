"""Batches, and handlers on threads."""

import threading
import time

import pytest

from tests.support import (
    CTRL_C_EXIT,
    direct,
    drain,
    eventually,
    in_background,
    numbered,
    output_of,
    python,
    totals,
)


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(nsqds=2)


def test_batches_are_full_while_there_is_a_backlog(cluster, topic):
    nsq = direct(cluster)
    direct(cluster, 0).publish_many(topic, numbered(2050))
    direct(cluster, 1).publish_many(topic, numbered(10))
    sizes = []
    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        for batch in messages.batches(500):
            with batch:
                sizes.append(len(batch))
    assert sizes == [500, 500, 500, 500, 60]
    assert not +totals(cluster, topic)


@pytest.mark.parametrize(
    ("options", "sizes"), [({"limit": 25}, [10, 10, 5]), ({"max_in_flight": 4, "limit": 8}, [4, 4])]
)
def test_a_batch_that_cannot_grow_does_not_wait(cluster, topic, options, sizes):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(100))
    with nsq.subscribe(topic, "c", **options) as messages:
        loop = in_background(lambda: [b.finish() or len(b) for b in messages.batches(10, wait=600)])
        assert loop.result(10) == sizes


def test_a_failed_batch_is_requeued(cluster, topic):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(10))
    with nsq.subscribe(topic, "c") as messages:
        batch = next(messages.batches(10, wait=10))
        batch[0].finish()
        with pytest.raises(OSError, match="commit"), batch:
            raise OSError("commit failed")
    assert +totals(cluster, topic) == {"deferred": 9, "requeue_count": 9}


def test_a_slow_batch_is_kept_alive_and_nothing_spare_is_fetched(cluster, topic):
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish_many(topic, numbered(100))
    with nsq.subscribe(topic, "c") as messages:
        for batch in messages.batches(20, wait=10):
            with batch:
                time.sleep(1.6)
            break
        assert messages.stats[:4] == (20, 20, 0, 0)


@pytest.mark.parametrize("workers", [1, 4])
def test_run_finishes_on_return_and_requeues_on_an_exception(cluster, topic, workers, caplog):
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(200))
    with nsq.subscribe(topic, "c", limit=200) as messages:
        messages.run(lambda message: 1 / int(message.body), workers=workers)
        assert messages.stats[:4] == (200, 199, 1, 0)
    assert totals(cluster, topic)["requeue_count"] == 1
    assert "ZeroDivisionError" in caplog.text


def test_workers_run_together_with_no_backlog_in_front_of_them(cluster, topic):
    nsq = direct(cluster, msg_timeout=1)
    nsq.publish_many(topic, numbered(50))
    everyone, release = threading.Barrier(5), threading.Event()
    with nsq.subscribe(topic, "c") as messages:
        handler = lambda message: (everyone.wait(10), release.wait(10))  # noqa: E731
        loop = in_background(lambda: messages.run(handler, workers=4))
        everyone.wait(10)
        time.sleep(1.6)  # Past the timeout.
        assert totals(cluster, topic)["in_flight"] == 4
        messages.stop()
        assert not loop.done()
        release.set()
        loop.result(10)
        assert messages.stats[:4] == (4, 4, 0, 0)


def test_workers_are_idle_only_when_all_of_them_are(cluster, topic):
    nsq = direct(cluster)
    nsq.publish(topic, b"first")
    pair = threading.Barrier(2)

    def handler(message):
        if message.body == b"first":
            time.sleep(0.4)
            nsq.publish_many(topic, numbered(2))
        else:
            pair.wait(5)

    with nsq.subscribe(topic, "c", idle_timeout=0.1) as messages:
        messages.run(handler, workers=2)
        assert messages.stats[:3] == (3, 3, 0)


def test_an_exit_in_one_worker_ends_them_all(cluster, topic):
    def leave(message):
        raise SystemExit(4)

    nsq = cluster.client()
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c") as messages, pytest.raises(SystemExit):
        messages.run(leave, workers=3)
    assert +totals(cluster, topic)["depth"] == 1


def test_ctrl_c_lets_running_handlers_end(cluster, topic):
    direct(cluster, 0).publish_many(topic, numbered(20))
    source = """
        import signal, sys, threading, time, simplensq
        signal.signal(signal.SIGINT, signal.default_int_handler)
        both = threading.Barrier(2, action=lambda: signal.raise_signal(signal.SIGINT))
        messages = simplensq.Client(sys.argv[1]).subscribe(sys.argv[2], "c")
        messages.run(lambda message: (both.wait(), time.sleep(0.6)), workers=2)
    """
    output_of(python(source, cluster.nsqds[0].tcp_address, topic), CTRL_C_EXIT)
    assert totals(cluster, topic)["depth"] == 18


@pytest.mark.parametrize("style", ["batches", "workers"])
def test_nothing_is_lost_when_a_node_restarts_midway(cluster, topic, style):
    nsq = cluster.client(msg_timeout=2)
    bodies, seen = numbered(3000), set()
    nsq.publish_many(topic, bodies)
    halfway, restarted = threading.Event(), threading.Event()

    def handle(*messages):
        if len(seen) > 1000:
            halfway.set()
            restarted.wait(30)
        seen.update(message.body for message in messages)

    def consume():
        if style == "workers":
            return messages.run(handle, workers=4)
        for batch in messages.batches(100, wait=0.1):
            with batch:
                handle(*batch)
        return None

    with nsq.subscribe(topic, "c") as messages:
        loop = in_background(consume)
        assert halfway.wait(10)
        cluster.nsqds[0].admin.pause_channel(topic, "c")  # nsqd drops what it sends as it exits.
        cluster.nsqds[0].stop()
        cluster.nsqds[0].start()
        cluster.nsqds[0].admin.unpause_channel(topic, "c")
        restarted.set()
        eventually(lambda: len(seen) == len(bodies), timeout=20)
        messages.stop()
        loop.result(10)
    assert set(drain(nsq, topic)) <= seen


def test_batches_that_end_by_time_and_by_ceiling_at_once_do_not_end_the_loop(cluster, topic):
    nsq = direct(cluster, 0)
    nsq.publish_many(topic, numbered(3000))
    with nsq.subscribe(topic, "c", max_in_flight=5, limit=3000) as messages:
        assert sum(b.finish() or len(b) for b in messages.batches(100, wait=0.0005)) == 3000


def test_workers_go_idle_after_one_has_left_at_the_limit(cluster, topic):
    nsq = direct(cluster, 0)
    nsq.publish(topic, b"same")

    def slow_key(message):
        time.sleep(0.1)
        return message.body

    with nsq.subscribe(topic, "c", limit=2, dedupe=slow_key, idle_timeout=0.5) as messages:
        loop = in_background(lambda: messages.run(lambda message: None, workers=3))
        eventually(lambda: messages.stats.finished)
        nsq.publish(topic, b"same")
        loop.result(10)
        assert messages.stats.finished == 2


def test_a_rate_spaces_batches_too_and_is_not_taken_for_an_empty_queue(cluster, topic):
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(6))
    began = time.monotonic()
    with nsq.subscribe(topic, "c", rate=10, idle_timeout=0.01) as messages:
        sizes = [batch.finish() or len(batch) for batch in messages.batches(4, wait=0.45)]
    assert sum(sizes) == 6
    assert max(sizes) > 1
    assert time.monotonic() - began >= 0.5
