"""Finding nodes and topics through lookupd, also when a lookupd is faulty."""

import logging
import socket
import threading
import time

import pytest

from simplensq import Client, ConnectError, NSQError, PublishError
from tests.support import direct, drain, eventually, in_background, numbered
from tests.support.relay import Relay
from tests.support.server import Server
from tests.support.stubs import FakeLookupd, hold_open, listing


@pytest.fixture
def resolver(monkeypatch):
    """Resolves nothing but IP addresses; "hang.test" takes as long as the test does."""
    real, release = socket.getaddrinfo, threading.Event()

    def getaddrinfo(host, *args, **options):
        if host == "hang.test":
            release.wait(30)
        if host.endswith(".test"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield
    release.set()


def test_good_answers_are_joined_whatever_the_other_lookupds_do(make_cluster, topic, resolver):
    cluster = make_cluster(nsqds=2)
    first, second = (node.tcp_address for node in cluster.nsqds)
    direct(cluster).publish_many(topic, numbered(10))
    with (
        Server(hold_open) as hanging,
        Server(lambda sock: None) as hanging_up,
        FakeLookupd(b"<html>") as html,
        FakeLookupd(b"oops", status=500) as failing,
        FakeLookupd({"status_code": 200, "status_txt": "OK", "data": listing(first)}) as old,
        FakeLookupd(listing("nowhere.test:1", "hang.test:1", "no name:1", second)) as partly,
    ):
        servers = [hanging, hanging_up, html, failing, old, partly]
        nsq = cluster.client(lookupd=[server.address for server in servers], timeout=60)
        bodies = in_background(lambda: drain(nsq, topic, limit=10)).result(10)
    assert sorted(bodies) == numbered(10)


def test_without_lookupd_connections_stay_and_are_reopened(make_cluster, topic):
    cluster = make_cluster()
    node = cluster.nsqds[0]
    direct(cluster).publish(topic, b"first")
    with Relay(node.tcp_address) as relay:
        nsq = cluster.client(
            lookupd_poll_interval=0.05, address_map={node.tcp_address: relay.address}
        )
        with nsq.subscribe(topic, "c", idle_timeout=10) as messages:
            next(messages).finish()
            cluster.lookupds[0].stop()
            time.sleep(0.3)
            assert (relay.accepted, messages.stats.nodes[0].state) == (1, "connected")
            relay.cut()
            eventually(lambda: relay.accepted == 2)
            direct(cluster).publish(topic, b"second")
            assert next(messages).body == b"second"


def test_a_drain_waits_for_a_slow_lookupd_that_knows_another_node(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    empty, full = (node.tcp_address for node in cluster.nsqds)
    direct(cluster, 1).publish(topic, b"x")
    with FakeLookupd(listing(empty)) as quick, FakeLookupd(listing(full)) as slow:
        with Relay(slow.address, delay=0.5) as relay:
            with Client(lookupd=[quick.address, relay.address]) as nsq:
                assert drain(nsq, topic, idle_timeout=0.05) == [b"x"]


def test_an_answer_about_other_topics_does_not_show_that_lookupd_is_up(make_cluster, topic):
    cluster = make_cluster()
    nsq = cluster.client(timeout=1)
    nsq.subscribe(topic, "c").close()
    cluster.lookupds[0].freeze()
    with pytest.raises(ConnectError, match="lookupd"):
        nsq.subscribe(f"{topic}.other", "c", connect_timeout=0.5)


def test_each_new_subscription_registers_its_channel(make_cluster, topic):
    cluster = make_cluster()
    nsq, lookupd = cluster.client(), cluster.lookupds[0].admin
    with nsq.subscribe([f"{topic}.{number}" for number in range(10)], "c"):
        with nsq.subscribe(topic, "c"):
            assert lookupd.channels(topic) == ["c"]


def test_a_topic_that_is_not_there_yet_is_waited_for_quietly(make_cluster, topic, caplog):
    cluster = make_cluster()
    with cluster.client().subscribe(topic, "c") as messages:
        arrival = in_background(next, messages)
        time.sleep(1)
        direct(cluster).publish(topic, b"x")
        assert arrival.result(2).body == b"x"
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_no_channel_misses_the_first_message_of_a_new_topic(make_cluster, topic):
    nsq = make_cluster().client()
    subscriptions = [nsq.subscribe(topic, channel, idle_timeout=5) for channel in "ab"]
    nsq.publish(topic, b"first")
    assert [next(messages).body for messages in subscriptions] == [b"first"] * 2


def test_a_node_that_gains_the_topic_is_picked_up(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster, 0).publish(topic, b"one")
    with cluster.client().subscribe(topic, "c", idle_timeout=10) as messages:
        assert next(messages).body == b"one"
        direct(cluster, 1).publish(topic, b"two")
        assert next(messages).body == b"two"


def test_patterns_match_whole_parts_and_new_topics(make_cluster, topic):
    nsq = make_cluster(nsqds=2).client()
    for name in ("", ".paid", ".eu.paid", "x.paid", ".dead", ".tmp#ephemeral"):
        nsq.publish(topic + name, name or "bare")
    options = {"idle_timeout": 0.3, "max_attempts": 9, "dead_letter": f"{topic}.dead"}
    with nsq.subscribe(f"{topic}.*", "c", **options) as messages:
        assert [message.topic for message in messages] == [f"{topic}.paid"]
        nsq.publish(f"{topic}.new", "new")
        assert [message.body for message in messages] == [b"new"]
    with nsq.subscribe([f"{topic}.>", topic], "d") as messages:
        found = {node.topic.removeprefix(topic) for node in messages.stats.nodes}
    assert found == {"", ".paid", ".eu.paid", ".dead", ".new"}


def test_a_name_that_does_not_resolve_is_explained_and_can_be_mapped(make_cluster, topic, resolver):
    cluster = make_cluster()
    with FakeLookupd(listing("Container.test:4150")) as lookupd:
        nsq = cluster.client(lookupd=lookupd.address, timeout=0.5)
        with pytest.raises(
            ConnectError, match="container.test.*--broadcast-address or address_map"
        ):
            nsq.subscribe(topic, "c")
        mapping = {"container.test": cluster.nsqds[0].tcp_address}
        nsq = cluster.client(lookupd=f"http://{lookupd.address}/nsq/", address_map=mapping)
        nsq.publish(topic, b"x")
        assert drain(nsq, topic, limit=1) == [b"x"]
        assert lookupd.requests[-1].startswith(b"GET /nsq/")


def test_an_advertised_ipv6_address_is_understood(make_cluster, topic):
    cluster = make_cluster()
    with FakeLookupd(listing("::1:4150")) as lookupd:
        mapping = {"[::1]:4150": cluster.nsqds[0].tcp_address}
        nsq = cluster.client(lookupd=lookupd.address, address_map=mapping)
        nsq.publish(topic, b"x")
        assert drain(nsq, topic, limit=1) == [b"x"]


def test_a_hanging_name_server_is_bounded_by_the_timeout(resolver):
    with Client("hang.test", timeout=0.2) as nsq, pytest.raises(PublishError, match="name server"):
        in_background(nsq.publish, "t", b"x").result(5)


@pytest.mark.parametrize("call", ["publish", "subscribe"])
@pytest.mark.parametrize("serve", [hold_open, lambda sock: None], ids=["hanging", "hanging up"])
def test_with_no_lookupd_answering_the_error_names_it(call, serve):
    with Server(serve) as server, Client(lookupd=server.address, timeout=0.3) as nsq:
        with pytest.raises(NSQError, match=server.address):
            getattr(nsq, call)("t", "c")
