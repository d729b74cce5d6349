import json

import pytest

from simplensq import DeadLetterTopic, Reject
from tests.cli.program import both, lookupd
from tests.support import direct, drain, eventually, in_background, numbered, stored, totals
from tests.support.stubs import FakeNsqd

pytestmark = pytest.mark.one_backend

QUICK = "--idle-timeout=0.05"


def fill(cluster, topic, bodies):
    nsq = direct(cluster, 0)
    nsq.subscribe(topic, "c").close()
    nsq.publish_many(topic, bodies)


def between(source, destination):
    return [
        *(f"--nsqd={source.tcp_address}", f"--nsqd-http={source.http_address}"),
        *(f"--to-nsqd={destination.tcp_address}", f"--to-nsqd-http={destination.http_address}"),
    ]


def test_it_moves_everything_or_a_count(run, cluster, topic):
    bodies = [*numbered(3000), b"\xff\n\x00"]
    fill(cluster, topic, bodies)
    move = "move", topic, "c", "--to", f"{topic}.new", QUICK
    first = run(*move, "-n", 7, *both(cluster))
    assert first.out == b"moved: 7\n"
    assert f"no nsqd had topic '{topic}.new'" in first.err
    assert f"still in {topic}/c: 2994 waiting\n" in first.err
    assert run(*move, *both(cluster)) == (b"moved: 2994\n", "")
    assert sorted(drain(direct(cluster), f"{topic}.new")) == sorted(bodies)
    assert not +totals(cluster, topic)


def test_a_topic_keeps_its_name_in_another_cluster(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    fill(cluster, topic, numbered(5))
    run("move", topic, "c", "--to", topic, QUICK, *between(*cluster.nsqds))
    assert sorted(drain(direct(cluster, 1), topic)) == numbered(5)


def test_it_does_not_feed_a_topic_into_itself_without_end(run, make_cluster, topic):
    cluster = make_cluster()
    node, move = cluster.nsqds[0], ("move", topic, "c", "--to", topic)
    fill(cluster, topic, numbered(5))
    alias = [
        option.replace("--", "--to-").replace("127.0.0.1", "localhost") for option in both(cluster)
    ]
    assert "without end" in run(*move, *both(cluster), code=2).complaint
    assert "without end" in run(*move, *lookupd(cluster), *alias, code=2).complaint
    with FakeNsqd() as stranger:
        options = *both(cluster), f"--to-nsqd={node.tcp_address}", "--timeout=0.2"
        unchecked = run(*move, *options, f"--to-nsqd-http={stranger.address}", code=7)
    assert "cannot be checked" in unchecked.complaint
    assert stored(node, topic) == 5
    run(*move, "-n", 12, *both(cluster))
    assert (stored(node, topic), totals(cluster, topic)["depth"]) == (17, 5)


@pytest.mark.parametrize(("skew", "flags"), [(-3600, ["--mem-queue-size=0"]), (3600, [])])
def test_unwrap_replays_each_record_once_whatever_this_clock_says(
    run, make_cluster, topic, skew, flags
):
    cluster = make_cluster(lookupds=0, nsqd_flags=flags)
    wrong_clock = f"""
        import datetime
        class Wrong(datetime.datetime):
            @classmethod
            def now(cls, zone=None):
                return super().now(zone) + datetime.timedelta(seconds={skew})
        datetime.datetime = Wrong
    """
    nsq, dead, seen = direct(cluster), f"{topic}.dead", []
    lookalike = json.dumps({"version": 1, "topic": "t", "id": "7", "body": "text"}).encode()

    def reject(message):
        seen.append(message.body)
        raise Reject

    with nsq.subscribe(topic, "c", dead_letter=DeadLetterTopic(dead)) as messages:
        worker = in_background(messages.run, reject)
        nsq.publish_many(topic, [b"text", b"\xff"])
        nsq.publish(dead, lookalike)
        eventually(lambda: stored(cluster.nsqds[0], dead) == 3)
        output = run(
            "move", dead, "c", "--to", topic, "--unwrap", *both(cluster), before=wrong_clock
        )
        eventually(lambda: totals(cluster, dead)["depth"] == 3)
    worker.result(10)
    assert sorted(seen[2:]) == sorted([b"text", b"\xff", lookalike])
    assert output.out == b"moved: 3\n"
    assert "1 message(s) were not records" in output.err


def test_unwrap_with_no_destination_sends_each_record_to_its_own_topic(run, cluster, topic):
    nsq, dead, topics = direct(cluster), f"{topic}.dead", [f"{topic}.a", f"{topic}.b"]

    def make_dead_letters():
        with nsq.subscribe(topics, "c", limit=2, dead_letter=DeadLetterTopic(dead)) as messages:
            messages.run(lambda message: message.reject())

    for name in topics:
        nsq.publish(name, name)
    make_dead_letters()
    nsq.publish(dead, b"bare")
    output = run("move", dead, "c", "--unwrap", QUICK, *both(cluster))
    assert (output.out, "1 message(s) name no durable topic" in output.err) == (b"moved: 2\n", True)
    assert [totals(cluster, name)["depth"] for name in (*topics, dead)] == [1, 1, 1]

    make_dead_letters()
    output = run("move", dead, "c", "--unwrap", "--to", topic, QUICK, *both(cluster))
    assert "came from 2 topics" in output.err
    assert sorted(drain(nsq, topic)) == [b"bare", *map(str.encode, topics)]
    assert "give --to" in run("move", dead, "c", code=2).complaint


@pytest.mark.parametrize("flags", [[], ["--max-rdy-count=20"]])
def test_it_fails_if_messages_that_stay_hide_the_rest(run, make_cluster, topic, flags):
    cluster = make_cluster(nsqds=2, lookupds=0, nsqd_flags=flags)
    fill(cluster, topic, numbered(3000))
    output = run("move", topic, "c", "--unwrap", QUICK, *both(cluster), code=7)
    assert "3000 waiting" in output.err
    assert "others were not seen" in output.err
    assert "finish()" not in output.err


def test_messages_that_stay_do_not_time_out(run, make_cluster, topic):
    cluster = make_cluster(lookupds=0, nsqd_flags=["--msg-timeout=1s"])
    fill(cluster, topic, numbered(3))
    output = run("move", topic, "c", "--unwrap", "--idle-timeout=1.3", *both(cluster))
    assert output.err.splitlines() == [
        "simplensq: 3 message(s) name no durable topic, and stay; give --to",
        f"simplensq: still in {topic}/c: 3 waiting",
    ]


def test_it_fails_and_says_so_if_messages_are_out_of_its_reach(run, cluster, topic):
    nsq, move = direct(cluster), ("move", topic, "c", "--to=new", QUICK, *both(cluster))
    fill(cluster, topic, ["held"])
    with nsq.subscribe(topic, "c", limit=1) as messages:
        held = next(messages)
        assert "1 in flight to other consumers" in run(*move, code=7).err
        held.finish()
    cluster.nsqds[0].admin.pause_channel(topic, "c")
    nsq.publish(topic, "paused")
    assert "1 paused" in run(*move, code=7).err
    nsq.publish(topic, "deferred", delay=600)
    assert "1 deferred" in run(*move, "--idle-timeout=60", "--duration=0.1").err


def test_nothing_is_lost_if_the_destination_is_down(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2, lookupds=0)
    fill(cluster, topic, numbered(1000))
    cluster.nsqds[1].stop()
    output = run("move", topic, "c", "--to=new", "--timeout=0.5", *between(*cluster.nsqds), code=3)
    assert output.complaint.endswith("(0 moved)")
    assert sorted(drain(direct(cluster, 0), topic)) == sorted(numbered(1000))


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_only_confirmed_messages_are_finished(start, cluster, topic, end):
    fill(cluster, topic, numbered(100))
    with FakeNsqd(PUB=b"", MPUB=b"") as destination:  # It takes messages, and confirms none.
        options = *both(cluster), f"--to-nsqd={destination.address}", "--timeout=1"
        program = start("move", topic, "c", "--to=new", *options)
        eventually(lambda: any(b"PUB" in line for line in destination.commands))
        getattr(program, end)()
        program.wait(20)
    counts = totals(cluster, topic)
    assert program.returncode != 0
    assert counts["depth"] + counts["in_flight"] == 100


def test_a_message_that_is_refused_stays_and_the_others_go(run, make_cluster, topic):
    source, destination = make_cluster(lookupds=0), make_cluster(nsqd_flags=["--max-msg-size=10"])
    fill(source, topic, [*numbered(5), b"x" * 11])
    nodes = between(source.nsqds[0], destination.nsqds[0])
    assert "--max-msg-size" in run("move", topic, "c", "--to=new", *nodes, code=4).complaint
    left, moved = drain(direct(source), topic), drain(direct(destination), "new")
    assert sorted(left + moved) == [*numbered(5), b"x" * 11]


def test_another_cluster_does_not_get_the_secret(run, make_cluster, topic, tmp_path):
    source, destination = make_cluster(auth="s", lookupds=0), make_cluster(auth="s", lookupds=0)
    fill(source, topic, ["x"])
    move = "move", topic, "c", "--to=new", QUICK, *between(source.nsqds[0], destination.nsqds[0])
    refused = run(*move, env={"NSQ_AUTH_SECRET": "s"}, code=4)
    assert "it requires a secret; give --to-secret-file" in refused.complaint
    (secret := tmp_path / "secret").write_text("s\n")
    assert run(*move, "--to-secret-file", secret, env={"NSQ_AUTH_SECRET": "s"}).out == b"moved: 1\n"


@pytest.mark.parametrize("names", [("c#ephemeral", "--to=new"), ("c", "--to=new#ephemeral")])
def test_ephemeral_names_are_refused(run, names):
    assert "ephemeral" in run("move", "t", *names, code=2).complaint
