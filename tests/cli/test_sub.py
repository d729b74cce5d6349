import base64
import json
import os
import signal
import subprocess
import sys
from datetime import datetime

import pytest

from tests.cli.program import both, lookupd, read_until
from tests.support import direct, drain, eventually, needs_posix, numbered, totals

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs FIONREAD for a writer")


def test_a_count_takes_that_many_and_the_idle_timeout_the_rest(run, cluster, topic):
    bodies = [b"%b\x1b\xff" % body for body in numbered(3000)]
    cluster.client().publish_many(topic, bodies)
    first = run("sub", topic, "c", "-n", 1234, *both(cluster))
    assert (first.out.count(b"\n"), first.err) == (1234, "")
    rest = run("sub", topic, "c", "--idle-timeout=0.1", *both(cluster))
    assert sorted((first.out + rest.out).splitlines()) == sorted(bodies)
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["in_flight"] == 0


def test_json_loses_nothing(run, cluster, topic):
    cluster.client().publish_many(topic, ["é\n\x7f\x9b", bytes(range(256))])
    lines = run("sub", topic, "c", "-n2", "--json", *both(cluster)).out.decode("ascii").splitlines()
    assert all(map(str.isprintable, lines))
    text, binary = map(json.loads, lines)
    assert (text["body"], text["attempts"], text["topic"]) == ("é\n\x7f\x9b", 1, topic)
    assert base64.b64decode(binary["body_base64"]) == bytes(range(256))
    assert text["id"] != binary["id"]
    assert datetime.fromisoformat(text["timestamp"]).tzinfo


@needs_posix("signals between processes")
def test_a_message_is_printed_at_once_and_ctrl_c_ends_cleanly(start, cluster, topic):
    program = start("sub", topic, "c", *both(cluster))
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
        program = start("sub", topic, "c", *both(cluster), **options)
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
        output = run("sub", topic, "c", *both(cluster), stdout=pipe, code=141)
    assert output.complaint.endswith("closed the pipe (0 written and finished)")
    assert totals(cluster, topic)["depth"] == 10


@needs_linux
@pytest.mark.parametrize("reader", ["read line; sleep 0.2", "head -n 10"])
def test_what_a_reader_leaves_in_the_pipe_stays_in_the_channel(start, cluster, topic, reader):
    cluster.client().publish_many(topic, numbered(1000))
    taken = 10 if "head" in reader else 1
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(reader, shell=True, **pipes) as process:
        program = start("sub", topic, "c", "-n", taken + 1, *both(cluster), stdout=process.stdin)
    assert program.finish(141).complaint.endswith(f"({taken} written and finished)")
    assert sorted(drain(cluster.client(), topic), key=int) == numbered(1000)[taken:]


def _block(start, cluster, topic, *options):
    """Return a program whose quick reader has stopped, with every body and what was read."""
    bodies, read = numbered(1500, size=5000), b""
    cluster.client().publish_many(topic, bodies)
    program = start("sub", topic, "c", *options, *both(cluster))
    while read.count(b"\n") < 1000:
        read += program.stdout.read(65536)
    # It holds only what is in the pipe, which is less than a batch.
    eventually(lambda: (now := totals(cluster, topic))["requeue_count"] and now["in_flight"] < 16)
    return program, bodies, read


@needs_linux
def test_a_blocked_pipe_holds_little_back_and_sigterm_ends_it(start, cluster, topic):
    program, bodies, read = _block(start, cluster, topic)
    program.terminate()
    assert program.wait(15) == 0
    taken = read.split(b"\n")[:-1]
    assert sorted(taken + drain(cluster.client(), topic)) == sorted(bodies)


@needs_linux
def test_a_reader_that_comes_back_gets_the_whole_count(start, cluster, topic):
    program, bodies, read = _block(start, cluster, topic, "-n", 1500)
    assert sorted((read + program.finish().out).splitlines()) == sorted(bodies)


def test_lines_in_a_file_are_finished_only_once_they_are_synced(run, cluster, topic, tmp_path):
    fails_once = """
        import os
        def fail(fd):
            os.fsync = lambda fd: None
            raise OSError(5, "Input/output error")
        os.fsync = fail
    """
    cluster.client().publish_many(topic, numbered(10))
    command = "sub", topic, "c", "-n10", *both(cluster)
    with open(tmp_path / "out", "ab") as file:
        output = run(*command, stdout=file, before=fails_once, code=6)
        assert output.complaint.endswith("Input/output error (0 written and finished)")
        assert totals(cluster, topic)["depth"] == 10
        run(*command, stdout=file)
    assert sorted((tmp_path / "out").read_bytes().split()[-10:]) == numbered(10)


def test_the_duration_ends_it_and_a_new_channel_is_mentioned(run, cluster, topic):
    drain(cluster.client(), topic, "billing", limit=0)
    command = "sub", topic, "biling", "--duration=0.1", *both(cluster)
    cluster.client().publish(topic, "x")
    assert "creating channel 'biling' beside billing" in run(*command).complaint
    assert not run(*command).err


def test_a_terminal_gets_control_characters_escaped(run, cluster, topic, terminal):
    cluster.client().publish(topic, "é\x1b[2J\r\n\x9b\u202e".encode() + b"\xff")
    run("sub", topic, "c", "-n1", *both(cluster), stdout=terminal.device)
    assert read_until(terminal, b"\n").decode() == r"é\x1b[2J\r\n\x9b\u202e\xff" + "\r\n"


def test_a_node_that_is_down_is_named_once_the_others_are_drained(run, make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    direct(cluster, 0).publish_many(topic, numbered(5))
    cluster.nsqds[1].stop()
    output = run("sub", topic, "c", "--idle-timeout=0.1", *both(cluster), code=3)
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
