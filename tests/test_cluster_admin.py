"""`Client.admin`: every node as one."""

import pytest

from simplensq import Client, ServerError
from simplensq.admin import IncompleteError
from tests.support import direct, eventually, numbered, totals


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


def test_a_node_that_requires_tls_is_followed_to_its_https_port(make_cluster, topic):
    cluster = make_cluster(tls=True, nsqd_flags=["--tls-required=true"])
    assert cluster.client().admin.create_topic(topic) == 1


def test_http_addresses_must_match_the_tcp_addresses():
    with pytest.raises(ValueError, match="one nsqd_http address for each"):
        Client("a,b", nsqd_http="a")
