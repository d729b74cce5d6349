import pytest

from tests.cli.program import TERMINATED, both, lookupd, read_until, tcp
from tests.support import direct, eventually


def channels(node, topic):
    stats = node.admin.stats(topic).topic(topic)
    return stats.channels if stats else ()


def is_watched(node, topic):
    return any(c.name.endswith("#ephemeral") and c.clients for c in channels(node, topic))


def add_channel(node, topic):
    node.admin.create_topic(topic)
    node.admin.create_channel(topic, "c")


def test_it_takes_nothing_from_the_consumers(start, make_cluster, topic):
    cluster = make_cluster()
    (node,) = cluster.nsqds
    add_channel(node, topic)
    program = start("tail", topic, "-n2", *lookupd(cluster))
    eventually(lambda: is_watched(node, topic))
    cluster.client().publish_many(topic, ["a", "b"])
    assert program.finish() == (b"a\nb\n", "")
    eventually(lambda: [(c.name, c.depth) for c in channels(node, topic)] == [("c", 2)])


def test_it_refuses_to_destroy_a_backlog_unless_forced(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    safe, unsafe = cluster.nsqds
    direct(cluster, 1).publish(topic, "backlog")  # First, or a lookupd would pass the channel on.
    add_channel(safe, topic)
    complaint = run("tail", topic, *both(cluster), code=7).complaint
    assert f"no durable channel on nsqd {unsafe.tcp_address}," in complaint
    assert unsafe.admin.stats(topic).topic(topic).depth == 1
    assert run("tail", topic, "-n1", "--force", *both(cluster)).out == b"backlog\n"


def test_it_refuses_a_node_that_it_cannot_check(run, cluster, topic):
    (node,) = cluster.nsqds
    output = run("tail", topic, *tcp(cluster), "--nsqd-http", node.tcp_address, code=7)
    assert "--force" in output.complaint
    assert node.admin.stats(topic).topic(topic) is None


def test_it_joins_each_node_only_while_that_is_safe(start, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    first, second = cluster.nsqds
    program = start("tail", topic, *both(cluster))
    read_until(program.stderr, b"waiting until")

    direct(cluster, 1).publish(topic, "backlog")
    add_channel(first, topic)
    read_until(program.stderr, f"no durable channel on nsqd {second.tcp_address}".encode())
    eventually(lambda: is_watched(first, topic))
    assert second.admin.stats(topic).topic(topic).depth == 1

    # Being dropped from a deleted topic must not make tail create it again.
    first.admin.delete_topic(topic)
    add_channel(second, topic)
    eventually(lambda: is_watched(second, topic))
    direct(cluster, 1).publish(topic, "news")
    read_until(program.stdout, b"news\n")
    assert first.admin.stats(topic).topic(topic) is None

    second.admin.delete_channel(topic, "c")
    eventually(lambda: not channels(second, topic))
    program.terminate()
    program.finish(TERMINATED)


@pytest.mark.one_backend
def test_it_leaves_an_unsafe_node_although_its_output_is_blocked(start, cluster, topic):
    (node,) = cluster.nsqds
    add_channel(node, topic)
    program = start("tail", topic, "--nsqd-http", node.http_address)
    eventually(lambda: is_watched(node, topic))
    cluster.client().publish(topic, bytes(500_000))
    read_until(program.stdout, b"\0")
    node.admin.delete_channel(topic, "c")
    eventually(lambda: not channels(node, topic))


@pytest.mark.parametrize("end", ["--idle-timeout=0.1", "--duration=0.1"])
def test_it_ends_in_time_with_or_without_the_topic(run, make_cluster, topic, end):
    cluster = make_cluster(nsqds=2, lookupds=0)
    assert "waiting until" in run("tail", topic, end, *both(cluster)).complaint
    add_channel(cluster.nsqds[0], topic)
    assert run("tail", topic, end, *both(cluster)) == (b"", "")
    assert not channels(cluster.nsqds[1], topic)
