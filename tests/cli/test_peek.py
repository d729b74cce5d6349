import json

import pytest

from tests.cli.program import both, tcp
from tests.support import direct, drain, numbered, totals

pytestmark = pytest.mark.one_backend


def test_it_prints_waiting_messages_and_leaves_them(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    direct(cluster).publish_many(topic, numbered(30))
    first = run("peek", topic, "c", *both(cluster))
    assert "first channel" in first.complaint
    assert len(set(first.out.split()) & set(numbered(30))) == 10

    everything = run("peek", topic, "c", "-n", 5000, "--json", *both(cluster))
    bodies = [json.loads(line)["body"].encode() for line in everything.out.splitlines()]
    assert (sorted(bodies), everything.err) == (sorted(numbered(30)), "")
    assert totals(cluster, topic)["in_flight"] == 0
    assert sorted(drain(direct(cluster), topic)) == sorted(numbered(30))


def test_a_mistyped_name_creates_nothing(run, cluster, topic):
    node = cluster.nsqds[0]
    direct(cluster).subscribe(topic, "billing").close()
    assert "only billing" in run("peek", topic, "biling", *both(cluster), code=4).complaint
    assert "no nsqd has topic" in run("peek", f"{topic}x", "c", *both(cluster), code=4).complaint
    assert "ephemeral" in run("peek", topic, "c#ephemeral", *tcp(cluster), code=2).complaint
    assert node.admin.stats().topic(f"{topic}x") is None
    assert [each.name for each in node.admin.stats().topic(topic).channels] == ["billing"]


def test_a_node_that_is_down_is_named_if_there_may_be_more(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    direct(cluster, 0).publish(topic, "one")
    cluster.nsqds[1].stop()
    output = run("peek", topic, "c", *both(cluster), code=3)
    assert output.out == b"one\n"
    assert cluster.nsqds[1].tcp_address in output.complaint
