"""The spool: outages, crashes, sharing, and files that cannot be used."""

import os
import random
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from simplensq import AuthError, Client, ConnectError, PublishError, SpoolError
from simplensq._producer.spool_file import Row, SpoolFile
from simplensq._runtime.logs import RateLimitedLog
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
    totals,
)
from tests.support.stubs import FakeNsqd, frame

FORMAT_1 = Path(__file__).with_name("spool-format-1.db")
FIRST_ID = "(SELECT min(id) FROM waiting)"


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_only_the_first_call_of_an_outage_waits(make_cluster, topic, path, caplog, fault):
    cluster = make_cluster(lookupds=0)
    node, bodies = cluster.nsqds[0], numbered(3000)
    nsq = direct(cluster, spool=path, timeout=30)
    nsq.publish(topic, bodies[0])
    assert not path.exists()
    getattr(node, fault)()
    began = time.monotonic()
    nsq.publish(topic, bodies[1], timeout=0.1)
    nsq.publish(topic, bodies[2])
    assert nsq.publish_many(topic, bodies[3:1000]) == 997
    assert nsq.publish_many(topic, iter(bodies[1000:2000])) == 1000
    with nsq.pipeline() as pipe:
        for body in bodies[2000:]:
            pipe.publish(topic, body)
    assert time.monotonic() - began < 10
    assert len(nsq.spool) == 2999
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert os.name != "posix" or stat.S_IMODE(path.stat().st_mode) == 0o600
    node.thaw()
    node.start()
    eventually(lambda: len(nsq.spool) == 0)
    assert set(drain(nsq, topic)) == set(bodies)


def test_the_next_client_sends_oldest_first_as_it_closes(make_cluster, topic, path, offline):
    bodies = numbered(30_000, size=100)
    with offline() as nsq:
        nsq.publish_many(topic, bodies)
    cluster = make_cluster(lookupds=0, nsqd_flags=["--mem-queue-size=40000"])
    with direct(cluster, spool=path) as nsq:
        nsq.publish(f"{topic}.new", b"x")
    assert len(nsq.spool) == 0
    assert path.stat().st_size < 50_000
    assert drain(direct(cluster), topic) == bodies


def test_a_delay_is_kept_as_a_due_time(make_cluster, topic, path, offline):
    with offline() as nsq:
        nsq.publish(topic, b"due", delay=0.03)
        nsq.publish_many(topic, [b"later"], delay=600)
    cluster = make_cluster(lookupds=0)
    time.sleep(0.05)
    with direct(cluster).subscribe(topic, "c") as messages:
        assert direct(cluster, spool=path).spool.flush() == 2
        assert next(messages).body == b"due"
        eventually(lambda: totals(cluster, topic)["deferred"] == 1)


def test_delayed_messages_keep_their_own_delays_through_a_flush_that_fails(path, offline):
    with offline() as nsq, nsq.pipeline() as pipe:
        for delay in 1000, 1000, 2000, 3000:
            pipe.publish("t", b"x", delay=delay)
    with FakeNsqd(DPUB=frame(b"E_DPUB_FAILED DPUB failed no space", 1)) as broken:
        with Client(broken.address, spool=path, timeout=0.2) as nsq, pytest.raises(PublishError):
            nsq.spool.flush()
    with FakeNsqd(DPUB=frame(b"OK")) as server, Client(server.address, spool=path) as nsq:
        assert nsq.spool.flush() == 4
    delays = [int(line.split()[2]) for line in server.commands if line.startswith(b"DPUB")]
    assert sorted(round(delay / 10**6) for delay in delays) == [1, 1, 2, 3]


def test_a_refusal_raises_and_a_later_one_blocks_nothing(
    make_cluster, topic, path, offline, caplog
):
    big = b"x" * 2000
    with offline(auth_secret="hunter2") as nsq:
        nsq.publish_many(topic, [b"a", big, b"b"])
        nsq.publish("forbidden", b"c")
        nsq.publish(topic, b"d")
    assert b"hunter2" not in path.read_bytes()
    grants = {"hunter2": [f"^{topic}$"]}
    cluster = make_cluster(lookupds=0, auth=grants, nsqd_flags=["--max-msg-size=1000"])

    with direct(cluster, spool=path, auth_secret="wrong") as nsq:
        with pytest.raises(PublishError) as caught:
            nsq.spool.flush()
    assert isinstance(caught.value.__cause__, AuthError)
    assert nsq.spool.status()[:2] == (5, 0)

    nsq = direct(cluster, spool=path)
    assert nsq.spool.flush() == 3
    assert "too big" in caplog.text
    with pytest.raises(PublishError, match="too big"):
        nsq.publish(topic, big)
    assert nsq.spool.status()[:2] == (0, 2)
    assert sorted(drain(nsq, topic)) == [b"a", b"b", b"d"]

    lenient = direct(make_cluster(lookupds=0), spool=path)
    assert lenient.spool.flush(retry_refused=True) == 2
    assert drain(lenient, topic) == [big]


def test_a_flush_with_no_node_raises_and_keeps_everything(offline):
    with offline() as nsq:
        nsq.publish("t", b"x")
        with pytest.raises(PublishError) as caught:
            nsq.spool.flush()
    assert isinstance(caught.value.__cause__, ConnectError)
    assert len(nsq.spool) == 1


def test_a_full_spool_raises_and_accounts_for_each_body(offline):
    bodies = numbered(3000, size=1000)
    with offline(spool_limit=1_500_000) as nsq:
        with pytest.raises(PublishError, match="full; raise spool_limit") as caught:
            nsq.publish_many("t", bodies)
        with pytest.raises(PublishError, match="full"):
            nsq.publish("t", b"x" * 1_000_000)
    assert 0 < caught.value.confirmed == len(nsq.spool)
    assert [body for _, body in caught.value.unconfirmed] == bodies[len(nsq.spool) :]
    assert isinstance(caught.value.__cause__, SpoolError)


def test_a_write_that_fails_loses_nothing_earlier(make_cluster, topic, path, nowhere):
    pytest.importorskip("resource")
    source = """
        import resource, sys, simplensq
        nsq = simplensq.Client(sys.argv[1], spool=sys.argv[2], timeout=0.02)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        try:
            for number in range(100):
                nsq.publish(sys.argv[3], b"x" * 10_000)
        except simplensq.PublishError as error:
            assert "disk" in str(error), error
            print(number)
    """
    accepted = int(output_of(python(source, nowhere, path, topic)))
    assert direct(make_cluster(lookupds=0), spool=path).spool.flush() == accepted > 0


def test_a_folder_that_cannot_be_used_is_refused_at_once(tmp_path):
    with pytest.raises(SpoolError, match="folder does not exist"):
        Client(spool=tmp_path / "missing" / "spool.db")
    with pytest.raises(SpoolError, match="not a regular file"):
        Client(spool=tmp_path)


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="it needs POSIX permissions")
def test_a_read_only_folder_is_refused_at_once():
    source = """
        import os, tempfile, simplensq, simplensq._producer.spool
        if os.getuid() == 0:  # Root may write anywhere.
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chmod(folder, 0o500)
            try:
                simplensq.Client(spool=folder + "/spool.db")
            except simplensq.SpoolError as error:
                print(error)
    """
    assert "may not write" in output_of(python(source))


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda path: path.write_text("my notes"), "not a simplensq spool"),
        (lambda path: path.unlink() or execute(path, "CREATE TABLE t (a)"), "not a simplensq"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "upgrade simplensq"),
    ],
    ids=["text", "database", "newer"],
)
def test_a_foreign_or_newer_file_is_left_untouched(path, offline, spoil, match):
    with offline() as nsq:
        nsq.publish_many("t", numbered(1000, size=100))
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(SpoolError, match=match):
        offline()
    assert path.read_bytes() == before


def misplace_a_row(path):
    """Raise the id of one row, which SQLite writes as a varint of eight bytes."""
    with closing(sqlite3.connect(path)) as database:
        (key,) = database.execute("SELECT id FROM waiting LIMIT 1 OFFSET 100").fetchone()
    varint = bytes((key >> shift & 127) | 128 * (shift > 0) for shift in range(49, -1, -7))
    assert varint in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(varint, b"\xff" + varint[1:]))


def zero_pages(path, *shares):
    with path.open("r+b") as file:
        for share in shares:
            file.seek(int(path.stat().st_size * share) // 4096 * 4096)
            file.write(bytes(4096))


@pytest.mark.parametrize(
    ("spoil", "least"),
    [
        (lambda path: zero_pages(path, 0.3, 0.7), 280),
        (lambda path: os.truncate(path, path.stat().st_size // 2), 100),
        (misplace_a_row, 250),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"AFTER", b"AF\xa0ER")), 300),
        (lambda path: execute(path, "UPDATE totals SET waiting = NULL"), 300),
        (lambda path: execute(path, f"UPDATE waiting SET count = 'x' WHERE id = {FIRST_ID}"), 299),
    ],
    ids=["pages", "cut", "id", "schema", "totals", "types"],
)
def test_a_damaged_file_is_kept_and_its_readable_messages_are_sent(
    make_cluster, topic, path, offline, caplog, monkeypatch, spoil, least
):
    bodies = numbered(300, size=500)
    rows = [Row.of(topic, 0, [body]) for body in bodies]
    SpoolFile(str(path), limit=1 << 20, timeout=1).append(rows, deadline=0)
    spoil(path)
    monkeypatch.setattr("simplensq._producer.spool_file.STEP_SIZE", 20_000)
    with offline() as nsq:
        nsq.publish(topic, b"later")
    with direct(make_cluster(lookupds=0), spool=path) as nsq:
        nsq.publish(topic, b"new")
        nsq.spool.flush()
        arrived = drain(nsq, topic)
    assert len(set(arrived)) == len(arrived) >= least + 2
    assert {b"later", b"new"} <= set(arrived) <= {b"later", b"new", *bodies}
    (kept,) = path.parent.glob("spool.db.*")
    assert f"kept as {kept}" in caplog.text


def test_threads_that_find_the_same_damage_set_the_file_aside_once(
    path, offline, caplog, monkeypatch
):
    SpoolFile(str(path), limit=1 << 20, timeout=1).append([Row.of("t", 0, [b"x"])], deadline=0)
    execute(path, "UPDATE totals SET waiting = NULL")
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda *paths: (time.sleep(0.1), rename(*paths)))
    with offline() as nsq:
        calls = [in_background(nsq.spool.status) for _ in range(2)]
        assert [call.result(10).waiting for call in calls] == [1, 1]
    (kept,) = path.parent.glob("spool.db.*")
    assert caplog.text.count("kept as") == caplog.text.count(f"kept as {kept}") == 1


@pytest.mark.parametrize("cause", ["secret", "tls", "protocol"])
def test_whatever_prevents_a_connection_is_an_outage(make_cluster, topic, path, caplog, cause):
    cluster = make_cluster(lookupds=0, auth="right")
    options, words = {
        "secret": ({"auth_secret": "wrong"}, "auth_secret"),
        "tls": ({"tls": True}, "TLS"),
        "protocol": ({"nsqd": cluster.nsqds[0].http_address}, "HTTP port"),
    }[cause]
    for publish in Client.publish, Client.publish_many:
        with cluster.client(spool=path, **options) as nsq:
            publish(nsq, topic, b"x" if publish is Client.publish else [b"y"])
    assert {(it.levelname, words in it.getMessage()) for it in caplog.records} == {
        ("WARNING", True)
    }
    assert cluster.client(spool=path).spool.flush() == 2


def test_a_topic_that_is_not_granted_raises_and_is_not_saved(make_cluster, path):
    nsq = direct(make_cluster(lookupds=0, auth={"secret": ["^granted$"]}), spool=path)
    for publish in nsq.publish, lambda topic, body: nsq.publish_many(topic, [body]):
        with pytest.raises(PublishError, match="does not grant"):
            publish("other", b"x")
    assert not path.exists()


def test_a_tombstoned_topic_keeps_waiting_and_blocks_no_other(make_cluster, topic, path, offline):
    cluster = make_cluster()
    node, lookupd = cluster.nsqds[0], cluster.lookupds[0]
    node.admin.create_topic(topic)
    eventually(lambda: lookupd.admin.lookup(topic))
    lookupd.admin.tombstone(topic, node.http_address)
    with offline() as nsq:
        nsq.publish_many(topic, numbered(11_000))
        nsq.publish(f"{topic}.other", b"x")
    with cluster.client(spool=path) as nsq:
        nsq.publish(topic, b"new")
        nsq.publish(f"{topic}.other", b"y")
        with pytest.raises(PublishError, match="tombstoned"):
            nsq.spool.flush()
    assert (nsq.spool.status()[:2], stored(node, f"{topic}.other")) == ((11_001, 0), 2)
    assert direct(cluster, spool=path).spool.flush() == 11_001


def test_a_damaged_body_is_set_aside_and_not_sent(make_cluster, topic, path, offline):
    with offline() as nsq:
        nsq.publish(topic, b"pay 100")
        nsq.publish(topic, b"fine")
    path.write_bytes(path.read_bytes().replace(b"pay 100", b"pay 900"))
    nsq = direct(make_cluster(lookupds=0), spool=path)
    assert nsq.spool.flush() == 1
    assert "damaged" in nsq.spool.status().last_refusal
    assert drain(nsq, topic) == [b"fine"]


def test_a_damaged_due_time_is_set_aside(make_cluster, topic, path, offline):
    with offline() as nsq:
        nsq.publish(topic, b"x", delay=1)
    execute(path, "UPDATE waiting SET due = 1e999")
    spool = direct(make_cluster(lookupds=0), spool=path).spool
    assert (spool.flush(), spool.status().refused) == (0, 1)


def test_a_file_of_format_1_is_still_read(make_cluster, path):
    shutil.copyfile(FORMAT_1, path)
    nsq = direct(make_cluster(lookupds=0), spool=path)
    assert nsq.spool.status()[:2] == (4, 1)
    assert nsq.spool.flush() == 4
    assert drain(nsq, "format-1") == [b"one", bytes(range(256)), b"three", b"delayed"]


PUBLISHER = """
    import os, sys, simplensq
    address, path, topic, name, count = sys.argv[1:]
    with simplensq.Client(address, spool=path, timeout=0.02) as nsq:
        for number in range(int(count)):
            nsq.publish_many(topic, [f"{name}-{number}-{part}" for part in range(20)])
            os.write(1, f"{name}-{number}\\n".encode())
"""
FLUSHER = """
    import sys, simplensq, simplensq._producer.spool_file
    simplensq._producer.spool_file.STEP_COUNT = 20  # So a kill can land in any part of a step.
    nsq = simplensq.Client(sys.argv[1], spool=sys.argv[2])
    print("ready", flush=True)
    print(nsq.spool.flush())
"""


def test_processes_that_share_a_spool_send_each_message_once(make_cluster, topic, path, nowhere):
    for process in [python(PUBLISHER, nowhere, path, topic, name, 15) for name in "abc"]:
        output_of(process)
    cluster = make_cluster(lookupds=0)
    flushers = [python(FLUSHER, cluster.nsqds[0].tcp_address, path) for _ in range(3)]
    assert sum(int(output_of(flusher).split()[1]) for flusher in flushers) == 900
    bodies = drain(direct(cluster), topic)
    assert len(bodies) == len(set(bodies)) == 900


def test_kills_at_random_points_lose_nothing(make_cluster, topic, path, nowhere):
    """``SPOOL_KILL_ROUNDS`` makes it longer."""
    cluster, rng, accepted = make_cluster(lookupds=0), random.Random(1), []
    for turn in range(int(os.environ.get("SPOOL_KILL_ROUNDS", 3))):
        publishers = [python(PUBLISHER, nowhere, path, topic, f"{n}{turn}", 10**6) for n in "ab"]
        accepted += [publisher.stdout.readline().strip() for publisher in publishers]
        flusher = python(FLUSHER, cluster.nsqds[0].tcp_address, path)
        assert flusher.stdout.readline() == "ready\n"
        for process in rng.sample([*publishers, flusher], 3):
            time.sleep(rng.uniform(0, 0.04))
            process.kill()
        for process in [*publishers, flusher]:
            with process:
                accepted += (line.strip() for line in process.stdout if "-" in line)
                assert "Traceback" not in process.stderr.read()
    direct(cluster, spool=path).spool.flush()
    wanted = {f"{batch}-{part}".encode() for batch in accepted for part in range(20)}
    assert wanted <= set(drain(direct(cluster), topic))


@needs_posix("fork")
def test_both_sides_of_a_fork_spool(make_cluster, topic, path, nowhere):
    source = """
        import os, sys, simplensq
        nsq = simplensq.Client(sys.argv[1], spool=sys.argv[2], timeout=0.02)
        nsq.publish(sys.argv[3], "parent")
        for child in range(3):
            if os.fork() == 0:
                for number in range(5):
                    nsq.publish(sys.argv[3], f"{child}-{number}")
                sys.exit()
        assert [os.wait()[1] for _ in range(3)] == [0] * 3
    """
    output_of(python(source, nowhere, path, topic))
    cluster = make_cluster(lookupds=0)
    assert direct(cluster, spool=path).spool.flush() == stored(cluster.nsqds[0], topic) == 16


def test_without_a_file_sqlite_is_not_loaded(make_cluster, topic, path):
    source = """
        import sys, simplensq
        with simplensq.Client(sys.argv[1], spool=sys.argv[2]) as nsq:
            nsq.publish(sys.argv[3], b"y")
        print("sqlite3" in sys.modules)
    """
    node = make_cluster(lookupds=0).nsqds[0]
    assert output_of(python(source, node.tcp_address, path, topic)) == "False\n"


def test_a_record_that_is_rate_limited_names_the_code_that_logged_it(caplog):
    RateLimitedLog().warning("something")
    assert [record.pathname for record in caplog.records] == [__file__]
