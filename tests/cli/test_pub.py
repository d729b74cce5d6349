import signal

from tests.cli.program import lookupd, read_until, tcp
from tests.support import drain, eventually, needs_posix, numbered, stored, totals


def test_arguments_mix_with_options_and_success_is_silent(run, cluster, topic):
    assert run("pub", topic, "é", *tcp(cluster), "two\nlines", "--", "--three") == (b"", "")
    assert drain(cluster.client(), topic, limit=3) == ["é".encode(), b"two\nlines", b"--three"]


def test_a_file_goes_to_the_nodes_that_lookupd_lists(run, make_cluster, topic, tmp_path):
    cluster, bodies = make_cluster(nsqds=2), numbered(3000, size=500)
    (tmp_path / "in").write_text("\r\n\r\n".join(map(bytes.decode, bodies)), "utf-16", newline="")
    run("pub", topic, "--file", tmp_path / "in", "--encoding=utf-16", *lookupd(cluster))
    assert sum(stored(node, topic) for node in cluster.nsqds) == 3000
    assert sorted(drain(cluster.client(), topic, limit=3000)) == sorted(bodies)


def test_whole_sends_the_bytes_as_they_are(run, cluster, topic):
    body = b"\xef\xbb\xbf" + bytes(range(256)) + b"\r\n"
    run("pub", topic, "--whole", *tcp(cluster), input=body)
    assert drain(cluster.client(), topic, limit=1) == [body]


def test_delay(run, cluster, topic):
    with cluster.client().subscribe(topic, "c"):
        run("pub", topic, "a", "b", "--delay=600", *tcp(cluster))
        eventually(lambda: totals(cluster, topic)["deferred"] == 2)


@needs_posix("signals between processes")
def test_a_line_goes_out_while_the_input_stays_open(start, cluster, topic):
    program = start("pub", topic, *tcp(cluster))
    program.stdin.write(b"one\nhalf of tw")
    eventually(lambda: stored(cluster.nsqds[0], topic) == 1)
    program.terminate()
    program.wait(15)
    assert program.finish(128 + signal.SIGTERM).complaint.endswith("SIGTERM (1 confirmed)")


def test_bad_input_names_the_line_and_the_count(run, cluster, topic):
    output = run("pub", topic, *tcp(cluster), input=b"a\n\nb\ncaf\xe9\nd\n", code=5)
    assert all(part in output.complaint for part in ("line 4", "--encoding", "(2 confirmed)"))
    assert stored(cluster.nsqds[0], topic) == 2


def test_a_line_that_nsqd_refuses_is_named(run, make_cluster, topic):
    cluster = make_cluster(lookupds=0, nsqd_flags=["--max-msg-size=10"])
    output = run("pub", topic, *tcp(cluster), input=b"a\n\nmuch too long\nb\n", code=4)
    assert "E_BAD_MESSAGE" in output.complaint
    assert output.complaint.endswith("(2 confirmed; the first unconfirmed is line 3)")


def test_an_outage_reports_what_was_confirmed_before_it(start, cluster, topic):
    program = start("pub", topic, "--timeout=1", *tcp(cluster))
    program.stdin.write(b"a\nb\n")
    eventually(lambda: stored(cluster.nsqds[0], topic) == 2)
    cluster.nsqds[0].stop()
    complaint = program.finish(3, b"c\n").complaint
    assert cluster.nsqds[0].tcp_address in complaint
    assert complaint.endswith("(2 confirmed; the first unconfirmed is line 3)")


def test_long_work_shows_a_bar_on_a_terminal(start, cluster, topic, terminal):
    program = start("pub", topic, *tcp(cluster), stderr=terminal.device)
    eventually(lambda: program.stdin.write(b"x\n") and terminal.has_output())
    read_until(terminal, b"B/s")
    program.finish()


def test_publishing_once_imports_nothing_slow(run, cluster, topic):
    output = run("pub", topic, "hi", *tcp(cluster), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in output.err.splitlines()}
    assert "argparse" in imported
    assert not imported & {"http.client", "ssl", "tqdm", "snappy", "asyncio"}
