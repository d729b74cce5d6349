import json

from simplensq._cli.commands.stats import Report
from simplensq._http.records import add_up
from simplensq.admin import ChannelStats, ClusterStats, NodeStatus, Stats, TopicStats
from tests.cli.program import both, lookupd, read_until
from tests.support import direct, eventually, numbered, totals
from tests.support.stubs import FakeLookupd


def test_every_node_counts_once_and_a_dead_one_is_named(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    for index, node in enumerate(cluster.nsqds):
        direct(cluster, index).publish_many(topic, numbered(3 + index))
        node.admin.create_channel(topic, "c")
    eventually(lambda: totals(cluster, topic)["depth"] == 7)
    cluster.nsqds[0].admin.pause_channel(topic, "c")

    table = run("stats", topic, *lookupd(cluster), *both(cluster)).out.decode()
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "TOPIC CHANNEL DEPTH IN-FLIGHT DEFERRED CLIENTS MESSAGES PAUSED REQUEUED TIMED-OUT",
        f"{topic} - 0 - - - 7 - - -",
        f"{topic} c 7 0 0 0 7 1/2 0 0",
        "",
        "NSQD HEALTH",
        *(f"{node.tcp_address} OK" for node in cluster.nsqds),
    ]

    cluster.nsqds[0].stop()
    output = run("stats", topic, "--json", *both(cluster), code=3)
    report = json.loads(output.out)
    assert (report["complete"], report["topics"][0]["channels"][0]["depth"]) == (False, 4)
    assert cluster.nsqds[0].http_address in output.complaint


def test_clients_shows_who_holds_the_messages(run, cluster, topic):
    nsq = direct(cluster, client_id="slow\x1b[2J")
    nsq.publish_many(topic, numbered(3))
    first, second, _ = nsq.subscribe(topic, "c", limit=3)
    first.finish()
    second.requeue(delay=600)
    eventually(lambda: totals(cluster, topic)["in_flight"] == 1)

    *_, header, row = run("stats", topic, "--clients", *both(cluster)).out.decode().splitlines()
    shown = dict(zip(header.split(), row.split(), strict=True))
    assert (shown["CLIENT"], shown["NSQD"]) == (r"slow\x1b[2J", cluster.nsqds[0].tcp_address)
    assert [shown[name] for name in ("IN-FLIGHT", "MESSAGES", "FINISHED", "REQUEUED")] == [*"1311"]
    (client,) = json.loads(run("stats", topic, "--clients", "--json", *both(cluster)).out)[
        "clients"
    ]
    assert (client["channel"], client["in_flight"]) == ("c", 1)


def test_watch_redraws_a_terminal_with_rates(start, cluster, topic, terminal):
    cluster.client().publish(topic, "x")
    program = start("stats", "--watch", "--interval=0.05", *both(cluster), stdout=terminal.device)
    screen = read_until(terminal, b" 0.0 ")
    assert screen.startswith(b"\x1b[H")
    assert b"IN/S" in screen
    program.terminate()
    assert program.finish().err == ""


def test_names_from_a_server_are_escaped(run):
    answer = {"version": "1.3.0", "tcp_port": 1, "topics": [{"topic_name": "a\x1b[2J"}]}
    with FakeLookupd(answer) as server:
        assert rb"a\x1b[2J" in run("stats", "--nsqd-http", server.address).out


def test_rates_ignore_a_node_that_appears_or_restarts():
    def reading(messages, depth):
        channel = ChannelStats("c", depth, 0, 0, 0, messages, 0, 0, False, ())
        return Stats("", "", 0, (TopicStats("t", 0, 0, messages, 0, False, (channel,)),), ())

    def report(nodes, at):
        statuses = tuple(NodeStatus(name, stats, None) for name, stats in nodes.items())
        return Report(ClusterStats(add_up(nodes.values()), statuses, ()), at)

    earlier = report({"steady": reading(100, 50), "restarted": reading(900, 0)}, at=10)
    nodes = {"steady": reading(120, 10), "restarted": reading(1, 0), "new": reading(900, 0)}
    (channel,) = report(nodes, at=12).topics(earlier)[0]["channels"]
    assert (channel["in_rate"], channel["out_rate"]) == (10, 30)
