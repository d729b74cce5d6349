"""Whole jobs against a server, through a relay that is slow, far or changing."""

import os
import ssl
from collections import Counter

import pytest

from simplensq import Client
from tests.cli.program import Program
from tests.support import direct, drain, numbered, stored, totals
from tests.support.paths import Path
from tests.support.relay import Relay

NARROW = Path(0.02, rate=200_000)


def through_pipeline(nsq, topic, bodies):
    with nsq.pipeline() as pipe:
        for body in bodies:
            pipe.publish(topic, body)


@pytest.mark.parametrize("publish", [Client.publish_many, through_pipeline])
def test_publishing_may_take_far_longer_than_the_timeout(make_cluster, topic, publish):
    node = make_cluster(lookupds=0).nsqds[0]
    with Relay(node.tcp_address, path=NARROW) as relay, Client(relay.address, timeout=1) as nsq:
        publish(nsq, topic, numbered(500, size=1000))
    assert (stored(node, topic), relay.accepted) == (500, 1)


@pytest.mark.parametrize("compression", [None, "snappy"])
def test_a_drain_waits_for_a_body_that_takes_longer_than_the_timeout(
    make_cluster, topic, compression
):
    cluster, body = make_cluster(lookupds=0), os.urandom(500_000)
    direct(cluster).publish(topic, body)
    with Relay(cluster.nsqds[0].tcp_address, path=NARROW) as relay:
        with Client(relay.address, timeout=1, compression=compression) as nsq:
            assert drain(nsq, topic, idle_timeout=0.1) == [body]
    assert not +totals(cluster, topic)


def test_a_backlog_does_not_come_one_message_at_a_time_after_the_path_slows(make_cluster, topic):
    cluster = make_cluster(lookupds=0)
    with Relay(cluster.nsqds[0].tcp_address, path=Path(0), record=True) as relay:
        with Client(relay.address) as nsq, nsq.subscribe(topic, "c", limit=2000) as messages:
            relay.path = Path(0.03)
            direct(cluster).publish_many(topic, numbered(2000))
            messages.run(lambda message: None)
    grants = [int(line[4:]) for line in relay.sent.splitlines() if line.startswith(b"RDY ")]
    assert max(grants) > 100


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_text_file_crosses_two_different_paths_whole(make_cluster, topic, tmp_path, is_secure):
    cluster = make_cluster(nsqds=2, tls=is_secure)
    lines = [f"{number} Zoë {os.urandom(20).hex()}".encode() for number in range(3000)]
    (tmp_path / "text").write_bytes(b"\n".join(lines))
    first, second = (node.tcp_address for node in cluster.nsqds)
    with Relay(first, path=NARROW) as narrow, Relay(second, path=Path(0.06, 0.04)) as far:
        flags, options = [], {}
        if is_secure:
            flags = ["--tls-ca", cluster.ca_file, "--compression", "deflate"]
            context = ssl.create_default_context(cafile=cluster.ca_file)
            options = {"tls": context, "compression": "deflate"}
        nodes = f"{narrow.address},{far.address}"
        with Program("pub", topic, "--file", tmp_path / "text", "--nsqd", nodes, *flags) as pub:
            pub.finish()
        assert all(stored(node, topic) > 1000 for node in cluster.nsqds)
        address_map = {first: narrow.address, second: far.address}
        with cluster.client(address_map=address_map, **options) as nsq:
            assert Counter(drain(nsq, topic)) == Counter(lines)
