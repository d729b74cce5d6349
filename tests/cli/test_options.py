import os

import pytest

from tests.cli.program import tcp
from tests.support import stored
from tests.support.stubs import FakeLookupd, FakeNsqd, frame

SECRET = "open sesame"


@pytest.fixture
def nsqd(monkeypatch):
    with FakeNsqd(PUB=frame(b"E_PUB_ODD \x1b[2J\nsecond line", kind=1)) as server:
        monkeypatch.setenv("NSQD_TCP_ADDRESSES", server.address)
        yield server


def test_help_has_an_example_of_each_command(run):
    overview = run("--help").out.decode()
    for command in (
        "pub",
        "sub",
        "run",
        "tail",
        "peek",
        "move",
        "stats",
        "topic",
        "channel",
        "serve",
    ):
        assert f"\n  simplensq {command}" in overview
        assert f"\n  simplensq {command}" in run(command, "--help").out.decode()


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        ([], 2, "begin with a command"),
        (["pub", "no spaces"], 2, "not a valid name"),
        (["pub", "t", "x", "--whole"], 2, "do not go with a BODY"),
        (["pub", "t", "--encoding=hex"], 2, "not a text encoding"),
        (["pub", "t", "x", "--nsqd=4150"], 2, "bad address"),
        (["pub", "t", "x", "--nsqd='127.0.0.1:4150'"], 2, "remove the quotes or brackets"),
        (["pub", "t", "x", "--nsqd=[127.0.0.1:4150, 127.0.0.2:4150]"], 2, "remove the quotes"),
        (["pub", "t", "x", '--lookupd="http://[::1]:4161"'], 2, "remove the quotes"),
        (["pub", "t", "x", "--nsqd=[::1]:port"], 2, "its port must be a number"),
        (["pub", "t", "x", "--timeout=0"], 2, "--timeout"),
        (["run", "t", "c", "--", "no-such-program"], 2, "cannot find 'no-such-program'"),
        (["run", "t", "c", "grep", "-v", "x"], 2, "put -- before it"),
        (["run", "t", "c", "--max-attempts=2", "--", "x"], 2, "needs --dead-letter"),
        (["run", "t", "c", "--max-attempts=65536", "--", "x"], 2, "--max-attempts: it must be"),
        (["run", "t", "c", "--rate=0", "--", "x"], 2, "--rate: it must be"),
        (["pub", "t", "x", "--secret", SECRET], 2, "no option --secret"),
        (["pub", "t", "x", "--secret-file", SECRET], 2, "cannot read --secret-file"),
        (["pub", "t", "x", "--tls-ca", __file__], 2, "cannot load --tls-ca"),
        (["pub", "t", "--spool", "--", "x"], 2, "--spool: expected one argument"),
        (["pub", "t", "x", "--spool-limit=0"], 2, "--spool-limit"),
        (["stats", "--nsqd=127.0.0.1:1", "--nsqd-http=[::1]:2,[::1]:3"], 2, "one --nsqd-http for"),
        (["sub", "t", "c", "--idle-timeout=nan"], 2, "--idle-timeout"),
        (["pub", "t", "--file=missing"], 5, "cannot read missing"),
        (["pub", "t", "--whole", "--max-size=3", "--file", __file__], 5, "over 3 bytes"),
    ],
)
def test_a_mistake_is_one_line_and_reaches_no_server(run, nsqd, args, code, cause):
    complaint = run(*args, code=code).complaint
    assert cause in complaint
    assert SECRET not in complaint
    assert not nsqd.accepted


@pytest.mark.parametrize("args", [["--help"], ["sub", "--help"], ["spool", "status", "x.db"]])
def test_a_closed_pipe_is_no_traceback(run, args):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert "Error" not in run(*args, stdout=pipe, code=141).err


def test_the_environment_names_the_server_and_its_errors_are_escaped(run, nsqd):
    complaint = run("pub", "t", "x", code=4).complaint
    assert "E_PUB_ODD" in complaint
    assert complaint.isprintable()


def test_tls_compression_and_the_secret(run, make_cluster, topic, tmp_path):
    flags = ["--tls-client-auth-policy=require-verify"]
    cluster = make_cluster(lookupds=0, tls=True, auth=SECRET, nsqd_flags=flags)
    command = ["pub", topic, "x", "--compression=deflate", *tcp(cluster)]
    assert "--tls-ca" in run(*command, "--tls", code=4).complaint

    command += ["--tls-ca", cluster.ca_file, "--tls-cert", cluster.client_cert_file]
    command += ["--tls-key", cluster.client_key_file]
    wrong = {"NSQ_AUTH_SECRET": "hunter2"}
    assert "hunter2" not in run(*command, "--verbose", env=wrong, code=4).err
    (tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    run(*command, "--secret-file", tmp_path / "secret", env=wrong)
    assert stored(cluster.nsqds[0], topic) == 1


@pytest.mark.parametrize("is_its_own", [True, False])
def test_the_next_port_is_used_only_if_it_belongs_to_that_nsqd(run, is_its_own):
    with FakeLookupd({}) as http:
        port = http.port - 1  # Nothing is sent to it.
        http.body = {"version": "1.3.0", "tcp_port": port if is_its_own else 1, "topics": []}
        output = run("stats", f"--nsqd=127.0.0.1:{port}", code=0 if is_its_own else 3)
    assert is_its_own or "--nsqd-http" in output.complaint
