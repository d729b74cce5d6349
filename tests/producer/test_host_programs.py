"""Programs that fork, patch, freeze or re-enter the client. Most run in a process of their own."""

import pickle
import ssl
import sys
import time

import pytest

from simplensq import Client, PublishError
from tests.support import direct, drain, numbered, output_of, python, stored


@pytest.mark.skipif(sys.platform != "linux", reason="it calls the C library's fork")
def test_a_fork_that_runs_no_hook_shares_nothing(make_cluster, topic):
    cluster = make_cluster(lookupds=0, nsqd_flags=["--max-msg-size=100"])
    direct(cluster).publish_many(f"{topic}.in", numbered(3))
    source = """
        import ctypes, os, sys, time, simplensq
        events = []
        nsq, topic = simplensq.Client(sys.argv[1], on_event=events.append), sys.argv[2]
        nsq.publish(topic, "parent")
        pipe = nsq.pipeline()

        def refused():
            try:
                nsq.publish(topic, "x" * 200)
            except simplensq.PublishError:
                return
            os._exit(1)

        firsts = [
            refused,
            lambda: nsq.publish_many(topic, ["many"]),
            lambda: pipe.publish(topic, "piped"),
            lambda: next(nsq.subscribe(topic + ".in", "c")).finish(),
            nsq.close,
        ]
        while len(os.listdir("/proc/self/task")) > 1:  # Python itself needs this before a raw fork.
            time.sleep(0.01)
        for first in firsts:
            if ctypes.PyDLL(None).fork() == 0:
                first()
                sys.exit()
            assert os.wait()[1] == 0
        nsq.publish(topic, "parent again")
        nsq.close()
        assert [event.kind for event in events] == ["connected", "closed"], events
    """
    output_of(python(source, cluster.nsqds[0].tcp_address, topic), timeout=20)
    assert sorted(drain(direct(cluster), topic)) == [b"many", b"parent", b"parent again", b"piped"]
    assert len(drain(direct(cluster), f"{topic}.in")) == 2


@pytest.mark.parametrize("target", ["nsq", "pipe"])
def test_a_log_handler_may_publish(make_cluster, topic, target):
    cluster = make_cluster()
    source = f"""
        import logging, sys, simplensq
        nsq = simplensq.Client(lookupd=sys.argv[1], timeout=20)
        pipe = nsq.pipeline()
        class ToNSQ(logging.Handler):
            def emit(self, record):
                {target}.publish(sys.argv[2], self.format(record))
        logging.basicConfig(level="DEBUG", handlers=[ToNSQ()], format="%(message)s")
        logging.error("one record")
        pipe.flush()
    """
    output_of(python(source, cluster.lookupds[0].http_address, topic), timeout=15)
    assert drain(direct(cluster), topic) == [b"one record"]


@pytest.mark.skipif(sys.platform == "win32", reason="it uses SIGALRM")
def test_a_signal_handler_may_publish_during_the_first_publish(make_cluster, topic):
    cluster = make_cluster()
    source = """
        import os, signal, sys, simplensq
        nsq = simplensq.Client(lookupd=sys.argv[1], compression="snappy", timeout=20)
        signal.signal(signal.SIGALRM, lambda *_: nsq.publish(sys.argv[2], "signal"))
        class Interrupter:
            def find_spec(self, name, *args):
                if name == "http.client":
                    os.kill(os.getpid(), signal.SIGALRM)
        sys.meta_path.insert(0, Interrupter())
        nsq.publish(sys.argv[2], "main")
    """
    output_of(python(source, cluster.lookupds[0].http_address, topic))
    assert sorted(drain(direct(cluster), topic)) == [b"main", b"signal"]


def test_publishing_needs_no_thread(make_cluster, topic):
    cluster = make_cluster()
    source = """
        import _thread, sys, threading, simplensq
        def refuse(*args):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        _thread.start_new_thread = threading.Thread.start = refuse
        with simplensq.Client(lookupd=sys.argv[1].replace("127.0.0.1", "localhost")) as nsq:
            nsq.publish(sys.argv[2], "one")
            nsq.publish_many(sys.argv[2], iter(["two", "three"]))
    """
    output_of(python(source, cluster.lookupds[0].http_address, topic))
    assert stored(cluster.nsqds[0], topic) == 3


@pytest.mark.one_backend
def test_a_finalizer_may_be_the_first_to_publish_as_python_exits(
    make_cluster, topic, path, nowhere
):
    cluster = make_cluster(tls=True)
    source = """
        import datetime, ssl, sys, simplensq
        nsqd, lookupd, ca, nowhere, path, topic = sys.argv[1:]
        class Reporter:
            def __init__(self, *args, **options):
                self.nsq = simplensq.Client(*args, **options)
                self.delay = datetime.timedelta(milliseconds=1)
            def __del__(self):
                self.nsq.publish(topic, "one", delay=self.delay)
                self.nsq.publish_many(topic, iter(["two"]))
        reporter = Reporter(%s)
    """
    nsqd = cluster.nsqds[0].tcp_address.replace("127.0.0.1", "localhost")
    arguments = nsqd, cluster.lookupds[0].http_address, cluster.ca_file, nowhere, path, topic
    for options in (
        "nsqd",
        "lookupd=lookupd, compression='snappy'",
        "nsqd, tls=ssl.create_default_context(cafile=ca)",
        "nowhere, spool=path, timeout=0.02",
    ):
        output_of(python(source % options, *arguments))
    assert (stored(cluster.nsqds[0], topic), len(Client(spool=path).spool)) == (6, 2)


def test_gevent_may_patch_after_the_client_is_made(make_cluster, topic):
    pytest.importorskip("gevent")
    cluster = make_cluster(lookupds=0)
    source = """
        import sys, simplensq
        nsq = simplensq.Client(sys.argv[1].replace("127.0.0.1", "localhost"))
        pipe, topic = nsq.pipeline(), sys.argv[2]
        from gevent import monkey
        monkey.patch_all()
        nsq.publish(topic, "one")
        nsq.publish_many(topic, iter(["two"]))
        with pipe:
            pipe.publish(topic, "three")
        nsq.subscribe(topic, "c", limit=3).run(lambda message: print(message.body.decode()))
    """
    output = output_of(python(source, cluster.nsqds[0].tcp_address, topic), timeout=20)
    assert output.split() == ["one", "two", "three"]


def test_a_frozen_clock_stops_no_timer(make_cluster, topic):
    cluster = make_cluster()
    source = """
        import sys, freezegun, simplensq
        with freezegun.freeze_time("2020-01-01"), simplensq.Client(lookupd=sys.argv[1]) as nsq:
            nsq.publish(sys.argv[2], "one")
            nsq.subscribe(sys.argv[2], "c", idle_timeout=0.2).run(lambda m: print(m.body))
    """
    output = output_of(python(source, cluster.lookupds[0].http_address, topic), timeout=20)
    assert output == "b'one'\n"


def test_a_client_pickles_as_its_options(make_cluster, topic):
    cluster = make_cluster(auth="secret")
    nsq = cluster.client()
    nsq.publish(topic, b"one")
    with pickle.loads(pickle.dumps(nsq)) as copy:
        copy.publish(topic, b"two")
    assert stored(cluster.nsqds[0], topic) == 2
    with pytest.raises(TypeError, match="SSLContext cannot be pickled"):
        pickle.dumps(Client(tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))


def test_a_table_is_not_taken_for_its_column_names():
    class Frame:
        columns = ("a", "b")

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(TypeError, match="iterates over its columns"):
        Client("127.0.0.1:1").publish_many("t", Frame())


@pytest.mark.parametrize("kind", [None, list, iter])
def test_a_call_may_have_its_own_timeout(make_cluster, topic, kind):
    cluster = make_cluster(lookupds=0)
    nsq = direct(cluster, timeout=600)
    cluster.nsqds[0].freeze()
    publish, bodies = (nsq.publish_many, kind([b"x"])) if kind else (nsq.publish, b"x")
    with pytest.raises(ValueError, match="timeout"):
        publish(topic, bodies, timeout=0)
    began = time.monotonic()
    with pytest.raises(PublishError):
        publish(topic, bodies, timeout=0.1)
    assert time.monotonic() - began < 10
