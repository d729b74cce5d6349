"""A subscriber never becomes the only reader of values that were waiting before it began."""

import pytest

from simplensq import BacklogError
from tests.support import direct, drain, eventually, numbered
from tests.support.relay import Relay


def collect(bus, subject, **options):
    values = []
    bus.subscribe(subject, lambda value, subject: values.append(value), **options)
    return values


@pytest.mark.parametrize("call", ["subscribe", "once"])
@pytest.mark.parametrize("suffix", ["a", "*"])
def test_it_is_refused_with_the_ways_out(cluster, make_bus, topic, call, suffix):
    direct(cluster, 1).publish_many(f"{topic}.a", numbered(10))
    with pytest.raises(BacklogError, match="process.*#ephemeral.*discard_waiting=True"):
        getattr(make_bus(), call)(f"{topic}.{suffix}", print)
    assert drain(direct(cluster, 1), f"{topic}.a") == numbered(10)


def test_a_group_makes_it_safe(make_bus, topic):
    bus, processed = make_bus(), []
    bus.publish(topic, "waiting")
    bus.process(topic, lambda value, subject: processed.append(value))
    values = collect(bus, topic)
    bus.publish(topic, "new")
    eventually(lambda: "new" in values and sorted(processed) == ["new", "waiting"])


def test_waiting_values_may_be_discarded_on_request(make_bus, topic):
    bus = make_bus()
    bus.publish(topic, "waiting")
    values = collect(bus, topic, discard_waiting=True)
    assert eventually(lambda: values) == ["waiting"]


@pytest.mark.parametrize("suffix", ["a#ephemeral", "*#ephemeral"])
def test_an_ephemeral_subject_needs_no_check(cluster, make_bus, topic, suffix):
    bus = make_bus()
    bus.publish(f"{topic}.durable", "kept")
    bus.publish(f"{topic}.a#ephemeral", "broadcast")
    values = collect(bus, f"{topic}.{suffix}")
    assert eventually(lambda: values) == ["broadcast"]
    assert drain(cluster.client(), f"{topic}.durable") == [b'"kept"']


def test_a_subject_that_is_created_later_is_joined(make_bus, topic):
    bus = make_bus()
    values = collect(bus, f"{topic}.*")
    bus.publish(f"{topic}.new", 1)
    assert eventually(lambda: values) == [1]


def test_a_node_that_cannot_be_checked_is_refused(cluster, make_bus, topic):
    with Relay(cluster.nsqds[0].tcp_address) as relay:
        bus = make_bus(cluster.client(nsqd=relay.address, nsqd_http="127.0.0.1:1"))
        with pytest.raises(BacklogError, match="cannot be checked"):
            collect(bus, topic)


def test_a_node_met_later_is_left_out_until_it_is_safe(make_cluster, make_bus, topic, caplog):
    cluster = make_cluster(nsqds=2, lookupds=0)
    if cluster.backend == "compose":
        pytest.skip("Docker still accepts connections on the port of the stopped nsqd")
    late = cluster.nsqds[1]
    direct(cluster, 1).publish(topic, '"waiting"')
    late.stop()
    values = collect(make_bus(direct(cluster)), topic)
    late.start()
    eventually(lambda: f"no durable channel on nsqd {late.tcp_address}" in caplog.text)
    assert drain(direct(cluster, 1), topic) == [b'"waiting"']
    eventually(lambda: len(late.admin.stats(topic).topic(topic).channels) == 2)
    direct(cluster, 1).publish(topic, '"new"')
    assert eventually(lambda: values) == ["new"]
    assert caplog.text.count("has no durable channel") == 1
