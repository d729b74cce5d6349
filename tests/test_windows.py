"""What is different on Windows. These tests imitate it, so they run on every system."""

import select
import signal
import socket
import struct
import sys

import pytest

from simplensq import PublishError, ServerError
from simplensq._consumer import ioloop
from simplensq._net import selector
from simplensq._producer.connection import PubConnection
from simplensq.testing import BackendUnavailable, Cluster
from simplensq.testing import _backends as backends
from tests.support import direct, drain, output_of, python, stored
from tests.support.server import Server

LIMIT = 1000


def test_idle_timeout_with_a_coarse_clock(make_cluster, topic):
    cluster = make_cluster()
    source = """
        import sys, time
        exact = time.perf_counter
        time.monotonic = time.perf_counter = lambda: exact() // 0.015625 * 0.015625
        import simplensq
        with simplensq.Client(sys.argv[1], heartbeat_interval=60) as nsq:
            for count in 0, 5, 300:
                nsq.publish_many(sys.argv[2], [b"x"] * count)
                with nsq.subscribe(sys.argv[2], "c", idle_timeout=0.05) as messages:
                    messages.run(lambda message: None)
                    print(messages.stats.finished)
    """
    process = python(source, cluster.nsqds[0].tcp_address, topic)
    assert output_of(process, timeout=30).split() == ["0", "5", "300"]  # Before any heartbeat.


class Resetter(Server):
    """A relay that turns an error into a reset if nsqd has left data unread, as Windows does."""

    def __init__(self, target):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.resets = 0
        super().__init__(self._relay)

    def _relay(self, client):
        with socket.create_connection(self._target) as nsqd:
            sources, sent = [nsqd, client], 0
            while True:
                if nsqd in select.select(sources, [], [])[0]:
                    reply = nsqd.recv(65536)
                    if b"E_" in reply and sent > LIMIT:
                        self.resets += 1
                        linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
                        return client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    if not reply:
                        return None
                    client.sendall(reply)
                elif data := client.recv(65536):
                    sent += len(data)
                    nsqd.sendall(data)
                else:
                    sources.remove(client)
                    nsqd.shutdown(socket.SHUT_WR)


def test_the_reason_for_a_refusal_is_found_after_a_reset(make_cluster, topic):
    flags = [f"--max-msg-size={LIMIT}", f"--max-body-size={4 * LIMIT}"]
    cluster, big = make_cluster(lookupds=0, nsqd_flags=flags), bytes(2 * LIMIT)
    with Resetter(cluster.nsqds[0].tcp_address) as relay, cluster.client(nsqd=relay.address) as nsq:
        nsq.publish(topic, b"on a connection that is used again")
        with pytest.raises(PublishError, match="--max-msg-size") as caught:
            nsq.publish(topic, big)
        assert isinstance(caught.value.__cause__, ServerError)
        with pytest.raises(PublishError, match="--max-req-timeout"):
            nsq.publish(topic, bytes(LIMIT), delay=7200)
        with pytest.raises(PublishError, match="--max-msg-size") as caught:
            nsq.publish_many(topic, [b"small", big, b"small"])
        assert caught.value.unconfirmed == [(topic, big)]
        assert nsq.publish_many(topic, [bytes(LIMIT)] * 5) == 5
        assert relay.resets
    assert stored(cluster.nsqds[0], topic) == 1 + 2 + 5


def test_a_reset_that_is_no_refusal_is_retried(make_cluster, topic, monkeypatch):
    def reset_once(*arguments):
        monkeypatch.undo()
        raise ConnectionAbortedError

    cluster = make_cluster(lookupds=0)
    monkeypatch.setattr(PubConnection, "exchange", reset_once)
    direct(cluster).publish(topic, b"x")
    assert PubConnection.exchange is not reset_once  # The reset did happen.
    assert stored(cluster.nsqds[0], topic) == 1


def test_the_binary_backend_is_not_chosen_without_sigstop(monkeypatch):
    monkeypatch.delattr(signal, "SIGSTOP", raising=False)
    monkeypatch.setattr("shutil.which", lambda program: program)
    with pytest.raises(BackendUnavailable, match="POSIX signals"):
        Cluster(backend="binary")
    assert backends.resolve("auto") != "binary"


def test_a_consumer_with_more_sockets_than_select_takes(make_cluster, topic, monkeypatch):
    real_select, most = select.select, 4

    def limited_select(*arguments):
        assert all(len(each) <= most for each in arguments[:3])
        return real_select(*arguments)

    nsq = direct(make_cluster(lookupds=0))
    monkeypatch.setattr(select, "select", limited_select)
    monkeypatch.setattr(selector, "_MAX_SOCKETS", most)
    monkeypatch.setattr(ioloop, "make_selector", selector.GroupSelector)
    topics = [f"{topic}-{number}" for number in range(10)]
    for each in topics:
        nsq.publish(each, each)
    assert sorted(drain(nsq, topics, idle_timeout=0.05)) == [each.encode() for each in topics]


@pytest.mark.skipif(sys.platform != "win32", reason="other systems do not use select()")
def test_600_connections(make_cluster, topic):
    nsq = direct(make_cluster(lookupds=0), timeout=60)
    topics = [f"{topic}-{number}" for number in range(600)]
    for each in topics:
        nsq.publish(each, b"x")
    assert len(drain(nsq, topics, limit=600)) == 600
