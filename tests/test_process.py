"""Forks, crowded processes, exits and imports. Each runs as a program of its own."""

import textwrap

import pytest

from tests.support import direct, drain, needs_posix, numbered, output_of, python, stored, totals

pytestmark = pytest.mark.one_backend

PRELUDE = """
import os, sys, simplensq
nsq, topic = simplensq.Client(sys.argv[1]), sys.argv[2]
"""


def run(cluster, topic, source):
    addresses = ",".join(node.tcp_address for node in cluster.nsqds)
    return output_of(python(PRELUDE + textwrap.dedent(source), addresses, topic), timeout=120)


@needs_posix("fork")
def test_both_sides_of_a_fork_publish(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    run(cluster, topic, """
        nsq.publish(topic, "parent")
        with nsq.pipeline() as pipe:
            pipe.publish(topic, "buffered")
            for child in range(4):
                if os.fork() == 0:
                    for number in range(100):
                        (nsq if number % 2 else pipe).publish(topic, f"{child}-{number}")
                    sys.exit()
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
        nsq.publish(topic, "parent again")
    """)  # fmt: skip
    bodies = drain(direct(cluster), topic)
    assert len(bodies) == len(set(bodies)) == 403


@needs_posix("fork")
def test_a_fork_in_the_loop_body_leaves_the_parent_unharmed(make_cluster, topic):
    cluster = make_cluster()
    direct(cluster).publish_many(topic, numbered(20))
    output = run(cluster, topic, """
        with nsq, nsq.subscribe(topic, "c", limit=20) as messages:
            for message in messages:
                with message:
                    if os.fork() == 0:
                        nsq.requeue(message.id)
                        nsq.publish(topic + ".out", message.body)
                        sys.exit()
                    assert os.wait()[1] == 0
            print(*messages.stats[:4])
    """)  # fmt: skip
    assert output == "20 20 0 0\n"
    assert stored(cluster.nsqds[0], f"{topic}.out") == 20
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["deferred"] == 0


@needs_posix("fork")
def test_children_may_read_a_subscription_made_before_the_fork(make_cluster, topic):
    cluster = make_cluster()
    direct(cluster).publish_many(topic, numbered(30))
    run(cluster, topic, """
        import multiprocessing
        messages = nsq.subscribe(topic, "c")

        def take_ten():
            for _ in range(10):
                next(messages).finish()

        children = [multiprocessing.get_context("fork").Process(target=take_ten) for _ in range(2)]
        [child.start() for child in children]
        [child.join() for child in children]
    """)  # fmt: skip
    assert (totals(cluster, topic)["depth"], totals(cluster, topic)["in_flight"]) == (10, 0)


def test_exit_flushes_a_pipeline(make_cluster, topic):
    cluster = make_cluster()
    run(cluster, topic, 'nsq.pipeline().publish(topic, "x")')
    assert stored(cluster.nsqds[0], topic) == 1


@needs_posix("the resource module and /dev/fd")
def test_descriptors_above_1024_and_many_cycles_leak_nothing(make_cluster, topic):
    cluster = make_cluster()
    run(cluster, topic, """
        import gc, resource, threading, time
        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, ceiling))
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        gc.disable()
        before = len(os.listdir("/dev/fd"))
        for _ in range(300):
            with simplensq.Client(sys.argv[1]) as client:
                client.publish_many(topic, iter([b"x"]))
                for message_id, _ in client.subscribe(topic, "c", limit=1):
                    client.finish(message_id)
        time.sleep(0.2)
        assert (len(os.listdir("/dev/fd")), threading.active_count()) == (before, 1)
    """)  # fmt: skip
    assert not +totals(cluster, topic)


def test_a_thread_may_start_while_multiprocessing_is_half_imported(make_cluster, topic):
    cluster = make_cluster()
    run(cluster, topic, """
        sys.modules["multiprocessing.util"] = type(sys)("multiprocessing.util")
        nsq.publish_many(topic, iter([b"x"]))
    """)  # fmt: skip
    assert stored(cluster.nsqds[0], topic) == 1


def test_fifty_nodes(make_cluster, backend, topic):
    if backend == "docker":
        pytest.skip("fifty containers take too long to start")
    cluster = make_cluster(nsqds=50)
    direct(cluster).publish_many(topic, numbered(5000))
    assert {stored(node, topic) for node in cluster.nsqds} == {100}
    assert sorted(drain(cluster.client(), topic)) == sorted(numbered(5000))


def test_publishing_imports_nothing_heavy_and_the_library_keeps_to_itself(make_cluster, topic):
    output = run(make_cluster(), topic, """
        import signal
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        nsq.publish(topic, "x")
        print(*{"http.client", "ssl", "snappy", "tqdm", "inspect", "logging"} & sys.modules.keys())
        sys.stderr = sys.stdout
        nsq.subscribe(topic, "c", limit=1).run(lambda message: None)
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    """)  # fmt: skip
    assert output == "\n"
