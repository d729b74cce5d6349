import json

from tests.cli.program import tcp
from tests.support import drain


def test_runs_during_an_outage_are_sent_by_the_next_run(run, cluster, topic, tmp_path):
    path = tmp_path / "spool.db"
    pub = ["pub", topic, "--spool", path, *tcp(cluster)]
    cluster.nsqds[0].stop()
    assert "keeping messages" in run(*pub, "one", "--timeout=0.05").complaint
    run(*pub, "--timeout=0.05", input=b"two\n \t\nthree\n")
    assert json.loads(run("spool", "status", path, "--json").out)["waiting"] == 3
    flush = run("spool", "flush", path, "--timeout=0.05", *tcp(cluster), code=3)
    assert "0 sent, 3 waiting" in flush.complaint
    assert "--spool-limit" in run(*pub, "x", "--timeout=0.05", "--spool-limit=9", code=6).complaint
    cluster.nsqds[0].start()
    assert run(*pub, "four") == (b"", "")
    assert sorted(drain(cluster.client(), topic)) == [b"four", b"one", b"three", b"two"]
    assert run("spool", "flush", path, *tcp(cluster)).out.splitlines() == [b"sent: 0"]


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
