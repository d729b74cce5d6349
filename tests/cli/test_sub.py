import base64
import json
import os
import signal
from datetime import datetime

import pytest

from tests.cli.program import both, lookupd, read_until, tcp
from tests.support import direct, drain, eventually, needs_posix, numbered, totals


def test_a_count_takes_that_many_and_the_idle_timeout_the_rest(run, cluster, topic):
    bodies = [b"%b\x1b\xff" % body for body in numbered(3000)]
    cluster.client().publish_many(topic, bodies)
    first = run("sub", topic, "c", "-n", 1234, *tcp(cluster))
    assert (first.out.count(b"\n"), first.err) == (1234, "")
    rest = run("sub", topic, "c", "--idle-timeout=0.1", *tcp(cluster))
    assert sorted((first.out + rest.out).splitlines()) == sorted(bodies)
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["in_flight"] == 0


def test_json_loses_nothing(run, cluster, topic):
    cluster.client().publish_many(topic, ["é\n\x7f\x9b", bytes(range(256))])
    lines = run("sub", topic, "c", "-n2", "--json", *tcp(cluster)).out.decode("ascii").splitlines()
    assert all(map(str.isprintable, lines))
    text, binary = map(json.loads, lines)
    assert (text["body"], text["attempts"], text["topic"]) == ("é\n\x7f\x9b", 1, topic)
    assert base64.b64decode(binary["body_base64"]) == bytes(range(256))
    assert text["id"] != binary["id"]
    assert datetime.fromisoformat(text["timestamp"]).tzinfo


@needs_posix("signals between processes")
def test_a_message_is_printed_at_once_and_ctrl_c_ends_cleanly(start, cluster, topic):
    program = start("sub", topic, "c", *tcp(cluster))
    cluster.client().publish(topic, "hello")
    read_until(program.stdout, b"hello\n")
    program.send_signal(signal.SIGINT)
    assert program.finish() == (b"", "")
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["in_flight"] == 0


def test_a_full_disk_keeps_what_was_not_wholly_written(start, cluster, topic, tmp_path):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("cannot limit the file size of another process here")
    bodies = numbered(100, size=99)
    with open(tmp_path / "out", "ab") as file:
        options = {"stdout": file, "env": {"PYTHONDONTWRITEBYTECODE": "1"}}
        program = start("sub", topic, "c", *tcp(cluster), **options)
    resource.prlimit(program.pid, resource.RLIMIT_FSIZE, (4250, 4250))
    cluster.client().publish_many(topic, bodies)
    assert program.finish(6).complaint.endswith("(42 written and finished)")
    written = (tmp_path / "out").read_bytes().splitlines()
    assert sorted(written + drain(cluster.client(), topic)) == sorted(bodies)


def test_a_closed_pipe_loses_nothing(run, cluster, topic):
    cluster.client().publish_many(topic, numbered(10))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        output = run("sub", topic, "c", *tcp(cluster), stdout=pipe, code=141)
    assert output.complaint.endswith("closed the pipe (0 written and finished)")
    assert totals(cluster, topic)["depth"] == 10


def _block(start, cluster, topic, *options):
    """Return a program that has filled its pipe, and requeued all but one message."""
    bodies = numbered(1500, size=1000)
    cluster.client().publish_many(topic, bodies)
    program = start("sub", topic, "c", *options, *tcp(cluster))
    eventually(lambda: (now := totals(cluster, topic))["requeue_count"] and now["in_flight"] == 1)
    return program, bodies


@needs_posix("select() on a pipe")
def test_a_blocked_pipe_holds_nothing_back_and_sigterm_ends_it(start, cluster, topic):
    program, bodies = _block(start, cluster, topic)
    program.terminate()
    program.wait(15)
    written = program.finish().out.splitlines()
    assert sorted(written + drain(cluster.client(), topic)) == sorted(bodies)


@needs_posix("select() on a pipe")
def test_a_reader_that_comes_back_gets_the_whole_count(start, cluster, topic):
    program, bodies = _block(start, cluster, topic, "-n", 1500)
    assert sorted(program.finish().out.splitlines()) == sorted(bodies)


def test_a_terminal_gets_control_characters_escaped(run, cluster, topic, terminal):
    cluster.client().publish(topic, "é\x1b[2J\r\n\x9b\u202e".encode() + b"\xff")
    run("sub", topic, "c", "-n1", *tcp(cluster), stdout=terminal.device)
    assert read_until(terminal, b"\n").decode() == r"é\x1b[2J\r\n\x9b\u202e\xff" + "\r\n"


def test_a_node_that_is_down_is_named_once_the_others_are_drained(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster, 0).publish_many(topic, numbered(5))
    cluster.nsqds[1].stop()
    output = run("sub", topic, "c", "--idle-timeout=0.1", *tcp(cluster), code=3)
    assert output.out.split() == numbered(5)
    assert cluster.nsqds[1].tcp_address in output.complaint


def test_a_mistyped_topic_is_mentioned(run, make_cluster, topic):
    output = run("sub", topic, "c", "--idle-timeout=0.1", *lookupd(make_cluster()))
    assert f"no nsqd has had the topic {topic}" in output.complaint


def test_a_mistyped_topic_is_mentioned_without_lookupd_and_a_drained_one_is_not(
    run, cluster, topic
):
    node = cluster.nsqds[0]
    command = "sub", topic, "c", "--idle-timeout=0.1", "--nsqd", node.tcp_address
    command += "--nsqd-http", node.http_address
    assert f"no nsqd has had a message for {topic}" in run(*command).complaint
    direct(cluster).publish(topic, b"one")
    assert run(*command).out == b"one\n"
    assert not run(*command).err


def test_an_ephemeral_channel_does_not_destroy_a_backlog_unless_forced(run, cluster, topic):
    cluster.client().publish_many(topic, numbered(10))
    arguments = "sub", topic, "c#ephemeral", "-n10", *both(cluster)
    assert "--force" in run(*arguments, code=7).complaint
    assert run(*arguments, "--force").out.split() == numbered(10)
