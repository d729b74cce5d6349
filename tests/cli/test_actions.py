from tests.cli.program import both, lookupd, read_until
from tests.support import channels, eventually, numbered, totals


def test_the_life_of_a_channel_and_its_topic_on_every_node(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    registry = cluster.lookupds[0].admin

    def do(*args):
        assert run(*args, *lookupd(cluster)) == (b"", "")

    do("channel", "create", topic, "c")
    assert registry.channels(topic) == ["c"]
    do("channel", "pause", topic, "c")
    assert [channel.paused for channel in channels(cluster, topic)] == [True, True]
    cluster.client().publish_many(topic, numbered(10))
    eventually(lambda: totals(cluster, topic)["depth"] == 10)
    do("channel", "empty", topic, "c", "--yes")
    assert totals(cluster, topic)["depth"] == 0
    do("topic", "delete", topic, "--yes")
    assert topic not in registry.topics()
    assert not any(node.admin.stats().topic(topic) for node in cluster.nsqds)


def test_a_dead_node_is_named_and_the_others_are_still_served(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    dead, alive = cluster.nsqds
    dead.stop()
    complaint = run("topic", "create", topic, *both(cluster), code=3).complaint
    assert dead.http_address in complaint
    assert complaint.endswith("(done on 1 nsqd)")
    assert alive.admin.stats().topic(topic)


def test_a_name_that_no_node_has_is_refused(run, cluster, topic):
    assert "no nsqd has" in run("topic", "unpause", topic, *both(cluster), code=4).complaint


def test_destruction_needs_a_yes(run, start, cluster, topic, terminal):
    admin, command = cluster.nsqds[0].admin, ["topic", "delete", topic, *both(cluster)]
    admin.create_topic(topic)
    assert "--yes" in run(*command, input=b"y\n", code=2).complaint
    for keys, code in (b"\n", 7), (b"y\n", 0):
        assert admin.stats().topic(topic)
        program = start(*command, stdin=terminal.device, stderr=terminal.device)
        read_until(terminal, b"[y/N]")
        terminal.type(keys)
        program.finish(code)
    assert admin.stats().topic(topic) is None
