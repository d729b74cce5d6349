"""Every file in examples/ is run as its docstring says."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest
import urllib3

from simplensq.testing._ports import reserve
from tests.support import drain, eventually, needs_posix, numbered, output_of, totals
from tests.support.compose import project_folder

EXAMPLES = Path(__file__).parent.parent / "examples"


def start(name, *args, cluster=None, **variables):
    if cluster:
        variables["NSQLOOKUPD_HTTP_ADDRESSES"] = cluster.lookupds[0].http_address
    return subprocess.Popen(
        [sys.executable, "-W", "error", EXAMPLES / f"{name}.py", *map(str, args)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(nsqds=2)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def test_every_example_has_a_test():
    examples = [*EXAMPLES.glob("*.py"), *(path.parent for path in EXAMPLES.glob("*/test_*.py"))]
    assert {f"test_{path.stem}" for path in examples} <= globals().keys()


def test_demo():
    output = output_of(start("demo"))
    assert (output.count("holds 3 messages"), output.count("Received")) == (2, 6)


def test_plain_loop(cluster):
    output = output_of(start("plain_loop", cluster=cluster))
    assert sorted(output.split()) == ["bonjour", "hello", "hola"]


def test_cron_publisher(cluster, tmp_path):
    assert output_of(start("cron_publisher", tmp_path, cluster=cluster)) == ""
    (body,) = drain(cluster.client(), "disk_space", limit=1)
    assert json.loads(body)["path"] == str(tmp_path)


def test_discovery(cluster):
    for name in ("orders.paid", "orders.eu.sent", "other"):
        cluster.client().publish(name, b"x")
    output = output_of(start("discovery", cluster.lookupds[0].http_address))
    assert sorted(line.split()[0] for line in output.splitlines()) == [
        "orders.eu.sent",
        "orders.paid",
    ]


def test_tls_and_auth(make_cluster):
    cluster = make_cluster(
        tls=True, auth="s", nsqd_flags=["--tls-client-auth-policy=require-verify"]
    )
    files = cluster.ca_file, cluster.client_cert_file, cluster.client_key_file
    process = start("tls_and_auth", *files, cluster=cluster, NSQ_AUTH_SECRET="s")
    assert output_of(process) == "for your eyes only\n"


def test_drain_to_sqlite(cluster, tmp_path):
    cluster.client().publish_many("events", numbered(2500))
    output_of(start("drain_to_sqlite", "events", tmp_path / "events.db", cluster=cluster))
    with closing(sqlite3.connect(tmp_path / "events.db")) as database:
        bodies = [body for (body,) in database.execute("SELECT body FROM messages")]
    assert sorted(bodies) == sorted(numbered(2500))
    assert totals(cluster, "events", "sqlite")["depth"] == 0


@needs_posix("signals between processes")
def test_threaded_worker(cluster):
    nsq = cluster.client()
    nsq.publish_many("jobs", ['{"image": "cat.png"}'] * 20 + ["not json"])
    worker = start("threaded_worker", cluster=cluster, MAX_ATTEMPTS="1")
    try:
        assert drain(nsq, "jobs.dead", limit=1) == [b"not json"]
        eventually(lambda: not +totals(cluster, "jobs", "resizer"))
    finally:
        worker.send_signal(signal.SIGTERM)
    _, log = worker.communicate(timeout=20)
    assert (worker.returncode, log.count("resized cat.png")) == (143, 20)


@needs_posix("signals between processes")
@pytest.mark.one_backend
def test_worker_service(cluster, tmp_path, cleanup):
    """The handler gets one more fault, which kills its process, and is then fixed."""
    source = (EXAMPLES / "worker_service.py").read_text()
    assert len(source.splitlines()) < 60
    counting = "    primes = sum("
    faulty = source.replace(counting, f"    if limit == 13:\n        os._exit(9)\n{counting}")
    fixed = source.replace(counting, f"    limit = min(limit, 100)\n{counting}")
    fixed = fixed.replace("json.loads(message.body)", "json.loads(message.body.lower())")
    nsq, (port,) = cluster.client(), reserve(1, cleanup)
    bad = {'{"LIMIT": 3}': "Reject", '{"limit": 1e15}': "TimeoutError"}
    bad['{"limit": 13}'] = "ChildProcessError"

    def get(path):
        return urllib3.request("GET", f"http://127.0.0.1:{port}{path}", timeout=10, retries=False)

    def is_drained():
        counts = totals(cluster, "jobs", "primes")
        return counts and not counts["depth"] + counts["in_flight"] + counts["deferred"]

    def serve(source):
        (tmp_path / "service.py").write_text(source)
        options = {"HOST": "127.0.0.1", "PORT": str(port), "TIME_LIMIT": "0.5"}
        return start(tmp_path / "service", cluster=cluster, **options)

    def stop(service):
        service.send_signal(signal.SIGTERM)
        return output_of(service, 143).split()

    nsq.publish_many("jobs", [*bad, *['{"limit": 10}'] * 50])
    service = serve(faulty)
    try:
        eventually(is_drained, timeout=40)
        eventually(lambda: get("/healthz").status == 200)  # Both may still be starting again.
        assert re.search(
            r"^simplensq_dead_lettered_messages_total\{.*\} 3.0$",
            get("/metrics").data.decode(),
            re.M,
        )
        nsq.publish_many("jobs", ['{"limit": 20000}'] * 40)
    finally:
        printed = stop(service)

    servers = f"--lookupd={cluster.lookupds[0].http_address}"
    command = partial(subprocess.check_output, stderr=subprocess.DEVNULL)
    simplensq = [sys.executable, "-m", "simplensq"]
    records = map(json.loads, command([*simplensq, "peek", "jobs.dead", "c", servers]).splitlines())
    assert sorted((each["body"], each["error"]["type"]) for each in records) == sorted(bad.items())
    command([*simplensq, "move", "jobs.dead", "c", "--to=jobs", "--unwrap", servers])
    service = serve(fixed)
    try:
        eventually(is_drained, timeout=40)
    finally:
        printed += stop(service)
    counts = Counter(printed)
    assert (counts["4"], counts["1"], counts["5"], counts["25"] + counts["2262"]) == (50, 1, 1, 41)
    assert totals(cluster, "jobs.dead")["depth"] == 0


def test_two_services(cluster):
    assert output_of(start("two_services", cluster=cluster)).splitlines() == [
        "sold a teapot; 0 left",
        "turned an order down: LookupError: no teapot left",
    ]


def test_test_shouting(tmp_path):
    (tmp_path / "test_shouting.py").write_text((EXAMPLES / "test_shouting.py").read_text())
    run = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in run.stdout


def test_billing_service(backend, tmp_path):
    project = project_folder(tmp_path)
    shutil.copytree(EXAMPLES / "billing_service", project, dirs_exist_ok=True)
    command = [sys.executable, "-m", "pytest", "-W", "error", f"--nsq-backend={backend}"]
    run = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_posix("signals between processes")
@pytest.mark.one_backend
def test_django_project(backend, tmp_path):
    project = project_folder(tmp_path)
    shutil.copytree(EXAMPLES / "django_project", project, dirs_exist_ok=True)
    backend = "auto" if backend == "compose" else backend  # The project has no Compose file.
    command = [sys.executable, "-m", "pytest", "-W", "error", f"--nsq-backend={backend}"]
    run = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
