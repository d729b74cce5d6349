"""One I/O thread and one poller for all of a client's subscriptions, and faults in them."""

import logging
import os
import sys
import threading
import time
from functools import partial

import pytest

from simplensq import Bus, Client, ConnectError, NSQError
from simplensq._consumer.delivery import Delivery
from simplensq._net import sockets
from tests.support import (
    consumers,
    direct,
    drain,
    eventually,
    in_background,
    numbered,
    output_of,
    python,
    totals,
)
from tests.support.relay import Relay
from tests.support.stubs import FakeNsqd, message


def count_threads():
    return sum(thread.name.startswith("simplensq ") for thread in threading.enumerate())


def test_many_subscriptions_and_a_bus_share_one_thread(make_cluster, topic):
    nsq, values = direct(make_cluster()), []
    before = count_threads()
    subscriptions = [nsq.subscribe(f"{topic}.{number}", "c") for number in range(30)]
    with Bus(nsq) as bus:
        for number in range(30):
            bus.process(f"{topic}.bus{number}", lambda value, subject: values.append(value))
            bus.publish(f"{topic}.bus{number}", number)
            nsq.publish(f"{topic}.{number}", b"%d" % number)
        bus.start()
        assert [next(each).body for each in subscriptions] == numbered(30)
        eventually(lambda: len(values) == 30)
        eventually(lambda: count_threads() <= before + 2)  # The other is the bus's dispatcher.


def test_a_few_topics_do_not_make_lookupd_list_the_whole_cluster(make_cluster, topic):
    cluster = make_cluster()
    direct(cluster).publish(f"{topic}.a", b"x")
    with Relay(cluster.lookupds[0].http_address, record=True) as relay:
        nsq = cluster.client(lookupd=relay.address)
        with nsq.subscribe([f"{topic}.a", f"{topic}.b"], "c") as messages:
            direct(cluster).publish(f"{topic}.b", b"y")
            assert {next(messages).body for _ in "xy"} == {b"x", b"y"}
    assert b"/nodes" not in relay.sent


def test_a_lookup_is_one_request_however_many_topics_there_are(make_cluster, topic):
    cluster = make_cluster()
    topics = [f"{topic}.{number}" for number in range(40)]
    with Relay(cluster.lookupds[0].http_address, delay=0.015) as relay:
        nsq = cluster.client(lookupd=relay.address)
        with nsq.subscribe(topics, "c") as many, nsq.subscribe(f"{topic}.missing", "c"):
            for name in topics:
                direct(cluster).publish(name, name)
            assert {next(many).topic for _ in topics} == set(topics)
            before = relay.accepted
            time.sleep(1)
            assert relay.accepted - before < 15


def test_a_blocked_loop_and_a_frozen_node_hold_up_no_other_subscription(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = direct(cluster, 0, timeout=30)
    other_node = nsq.for_node(cluster.nsqds[1].tcp_address)
    frozen = other_node.subscribe(topic, "c")
    cluster.nsqds[1].freeze()
    closing = in_background(frozen.close)
    nsq.publish(f"{topic}.blocked", b"x")
    with nsq.subscribe(f"{topic}.blocked", "c") as blocked:
        next(blocked)
        nsq.publish_many(topic, numbered(3000))
        assert len(drain(nsq, topic, limit=3000)) == 3000
    assert not closing.done()
    cluster.nsqds[1].thaw()
    closing.result(10)


def test_a_subscription_that_fails_raises_harms_no_other_and_works_again(
    make_cluster, topic, monkeypatch
):
    nsq, plan, errors = direct(make_cluster()), Delivery.plan, [MemoryError()]

    def plan_or_fail(delivery, turn):
        if errors and delivery._options.channel == "failing" and turn.waits:
            raise errors.pop()
        return plan(delivery, turn)

    monkeypatch.setattr(Delivery, "plan", plan_or_fail)
    with nsq.subscribe(topic, "failing") as failing, nsq.subscribe(topic, "c") as sound:
        with pytest.raises(NSQError, match="MemoryError"):
            next(failing)
        nsq.publish(topic, b"x")
        assert next(sound).body == next(failing).body == b"x"


def test_any_exception_in_connecting_is_raised_and_then_retried(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    with FakeNsqd() as server, Client(server.address, timeout=0.3) as nsq:
        monkeypatch.setattr(sockets, "connect", fail)
        with pytest.raises(ConnectError, match="MemoryError"):
            nsq.subscribe("t", "c")
        monkeypatch.undo()
        assert nsq.subscribe("t", "c").stats.nodes[0].state == "connected"


@pytest.mark.parametrize("room", [0, 1])
def test_a_lack_of_threads_is_raised_and_the_client_works_afterwards(make_cluster, topic, room):
    source = """
        import _thread, sys, threading, time, simplensq
        nsq, topic, room = simplensq.Client(sys.argv[1], timeout=0.3), sys.argv[2], int(sys.argv[3])
        slots = threading.Semaphore(room)
        start_raw, start = _thread.start_new_thread, threading.Thread.start

        def take_slot(run):
            if not slots.acquire(blocking=False):
                raise RuntimeError("can't start new thread")
            return lambda: (run(), slots.release())

        def start_limited(thread):
            thread.run = take_slot(thread.run)
            start(thread)

        _thread.start_new_thread = lambda run, args: start_raw(take_slot(run), args)
        threading.Thread.start = start_limited
        for call in lambda: nsq.subscribe(topic, "c"), lambda: nsq.publish_many(topic, iter(["a"])):
            try:
                print(call())
            except (RuntimeError, simplensq.NSQError) as error:
                print("thread" in str(error))
            time.sleep(0.3)
        slots.release(100)
        nsq.publish_many(topic, iter(["b"]))
        print(b"b" in [message.body for message in nsq.subscribe(topic, "c", idle_timeout=0)])
    """
    process = python(source, make_cluster().nsqds[0].tcp_address, topic, room)
    assert output_of(process, timeout=20).split() == ["True", "1", "True"]


def test_workers_run_again_after_an_outage(make_cluster, topic):
    cluster, bodies = make_cluster(), []
    with direct(cluster, timeout=1).subscribe(topic, "c", idle_timeout=0.2) as messages:
        cluster.nsqds[0].stop()
        with pytest.raises(ConnectError):
            messages.run(bodies.append, workers=4)
        cluster.nsqds[0].start()
        direct(cluster).publish_many(topic, numbered(100))
        messages.run(bodies.append, workers=4)
    assert len(bodies) == 100


def test_one_thread_polls_several_subscriptions(make_cluster, topic):
    cluster, is_ready = make_cluster(), threading.Event()
    nsq = direct(cluster)
    loops = [nsq.subscribe(topic, channel, limit=2).poll(is_ready.set) for channel in "ab"]
    assert [next(loop) for loop in loops] == [None, None]
    nsq.publish_many(topic, numbered(2))
    bodies = []
    while loops:
        assert is_ready.wait(10)
        is_ready.clear()
        for loop in list(loops):
            while taken := next(loop, False):
                bodies.append(taken.body)
                taken.finish()
            if taken is False:
                loops.remove(loop)
    assert sorted(bodies) == [b"0", b"0", b"1", b"1"]


def test_a_subscription_may_be_closed_from_the_io_thread():
    deliveries = [message(1, b"x")]
    with FakeNsqd(RDY=lambda line: deliveries.pop() if deliveries else b"") as server:
        with Client(server.address) as nsq:
            messages = nsq.subscribe("t", "c")
            loop = messages.poll(messages.close)
            next(loop, None)  # The close may come before this returns.
            eventually(lambda: b"CLS" in server.commands)
        assert b"REQ %016x 0" % 1 in server.commands


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_logged_error_keeps_no_descriptor_of_the_loop_open(make_cluster, topic):
    source = """
        import logging, logging.handlers, os, sys, time, simplensq
        logging.root.addHandler(handler := logging.handlers.BufferingHandler(100))
        before = len(os.listdir("/proc/self/fd"))
        with simplensq.Client(sys.argv[1]) as nsq:
            next(loop := nsq.subscribe(sys.argv[2], "c").poll(lambda: 1 / 0))
            while not handler.buffer:
                nsq.publish(sys.argv[2], b"x")
                time.sleep(0.01)
                next(loop)
        for _ in range(500):
            if not (extra := len(os.listdir("/proc/self/fd")) - before):
                break
            time.sleep(0.01)
        print(extra)
    """
    assert int(output_of(python(source, make_cluster().nsqds[0].tcp_address, topic))) == 0


def test_a_connection_is_not_replaced_without_cause(make_cluster, topic):
    cluster = make_cluster()
    nsq = direct(cluster, heartbeat_interval=1)
    nsq.publish_many(topic, numbered(500))
    with nsq.subscribe(topic, "c", idle_timeout=1.8) as messages:
        before = [each.remote_address for each in consumers(cluster, topic)]
        messages.run(lambda message: None)
        assert [each.remote_address for each in consumers(cluster, topic)] == before


@pytest.mark.parametrize("where", ["on_ready", "before_join", "a log handler"])
def test_an_exit_in_a_callback_ends_no_thread_that_others_need(make_cluster, topic, caplog, where):
    class Exiting(logging.Handler):
        def emit(self, record):
            if threading.current_thread().name == "simplensq io":
                sys.exit()

    nsq, exits = direct(make_cluster()), [sys.exit]
    logger, handler = logging.getLogger("simplensq"), Exiting()
    with nsq.subscribe(topic, "other") as other:
        if where == "on_ready":
            nsq.publish(f"{topic}.polled", b"x")
            eventually(partial(next, nsq.subscribe(f"{topic}.polled", "c").poll(sys.exit)))
        elif where == "before_join":
            nsq.subscribe(topic, "c", before_join=lambda *_: exits and exits.pop()())
        else:
            caplog.set_level(logging.INFO, "simplensq")
            logger.addHandler(handler)
            try:
                with pytest.raises(NSQError, match="SystemExit"):
                    nsq.subscribe(topic, "c")
            finally:
                logger.removeHandler(handler)
        nsq.publish(topic, b"y")
        assert in_background(next, other).result(10).body == b"y"
        assert nsq.subscribe(topic, "later").stats.nodes[0].state == "connected"


def test_a_poll_callback_that_raises_loses_no_finish(make_cluster, topic, caplog):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish(topic, b"x")
    with nsq.subscribe(topic, "c") as messages:
        loop = messages.poll(lambda: 1 / 0)
        eventually(lambda: next(loop)).finish()
        assert next(loop) is None
    assert "ZeroDivisionError" in caplog.text
    assert not +totals(cluster, topic)
