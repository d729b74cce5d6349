import base64
import json
import os
import select
import shutil
import sys

import pytest

from tests.cli.program import tcp
from tests.producer.test_spool import FORMAT_1
from tests.support import drain


def test_runs_during_an_outage_are_sent_by_the_next_run(run, cluster, topic, tmp_path):
    path = tmp_path / "spool_limit.db"  # An error quotes this name as it is.
    pub = ["pub", topic, "--spool", path, *tcp(cluster)]
    cluster.nsqds[0].stop()
    assert "keeping messages" in run(*pub, "one", "--timeout=0.05").complaint
    run(*pub, "--timeout=0.05", input=b"two\n \t\nthree\n")
    assert json.loads(run("spool", "status", path, "--json").out)["waiting"] == 3
    flush = run("spool", "flush", path, "--timeout=0.05", *tcp(cluster), code=3)
    assert "0 sent, 3 waiting" in flush.complaint
    full = run(*pub, "x", "--timeout=0.05", "--spool-limit=9", code=6).complaint
    assert "spool_limit.db: it is full; raise --spool-limit" in full
    cluster.nsqds[0].start()
    assert run(*pub, "four") == (b"", "")
    assert sorted(drain(cluster.client(), topic)) == [b"four", b"one", b"three", b"two"]
    assert run("spool", "flush", path, *tcp(cluster)).out.splitlines() == [b"sent: 0"]


def test_refused_messages_are_printed_and_discarded(run, make_cluster, topic, tmp_path):
    path, bodies = tmp_path / "spool.db", [b"x" * 200, b"fine", b"\xff" * 200]
    cluster = make_cluster(lookupds=0, nsqd_flags=["--max-msg-size=100"])
    cluster.nsqds[0].stop()
    with cluster.client(spool=path, timeout=0.02) as nsq:
        nsq.publish_many(topic, bodies)
    cluster.nsqds[0].start()
    assert "2 message(s) were refused" in run("spool", "flush", path, *tcp(cluster), code=4).err
    cluster.nsqds[0].stop()
    full = ["pub", topic, "x", "--spool", path, "--spool-limit=400", "--timeout=0.05"]
    assert "2 of its 2 messages that were refused" in run(*full, *tcp(cluster), code=6).complaint
    for flags in [], ["--discard"]:
        text, binary = map(json.loads, run("spool", "refused", path, *flags).out.splitlines())
        assert (text["topic"], text["body"], "too big" in text["reason"]) == (
            topic,
            "x" * 200,
            True,
        )
        assert base64.b64decode(binary["body_base64"]) == bodies[2]
    assert run("spool", "refused", path).out == b""


def test_refused_messages_that_could_not_be_printed_are_not_discarded(start, run, tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path)
    reading, writing = os.pipe()
    os.close(reading)
    start("spool", "refused", path, "--discard", stdout=writing).finish(code=141)
    os.close(writing)
    assert json.loads(run("spool", "status", path, "--json").out)["refused"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it needs FIONREAD for a writer")
def test_refused_messages_that_are_left_in_a_pipe_are_not_discarded(start, run, tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path)
    reading, writing = os.pipe()
    program = start("spool", "refused", path, "--discard", stdout=writing)
    os.close(writing)
    assert select.select([reading], [], [], 15)[0]
    os.close(reading)
    program.finish(code=141)
    assert json.loads(run("spool", "status", path, "--json").out)["refused"] == 1


def test_a_foreign_file_is_refused(run, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    assert "not a simplensq spool" in run("spool", "status", tmp_path / "notes", code=6).complaint


def test_a_path_may_start_with_a_tilde_and_a_missing_file_is_reported(run, cluster, tmp_path):
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    assert "there is no" in run("spool", "status", "~/spool.db", env=home).complaint
    cluster.nsqds[0].stop()
    run("pub", "t", "x", "--spool=~/spool.db", "--timeout=0.05", *tcp(cluster), env=home)
    cluster.nsqds[0].start()
    output = run("spool", "status", tmp_path / "spool.db", "--json")
    assert (json.loads(output.out)["waiting"], output.err) == (1, "")
