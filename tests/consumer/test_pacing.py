"""Slow loop bodies, prefetch and sharing."""

import itertools
import os
import signal
import time
from collections import Counter

from simplensq import Client
from tests.support import (
    consumers,
    direct,
    drain,
    eventually,
    in_background,
    needs_posix,
    numbered,
    output_of,
    python,
    totals,
)
from tests.support.relay import Relay
from tests.support.stubs import FakeNsqd
from tests.support.stubs import message as message_frame


def test_a_slow_body_keeps_its_connections_and_its_message(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, heartbeat_interval=1, msg_timeout=1)
    with nsq.subscribe(topic, "c", idle_timeout=0.2) as messages:
        before = [consumer.remote_address for consumer in consumers(cluster, topic)]
        nsq.publish(topic, b"x")
        for message_id, _ in messages:
            time.sleep(5.5)  # nsqd may not look for timeouts on a new channel for 5 s.
            nsq.finish(message_id)
        assert [consumer.remote_address for consumer in consumers(cluster, topic)] == before
        assert messages.stats[:4] == (1, 1, 0, 0)
    assert not +totals(cluster, topic)


def test_delivery_goes_on_after_a_slow_body_with_large_messages_waiting(make_cluster, topic):
    cluster = make_cluster()
    events = []
    nsq = direct(cluster, heartbeat_interval=1, msg_timeout=1, on_event=events.append)
    direct(cluster).publish_many(topic, numbered(300, size=256 * 1024))
    seen = []
    with nsq.subscribe(topic, "c", limit=300) as messages:
        for message_id, body in messages:
            seen.append(int(body[:3].rstrip(b".")))
            time.sleep(3 if len(seen) == 100 else 0)
            nsq.finish(message_id)
        assert [event.kind for event in events] == ["connected"]
    assert sorted(seen) == list(range(300))


def test_prefetch_goes_back_when_a_fast_loop_turns_slow(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client()
    nsq.publish_many(topic, numbered(9000))
    with nsq.subscribe(topic, "c") as messages:
        loop, count = iter(messages), 1
        message = next(loop)  # The loop stays open, as if its body were busy.
        while count <= 5000 or not messages.stats.prefetched:
            message.finish()
            message, count = next(loop), count + 1
        eventually(lambda: totals(cluster, topic)["in_flight"] == 1, timeout=3)
        # After a stall of the machine, the loop may prefetch a few once more before they go back.
        other, taken = cluster.client(), []
        eventually(lambda: taken.extend(drain(other, topic)) or len(taken) >= 9000 - count)
        assert len(taken) == 9000 - count
        assert count < 9000


def test_a_slow_loop_fetches_nothing_spare(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(20))
    with nsq.subscribe(topic, "c") as messages:
        for message in itertools.islice(messages, 4):
            time.sleep(0.3)
            assert totals(cluster, topic)["in_flight"] == 1
            message.finish()


def test_slow_workers_share_fairly(make_cluster, topic):
    cluster = make_cluster()
    cluster.client().publish_many(topic, numbered(24))

    def work(messages):
        messages.run(lambda message: time.sleep(0.3))
        return messages.stats.finished

    subscriptions = [cluster.client().subscribe(topic, "c", idle_timeout=0.1) for _ in range(4)]
    shares = [worker.result(20) for worker in [in_background(work, s) for s in subscriptions]]
    assert sum(shares) == 24
    assert max(shares) <= 7


def test_held_messages_are_not_prefetch(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster)
    direct(cluster, 1).publish_many(topic, numbered(500))
    with nsq.subscribe(topic, "c") as messages:
        held = list(itertools.islice(messages, 500))
        time.sleep(1.3)
        for message in held:
            message.finish()
    assert not +totals(cluster, topic)


def test_prefetch_is_bounded_in_bytes_when_bodies_suddenly_grow(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client(compression="snappy")
    nsq.publish_many(topic, numbered(4000))
    nsq.publish_many(topic, [b"x" * 2**20] * 150)
    with nsq.subscribe(topic, "c") as messages:
        for message in itertools.islice(messages, 4001):
            message.finish()
        most = max(time.sleep(0.01) or messages.stats.prefetched for _ in range(50))
    assert most <= 90


def test_a_quiet_node_is_not_starved_by_a_busy_one(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster, 0).publish_many(topic, numbered(2000))
    with direct(cluster).subscribe(topic, "c", max_in_flight=1) as messages:
        for count, message in enumerate(messages):
            if count == 20:
                direct(cluster, 1).publish(topic, b"quiet")
            assert messages.stats.in_flight == 1
            eventually(lambda: totals(cluster, topic)["in_flight"] == 1)
            time.sleep(0.01)
            message.finish()
            if message.body == b"quiet":
                break
    assert count < 120


def test_rdy_stays_within_the_servers_maximum(make_cluster, topic):
    flags = ["--max-rdy-count=5", "--max-output-buffer-size=16384"]
    nsq = make_cluster(nsqd_flags=flags).client()
    nsq.publish_many(topic, numbered(500))
    assert len(drain(nsq, topic, limit=500, max_in_flight=10_000)) == 500


def test_a_trickle_needs_few_rdy_commands_and_never_waits_in_the_buffer(make_cluster, topic):
    cluster = make_cluster()
    publisher = direct(cluster)
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        with cluster.client(nsqd=relay.address).subscribe(topic, "c", limit=101) as messages:
            loop = in_background(messages.run, lambda message: None)
            for body in numbered(100):
                publisher.publish(topic, body)
                time.sleep(0.005)
            # nsqd flushes a message at once only if it fills the last free slot.
            eventually(
                lambda: [c.ready_count - c.in_flight for c in consumers(cluster, topic)] == [1]
            )
            messages.stop()
            loop.result(5)
        verbs = Counter(line.split(b" ")[0] for line in bytes(relay.sent).splitlines())
    assert verbs[b"RDY"] <= 3 * verbs[b"FIN"]


@needs_posix("SIGSTOP")
def test_a_process_that_was_stopped_yields_no_expired_message(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(3000))
    source = """
        import os, signal, sys, simplensq
        with simplensq.Client(sys.argv[1], msg_timeout=1) as nsq:
            messages = nsq.subscribe(sys.argv[2], "c", idle_timeout=0.2)
            loop = iter(messages)
            while messages.stats.prefetched < 10:
                next(loop).finish()
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            print(len(list(loop)))
    """
    process = python(source, cluster.nsqds[0].tcp_address, topic)
    try:
        process.stdout.readline()
        eventually(lambda: totals(cluster, topic)["timeout_count"])
        cluster.nsqds[0].admin.pause_channel(topic, "c")  # So that all it could yield is stale.
    finally:
        os.kill(process.pid, signal.SIGCONT)
    assert output_of(process) == "0\n"


def test_copies_that_timed_out_in_a_stalled_network_are_not_yielded():
    sendings = [message_frame(1, b"x", 4), b"".join(message_frame(1, b"x", n) for n in (1, 2, 3))]
    with FakeNsqd(
        RDY=lambda line: sendings.pop() if line == b"RDY 1" and sendings else b""
    ) as server:
        with Client(server.address) as nsq:
            assert next(nsq.subscribe("t", "c")).attempts == 4
