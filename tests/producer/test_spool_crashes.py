"""The spool when an operation fails, its process dies, or the power may go at any moment."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import pytest

from simplensq import Client
from tests.model.nsqd import unpack_mpub
from tests.producer.spool_life import NO_FAULT
from tests.support import direct, drain, needs_posix, numbered, output_of, python
from tests.support.server import Server
from tests.support.stubs import frame

SHARES = 3


def storing(stored, error_for):
    """Return an nsqd that counts bodies by topic, unless `error_for` one of them gives an error."""

    def serve(sock):
        with sock.makefile("rb") as stream:
            stream.read(4)
            while words := stream.readline().split():
                if words[0] == b"NOP":
                    continue
                data = stream.read(int.from_bytes(stream.read(4), "big"))
                if words[0] != b"IDENTIFY":
                    bodies = unpack_mpub(data) if words[0] == b"MPUB" else [data]
                    if error := next(filter(None, map(error_for, bodies)), None):
                        sock.sendall(frame(error, 1))
                        stream.read()
                        return
                    stored[words[1].decode()].update(bodies)
                sock.sendall(frame(b"OK"))

    return Server(serve)


@needs_posix("fork")
@pytest.mark.parametrize("first", range(1, SHARES + 1))
@pytest.mark.parametrize("fault", ["fail", "die"])
def test_whichever_operation_goes_wrong_every_accepted_message_arrives(
    tmp_path, nowhere, fault, first
):
    stored = defaultdict(Counter)
    flaky = storing(stored, lambda body: not body.startswith(b"early") and b"E_PUB_FAILED disk")
    sound = storing(stored, lambda body: body == b"bad" and b"E_BAD_MESSAGE no")
    with flaky, sound:
        arguments = [fault, first, SHARES, tmp_path, nowhere, flaky.address, sound.address]
        command = [sys.executable, "-m", "tests.producer.spool_life", *map(str, arguments)]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=300)
        lives = list(map(json.loads, output.splitlines()))
        assert lives[-1][1] == NO_FAULT
        assert len(lives) > 50 // SHARES
        assert set(stored[str(lives[-1][0])].values()) == {1}
        for number, _ in lives:
            path = tmp_path / f"{number}.db"
            accepted = set(Path(f"{path}.accepted").read_bytes().splitlines())
            with Client(sound.address, spool=path) as nsq:
                nsq.spool.flush()
                assert nsq.spool.status()[:2] == (0, b"bad" in accepted)
            assert stored[str(number)].keys() == accepted - {b"bad"}
            assert max(stored[str(number)].values(), default=0) <= 2


def test_a_transaction_that_was_cut_short_is_undone(make_cluster, topic, path, offline):
    bodies = numbered(2000, size=500)
    with offline() as nsq:
        nsq.publish_many(topic, bodies)
    before = path.read_bytes()
    source = """
        import os, sqlite3, sys
        database = sqlite3.connect(sys.argv[1], isolation_level=None)
        database.executescript("PRAGMA cache_size = 1; PRAGMA secure_delete = ON; BEGIN")
        database.execute("DELETE FROM waiting")
        os._exit(0)
    """
    output_of(python(source, path))
    assert path.read_bytes() != before
    nsq = direct(make_cluster(lookupds=0), spool=path)
    assert nsq.spool.flush() == 2000
    assert drain(nsq, topic) == bodies


def test_each_commit_asks_sqlite_for_a_full_sync(offline, monkeypatch):
    class Watched(sqlite3.Connection):
        def commit(self):
            pragmas = ("synchronous", "fullfsync", "journal_mode")
            if self.in_transaction and self.total_changes:
                settings.append([self.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas])
            super().commit()

    settings = []
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    with offline() as nsq:
        nsq.publish("t", b"x")
        assert settings == [[2, 1, "persist"]]


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_a_call_returns_only_after_all_that_it_wrote_has_been_synced(path, nowhere, tmp_path):
    source = f"""
import os, simplensq
nsq = simplensq.Client({nowhere!r}, spool={str(path)!r}, timeout=0.01)
for call in nsq.publish, nsq.publish, lambda topic, body: nsq.publish_many(topic, [body] * 9):
    call("t", b"x")
    os.write(1, b"returned")
"""
    trace = ["strace", "-y", "-o", tmp_path / "trace", "-e", "write,pwrite64,fsync,fdatasync"]
    done = subprocess.run([*trace, sys.executable, "-c", source], capture_output=True)
    if b"ptrace" in done.stderr.lower():
        pytest.skip("this machine does not allow tracing")
    *calls, _ = (tmp_path / "trace").read_text().split('"returned"')
    assert len(calls) == 3
    for call in calls:
        for name in path.name, f"{path.name}-journal":
            steps = re.findall(rf"^(\w+)\(\d+<[^>]*/{re.escape(name)}>", call, re.MULTILINE)
            assert "pwrite64" in steps
            assert steps[-1].endswith("sync")
