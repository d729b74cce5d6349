"""`Client.admin`: every node as one."""

import pytest

from simplensq import Client, ServerError
from simplensq.admin import IncompleteError
from tests.support import direct, drain, eventually, numbered, totals
from tests.support.stubs import FakeLookupd, listing


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(nsqds=2)


@pytest.mark.parametrize("through_lookupd", [False, True])
def test_commands_reach_every_node_and_counts_are_added_up(cluster, topic, through_lookupd):
    admin = (cluster.client() if through_lookupd else direct(cluster)).admin
    assert admin.create_channel(topic, "c") == 2
    direct(cluster).publish_many(topic, numbered(10))
    eventually(lambda: totals(cluster, topic)["depth"] == 10)
    assert admin.pause_channel(topic, "c") == 2
    stats = admin.stats(topic)
    channel = stats.topic(topic).channel("c")
    assert (stats.topic(topic).message_count, channel.depth, channel.paused) == (10, 10, True)
    assert {node.tcp_address: node.health for node in stats.nodes} == {
        node.tcp_address: "OK" for node in cluster.nsqds
    }
    assert admin.unpause_channel(topic, "c") == admin.empty_channel(topic, "c") == 2
    channel = admin.stats(topic).topic(topic).channel("c")
    assert (channel.depth, channel.paused) == (0, False)
    assert admin.delete_topic(topic) == 2
    with pytest.raises(ServerError, match="no nsqd has topic") as caught:
        admin.pause_topic(topic)
    assert caught.value.code == "TOPIC_NOT_FOUND"


def test_a_node_that_is_down_is_named_and_stops_no_other(cluster, topic):
    admin, down = direct(cluster).admin, cluster.nsqds[0]
    down.stop()
    with pytest.raises(IncompleteError, match=down.http_address) as caught:
        admin.create_topic(topic)
    assert (caught.value.done, len(caught.value.errors)) == (1, 1)
    stats = admin.stats(topic)
    assert stats.topic(topic)
    assert [node.health for node in stats.nodes] == ["OK", "unreachable"]
    assert down.http_address in str(*stats.errors)


@pytest.mark.parametrize("fault", ["unreachable", "refuses the command"])
def test_a_topic_that_stays_on_a_node_can_still_be_found(cluster, topic, fault):
    first, second = cluster.nsqds
    direct(cluster).publish_many(topic, numbered(10))
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == 2)
    info = {"version": "1.3.0", "tcp_port": 1}  # That is no answer to a command.
    with FakeLookupd(info, status=502 if fault == "unreachable" else 200) as proxy:
        admin = cluster.client(address_map={second.http_address: proxy.address}).admin
        with pytest.raises(IncompleteError, match="done on 1 nsqd; nsqlookupd still lists"):
            admin.delete_topic(topic)
    assert not first.admin.stats(topic).topics
    assert len(drain(cluster.client(), topic, limit=5)) == 5
    assert cluster.client().admin.delete_topic(topic) == 1
    assert topic not in cluster.lookupds[0].admin.topics()


def test_a_node_with_an_unusable_address_makes_the_counts_incomplete():
    with FakeLookupd(listing("no such host:4150")) as lookupd:
        (error,) = Client(lookupd=lookupd.address).admin.stats().errors
    assert "address is unusable" in str(error)


def test_a_node_that_requires_tls_is_followed_to_its_https_port(make_cluster, topic):
    cluster = make_cluster(tls=True, nsqd_flags=["--tls-required=true"])
    assert cluster.client().admin.create_topic(topic) == 1


def test_http_addresses_must_match_the_tcp_addresses():
    with pytest.raises(ValueError, match="one nsqd_http address for each"):
        Client("a,b", nsqd_http="a")
