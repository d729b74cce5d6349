"""The spool on a full disk, and beside what operators and other programs do to its files."""

import os
import shutil
import signal
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import pytest

from simplensq import Client, PublishError, SpoolError
from simplensq._producer import spool, spool_file
from simplensq._producer.send_lock import SendLock
from tests.support import (
    direct,
    drain,
    eventually,
    in_background,
    needs_posix,
    numbered,
    output_of,
    python,
    stored,
)
from tests.support.disks import fill, small_disk
from tests.support.paths import Path as NetworkPath
from tests.support.relay import Relay
from tests.support.stubs import FakeNsqd, frame

NOBODY = 65534
needs_root = pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="it needs root")


@pytest.fixture
def small_path(tmp_path):
    with small_disk(tmp_path, 2 << 20) as is_mounted:
        if not is_mounted:
            pytest.skip("this machine does not allow mounting a disk")
        yield tmp_path / "spool.db"


@contextmanager
def locked(path, how):
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute(how)
        other.execute("SELECT * FROM waiting").fetchall()
        yield
        other.rollback()


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("filled_by", ["the spool", "another program"])
def test_a_spool_on_a_full_disk_drains(make_cluster, topic, small_path, offline, filled_by, count):
    bodies, accepted, large = iter(numbered(3000, size=1000)), [], b"x" * 3000
    with offline(spool=small_path) as nsq:
        nsq.publish_many(topic, [b"a", large, b"b"])
        with pytest.raises(PublishError, match="disk is full"):  # noqa: PT012
            while batch := [next(bodies) for _ in range(count)]:
                if filled_by == "another program" and len(accepted) == 500:
                    fill(small_path.parent)
                nsq.publish_many(topic, batch)
                accepted += batch
    fill(small_path.parent)
    cluster = make_cluster(lookupds=0, nsqd_flags=["--max-msg-size=2000"])
    nsq = direct(cluster, spool=small_path)
    assert nsq.spool.flush() == len(accepted) + 2 > 500
    assert nsq.spool.status()[:2] == (0, 1)
    assert Counter(drain(nsq, topic)) == Counter([b"a", b"b", *accepted])


def test_a_refused_message_that_the_disk_cannot_move_blocks_no_other(
    make_cluster, topic, small_path, offline
):
    with offline(spool=small_path) as nsq:
        nsq.publish(topic, bytes(600_000))
        nsq.publish_many(topic, numbered(11_000, size=70))
    fill(small_path.parent)
    cluster = make_cluster(lookupds=0, nsqd_flags=["--max-msg-size=2000"])
    nsq = direct(cluster, spool=small_path)
    assert nsq.spool.flush() == stored(cluster.nsqds[0], topic) == 11_000
    assert nsq.spool.status()[:2] == (0, 1)


def test_with_no_room_to_record_progress_nothing_is_sent(make_cluster, topic, small_path, offline):
    with offline(spool=small_path) as nsq:
        nsq.publish_many(topic, numbered(100))
    Path(f"{small_path}-journal").unlink()
    filler, cluster = fill(small_path.parent), make_cluster(lookupds=0)
    for _ in range(2):
        with pytest.raises(PublishError, match="disk is full, so it could not record"):
            direct(cluster, spool=small_path).spool.flush()
    assert stored(cluster.nsqds[0], topic) == 0
    os.remove(filler)
    assert direct(cluster, spool=small_path).spool.flush() == 100


@pytest.mark.parametrize("trouble", ["full", "locked"])
def test_the_spool_does_not_keep_a_message_from_a_node_that_is_back(
    make_cluster, topic, path, monkeypatch, trouble
):
    monkeypatch.setattr(spool.Spool, "wake", lambda self: None)  # Nothing notices that it is back.
    cluster = make_cluster(lookupds=0)
    for publish in Client.publish, lambda nsq, topic, body: nsq.publish_many(topic, [body]):
        cluster.nsqds[0].stop()
        with direct(cluster, spool=path, spool_limit=500, timeout=1) as nsq:
            nsq.publish(topic, b"x", timeout=0.02)
            cluster.nsqds[0].start()
            with locked(path, "BEGIN") if trouble == "locked" else nullcontext():
                publish(nsq, f"{topic}.large", bytes(1000))
            assert stored(cluster.nsqds[0], f"{topic}.large") == 1


@pytest.mark.parametrize("how", ["BEGIN", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"])
def test_a_lock_on_the_file_holds_no_call_for_long(make_cluster, topic, path, offline, how):
    with offline() as nsq:
        nsq.publish(topic, b"earlier")
    cluster, began = make_cluster(lookupds=0), time.monotonic()
    with locked(path, how):
        with direct(cluster, spool=path, timeout=1) as nsq:
            nsq.publish(f"{topic}.new", b"x")
        with pytest.raises(PublishError, match="another process.*keeps it locked"):
            offline().publish(topic, b"not accepted")
    assert time.monotonic() - began < 15
    assert stored(cluster.nsqds[0], topic) == 0
    assert direct(cluster, spool=path).spool.flush() == 1


def test_a_publish_that_a_node_confirms_does_not_wait_for_the_file(path, offline):
    with offline() as nsq:
        nsq.publish("t", b"earlier")
    with FakeNsqd() as server:
        with locked(path, "BEGIN EXCLUSIVE"):
            nsq = in_background(lambda: Client(server.address, spool=path, timeout=600)).result(10)
            in_background(nsq.publish, "new", b"x").result(10)
        nsq.close()
        assert len(nsq.spool) == 0


def test_a_step_that_could_not_be_recorded_is_not_sent_again(path, offline):
    def lock_and_confirm(line):
        reader.__enter__()
        return frame(b"OK")

    with offline() as nsq:
        nsq.publish("t", b"x")
    reader = locked(path, "BEGIN")
    with (
        FakeNsqd(PUB=lock_and_confirm) as server,
        Client(server.address, spool=path, timeout=1) as nsq,
    ):
        for sent in 1, 0:
            with pytest.raises(PublishError, match=rf"locked \({sent} sent"):
                nsq.spool.flush()
        reader.__exit__(None, None, None)
        nsq.spool.flush()
        assert (len(nsq.spool), server.commands.count(b"PUB t")) == (0, 1)


def vacuum(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")


def replace_by_a_copy(path):
    os.replace(shutil.copy(path, f"{path}.copy"), path)


OPERATIONS = {
    "copy": lambda path: shutil.copy(path, f"{path}.earlier"),
    "move": lambda path: path.rename(f"{path}.earlier"),
    "delete": os.remove,
    "replace": replace_by_a_copy,
    "vacuum": vacuum,
    "remove the lock": lambda path: os.remove(f"{path}-lock"),
    "remove the journal": lambda path: os.remove(f"{path}-journal"),
}


@needs_posix("removing a file that is open")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_sender_deletes_only_what_it_has_sent(path, offline, operation):
    """The new message is the same as the one that is being sent, so only its row is different."""

    def interfere_and_confirm(line):
        OPERATIONS[operation](path)
        with Client(other.address, spool=path, timeout=0.1) as nsq, suppress(PublishError):
            nsq.spool.flush() if "lock" in operation else None
        with offline() as nsq:
            nsq.publish("t", b"x")
        server._script["PUB"] = frame(b"OK")
        return frame(b"OK")

    with offline() as nsq:
        nsq.publish("t", b"x")
    with FakeNsqd(PUB=interfere_and_confirm) as server, FakeNsqd() as other:
        with Client(server.address, spool=path, timeout=30) as nsq:
            assert nsq.spool.flush() == 2
            assert len(nsq.spool) == 0
        if operation in ("copy", "move"):
            with Client(server.address, spool=f"{path}.earlier") as nsq:
                assert nsq.spool.flush() == 1


@needs_posix("replacing a file that is open")
def test_a_sender_leaves_another_row_that_has_the_same_id(path, offline):
    def replace_and_confirm(line):
        os.replace(other, path)
        server._script["PUB"] = frame(b"OK")
        return frame(b"OK")

    other = path.with_name("other.db")
    for file, topic in (path, "first"), (other, "second"):
        with offline(spool=file) as nsq:
            nsq.publish(topic, b"x")
        with closing(sqlite3.connect(file, isolation_level=None)) as database:
            database.execute("UPDATE waiting SET id = 1")  # Version 0.2 numbered rows so.
    with FakeNsqd(PUB=replace_and_confirm) as server, Client(server.address, spool=path) as nsq:
        nsq.spool.flush()
    assert server.commands[-2:] == [b"PUB first", b"PUB second"]


@needs_posix("removing a file that is open")
def test_a_message_is_kept_although_the_file_is_removed_during_its_call(path, offline, monkeypatch):
    def remove_and_insert(*arguments):
        monkeypatch.undo()
        insert(*arguments)
        path.unlink()

    insert = spool_file._insert
    with offline() as nsq:
        nsq.publish("t", b"removed")
        monkeypatch.setattr(spool_file, "_insert", remove_and_insert)
        nsq.publish("t", b"kept")
        assert len(nsq.spool) == 1


@needs_posix("SIGSTOP")
def test_a_flush_waits_for_a_slow_sender_and_not_for_a_suspended_one(
    make_cluster, topic, path, offline
):
    with offline() as nsq:
        nsq.publish_many(topic, numbered(400, size=1000))
    cluster = make_cluster(lookupds=0)
    node, nsq = cluster.nsqds[0], direct(cluster, spool=path, timeout=0.5)
    source = "import sys, simplensq; simplensq.Client(sys.argv[1], spool=sys.argv[2]).spool.flush()"
    with Relay(node.tcp_address, path=NetworkPath(0, rate=100_000)) as relay:
        sender = python(source, relay.address, path)
        eventually(lambda: stored(node, topic))
        sender.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(PublishError, match="another sender is making no progress"):
                nsq.spool.flush()
        finally:
            sender.send_signal(signal.SIGCONT)
        assert nsq.spool.flush() == 0
        output_of(sender)
    assert stored(node, topic) == 400


def test_a_client_takes_over_from_a_sender_that_has_ended(make_cluster, topic, path, offline):
    with offline() as nsq:
        nsq.publish(topic, b"x")
    cluster, other = make_cluster(lookupds=0), SendLock(str(path))
    assert other.acquire()
    with direct(cluster, spool=path) as nsq:
        nsq.publish(f"{topic}.other", b"x")
        time.sleep(0.2)
        other.release()
        eventually(lambda: stored(cluster.nsqds[0], topic))


def test_closing_does_not_repeat_a_step_that_has_just_failed(path, offline):
    with offline() as nsq:
        nsq.publish("t", b"x")
    with FakeNsqd(PUB=lambda line: b"" if line == b"PUB t" else frame(b"OK")) as server:
        with Client(server.address, spool=path, timeout=2) as nsq:
            nsq.publish("other", b"x")
            eventually(lambda: b"PUB t" in server.commands)
            began = time.monotonic()
        assert time.monotonic() - began < 3.9  # A second step would take its own two seconds.


@pytest.fixture
def home():
    """A folder of another user's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


def as_nobody(statement, *arguments):
    source = f"""
        import encodings.idna, fcntl, logging, os, sqlite3, sys, termios, simplensq
        simplensq.Spool
        os.setuid({NOBODY})
        try:
            print({statement})
        except simplensq.SpoolError as error:
            print(error)
    """
    return output_of(python(source, *arguments))


@needs_root
def test_root_leaves_every_file_to_the_owner(home, offline):
    path, flush = (
        home / "spool.db",
        "simplensq.Client(sys.argv[1], spool=sys.argv[2]).spool.flush()",
    )
    with FakeNsqd() as server:
        for _ in range(2):
            with offline(spool=path) as nsq:
                nsq.publish("t", b"x")
            if not Path(f"{path}-lock").exists():
                with Client(server.address, spool=path) as nsq:
                    nsq.spool.flush()
        owners = {(each.stat().st_uid, each.stat().st_mode & 0o777) for each in home.iterdir()}
        assert (owners, len(list(home.iterdir()))) == ({(NOBODY, 0o600)}, 3)
        os.chown(f"{path}-lock", 0, 0)  # 0.2.0 left such locks.
        assert as_nobody(flush, server.address, path) == "1\n"


@needs_root
def test_an_empty_file_of_another_user_is_refused_at_once(home):
    (path := home / "spool.db").touch()
    path.chmod(0o666)
    assert "another user owns it" in as_nobody("simplensq.Client(spool=sys.argv[1])", path)


def test_opening_does_not_read_the_messages(path, offline, monkeypatch):
    with offline() as nsq:
        nsq.publish_many("t", numbered(5000, size=500))
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        (database := connect(*arguments, **options)).set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    offline()
    assert statements
    assert not [each for each in statements if "SELECT" in each or "check" in each]


def test_the_length_of_a_locked_spool_is_an_error_that_names_the_cause(path, offline):
    with offline() as nsq:
        nsq.publish("t", b"x")
    with locked(path, "BEGIN EXCLUSIVE"), pytest.raises(SpoolError, match="keeps it locked"):
        len(nsq.spool)
