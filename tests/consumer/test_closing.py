"""However a program leaves the loop, every finish counts and the rest is free at once."""

import gc
import itertools
import time

import pytest

from simplensq import Client
from tests.support import (
    CTRL_C_EXIT,
    consumers,
    direct,
    eventually,
    numbered,
    output_of,
    python,
    totals,
)
from tests.support.stubs import FakeNsqd, frame, message

PROGRAM = """
import contextlib, signal, sys, simplensq
nsq = simplensq.Client(sys.argv[1])
with {manager}:
    messages = nsq.subscribe(sys.argv[2], "c")
    signal.signal(signal.SIGTERM, lambda *_: messages.stop())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for count, (message_id, body) in enumerate(messages, 1):
        if count == 501:
            {leave}
        if count <= 500:
            nsq.finish(message_id)
"""


def assert_left_cleanly(cluster, topic, remaining):
    counts = totals(cluster, topic)
    assert (counts["depth"], counts["in_flight"], counts["deferred"]) == (remaining, 0, 0)


@pytest.mark.parametrize("manager", ["nsq", "contextlib.nullcontext()"])
@pytest.mark.parametrize(
    ("leave", "returncode"),
    [
        ("break", 0),
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("signal.raise_signal(signal.SIGINT)", CTRL_C_EXIT),
        ("signal.raise_signal(signal.SIGTERM)", 0),
    ],
)
def test_leaving_the_program(make_cluster, topic, manager, leave, returncode):
    cluster = make_cluster()
    direct(cluster).publish_many(topic, numbered(3000))
    source = PROGRAM.format(manager=manager, leave=leave)
    output_of(python(source, cluster.nsqds[0].tcp_address, topic), returncode)
    assert_left_cleanly(cluster, topic, 2500)


def test_a_loop_that_is_left_gives_its_prefetch_back(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(3000))
    messages = nsq.subscribe(topic, "c")
    for message_id, _ in itertools.islice(messages, 500):
        nsq.finish(message_id)
    assert eventually(lambda: totals(cluster, topic)["depth"] == 2500, timeout=3)


def test_a_dropped_subscription_leaves_once_its_message_is_acknowledged(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish(topic, b"x")
    gc.disable()
    try:
        next(nsq.subscribe(topic, "c")).finish()
        eventually(lambda: not consumers(cluster, topic))
    finally:
        gc.enable()
    assert_left_cleanly(cluster, topic, 0)


def test_closing_a_busy_subscription_loses_no_finish(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(9000, size=500))
    for closes in range(1, 11):
        with nsq.subscribe(topic, "c") as messages:
            for message_id, _ in list(itertools.islice(messages, 500)):
                nsq.finish(message_id)
        assert_left_cleanly(cluster, topic, 9000 - 500 * closes)


def test_a_message_that_follows_close_wait_is_requeued():
    deliveries = [message(1, b"x")]

    def close_slowly(line):
        time.sleep(0.3)
        yield frame(b"CLOSE_WAIT")
        time.sleep(0.05)
        yield message(2, b"late")

    with FakeNsqd(
        RDY=lambda line: deliveries.pop() if deliveries else b"", CLS=close_slowly
    ) as server:
        with Client(server.address) as nsq:
            loop = nsq.subscribe("t", "c").poll(lambda: None)
            eventually(lambda: next(loop))
            next(loop)
            eventually(lambda: b"RDY 2" in server.commands)
        assert server.commands[-3:] == [b"REQ %016x 0" % 1, b"CLS", b"REQ %016x 0" % 2]


def test_a_frozen_node_holds_up_closing_for_one_timeout(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, timeout=1)
    nsq.publish_many(topic, numbered(2))
    subscriptions = [nsq.subscribe(topic, channel) for channel in "cde"]
    for held in itertools.islice(subscriptions[0], 2):
        held.finish()
    cluster.nsqds[0].freeze()
    started = time.monotonic()
    nsq.close()
    assert time.monotonic() - started < 2
    cluster.nsqds[0].thaw()
    eventually(lambda: not +totals(cluster, topic))
