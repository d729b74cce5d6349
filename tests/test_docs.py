"""Every Python sample in the README and the manual runs, and each recipe does what it says."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock
from urllib.request import urlopen

import pytest

import simplensq
from simplensq.testing import Cluster
from simplensq.testing._ports import reserve
from tests.support import consumers, drain, eventually, in_background, needs_posix, numbered, totals

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^\.\. code(?:-block)?:: python\n((?:\n|    .*\n)+)", re.MULTILINE)

# This ends the manual's endless loops. A bus must not get it, or its subscriptions would end too.
IDLE_TIMEOUT = """
import functools, simplensq
simplensq.Client.subscribe = functools.partialmethod(simplensq.Client.subscribe, idle_timeout=0.1)
"""
# The names that the manual takes for granted.
PRELUDE = """
import simplensq
nsq = simplensq.Client(lookupd="localhost:4161")
if __name__ == "__main__":  # Worker processes import this too.
    nsq.publish("orders", b"waiting")
handle = print
"""


def samples():
    for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]:
        for number, sample in enumerate(SAMPLE.findall(page.read_text(encoding="utf-8")), 1):
            yield pytest.param(textwrap.dedent(sample), id=f"{page.stem}-{number}")


def recipe(title):
    """The first sample under that heading of the recipes."""
    page = (ROOT / "docs" / "recipes.rst").read_text(encoding="utf-8")
    return textwrap.dedent(SAMPLE.search(page, page.index(f"\n{title}\n---"))[1])


# These have tests of their own below.
DRAIN = recipe("A timed drain into files")
TRANSFORM = recipe("Consume, transform and publish")
URGENT = recipe("An urgent topic ahead of a bulk one")
ALL_NODES = recipe("When to use all_nodes")
ASYNCIO = recipe("asyncio")
DJANGO = recipe("Django")
RECIPES = {DRAIN, TRANSFORM, URGENT, ALL_NODES, ASYNCIO, DJANGO}


@pytest.mark.parametrize("sample", [each for each in samples() if each.values[0] not in RECIPES])
def test_sample(sample, tmp_path):
    with Cluster(tls="ssl" in sample) as cluster:
        if "ssl" in sample:
            shutil.copy(cluster.ca_file, tmp_path / "ca.pem")
            shutil.copy(cluster.client_cert_file, tmp_path / "client.pem")
            shutil.copy(cluster.client_key_file, tmp_path / "client.key")
        is_test = "def test" in sample
        source = sample if is_test else IDLE_TIMEOUT * ("Bus(" not in sample) + PRELUDE + sample
        source = source.replace("localhost:4161", cluster.lookupds[0].http_address)
        source = source.replace("localhost:4150", cluster.nsqds[0].tcp_address)
        (tmp_path / "sample.py").write_text(source, encoding="utf-8")
        command = [sys.executable, *(["-m", "pytest"] if is_test else ["-W", "error"]), "sample.py"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_posix("a server that forks")
@pytest.mark.parametrize("server", ["gunicorn", "uwsgi"])
def test_the_web_app_recipe_through_an_outage(server, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    if not (program := shutil.which(server, path=path)):
        pytest.skip(f"{server} is not installed")
    page = (ROOT / "docs" / "recipes.rst").read_text(encoding="utf-8")
    app = recipe("A web app under gunicorn or uWSGI")
    arguments = re.search(rf"\$ {server} (.*)", page)[1]

    def is_listening():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    def visit(names):
        for name in names:
            with urlopen(f"http://127.0.0.1:{port}/{name}", timeout=20) as response:
                assert response.status == 204

    with Cluster(lookupds=0) as cluster, ExitStack() as stack:
        (port,), (node,) = reserve(1, stack), cluster.nsqds
        (tmp_path / "app.py").write_text(app, encoding="utf-8")
        command = [program, *arguments.replace("8000", str(port)).split()]
        environment = os.environ | {"HOME": str(tmp_path), "NSQD_TCP_ADDRESSES": node.tcp_address}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment))
        stack.callback(process.send_signal, signal.SIGINT)
        eventually(is_listening, timeout=30)
        visit("abcdefgh")
        node.stop()
        visit("ij")
        node.start()
        bodies = drain(cluster.client(), "visits", limit=10)
    assert sorted(bodies) == [f"/{name}".encode() for name in "abcdefghij"]


@pytest.fixture
def cluster():
    with Cluster(nsqds=2) as cluster:
        yield cluster


def follow(source, nsq, handle=None):
    """Run a recipe in this process, and return the names that it has defined."""
    names = {"simplensq": simplensq, "nsq": nsq, "handle": handle}
    exec(source, names)
    return names


def changed(source, old, new):
    assert old in source
    return source.replace(old, new)


def test_the_timed_drain_ends_on_time_and_finishes_only_what_is_in_a_file(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    nsq, bodies = cluster.client(), numbered(2100)
    nsq.publish_many("orders", bodies)
    source = changed(DRAIN, "idle_timeout=2", "idle_timeout=600")
    source = changed(source, '"archive"', '"archive", retry_delay=0')

    with mock.patch("os.fsync", side_effect=OSError("no space")):
        with pytest.raises(OSError, match="no space"):
            follow(source, nsq)
    assert not list(tmp_path.glob("*.txt"))
    assert totals(cluster, "orders", "archive")["depth"] == len(bodies)

    def saved():
        return [line for file in tmp_path.glob("*.txt") for line in file.read_bytes().splitlines()]

    # Only the duration can end a run. A stalled machine may need more than one.
    source = changed(source, "duration=50", "duration=0.3")
    eventually(lambda: follow(source, nsq) and len(saved()) >= len(bodies))
    assert sorted(saved()) == sorted(bodies)
    cluster.wait_drained("orders", "archive")


def test_the_transform_loses_no_result_and_sets_bad_messages_aside(cluster):
    nsq, bad = cluster.client(), [b"[]", b"not json", b"{}"]
    nsq.publish_many("orders", [b'{"total": %d}' % number for number in range(20)])

    with mock.patch.object(nsq, "publish_many", side_effect=simplensq.PublishError("down")):
        with pytest.raises(simplensq.PublishError):
            follow(changed(TRANSFORM, "dead_letter=", "retry_delay=0, limit=20, dead_letter="), nsq)
    nsq.close()

    nsq = cluster.client()
    nsq.publish_many("orders", bad)
    follow(changed(TRANSFORM, "dead_letter=", "limit=23, dead_letter="), nsq)
    assert sorted(drain(nsq, "totals", limit=20)) == sorted(numbered(20))
    assert sorted(drain(nsq, "orders.dead", limit=3)) == bad
    cluster.wait_drained("orders", "totals")


def test_an_urgent_message_is_handled_while_every_bulk_thread_is_busy(cluster):
    nsq, started, urgent_done = cluster.client(), [], threading.Event()
    nsq.admin.create_channel("mail.urgent", "sender")
    nsq.publish_many("mail.bulk", numbered(100))

    def handle(message):
        started.append(message.topic)
        if message.topic == "mail.urgent":
            urgent_done.set()
        else:
            urgent_done.wait(20)
            sys.exit()

    worker = in_background(follow, URGENT, nsq, handle)
    eventually(lambda: len(started) == 4)
    nsq.publish("mail.urgent", b"now")
    assert isinstance(worker.exception(15), SystemExit)
    assert started == ["mail.bulk"] * 4 + ["mail.urgent"]
    cluster.wait_drained("mail.urgent", "sender")


def test_all_nodes_waits_on_a_node_that_has_never_had_the_topic(cluster):
    nsq, handled = cluster.client(), []
    used, unused = cluster.nsqds
    used.admin.create_topic("alerts")
    with nsq.subscribe("alerts", "usual"):
        assert not unused.admin.stats().topics

    worker = in_background(follow, changed(ALL_NODES, "True", "True, limit=1"), nsq, handled.append)
    eventually(lambda: len(consumers(cluster, "alerts", "pager")) == 2)
    cluster.client(nsqd=unused.tcp_address).publish("alerts", b"fire")
    worker.result(15)
    assert [(each.nsqd, each.body) for each in handled] == [(unused.tcp_address, b"fire")]


def test_the_asyncio_recipe_never_blocks_the_loop_and_ends_its_jobs_when_cancelled(cluster):
    nsq, invoices = cluster.client(), cluster.spy("invoices")
    nsq.publish_many("orders", numbered(8))
    names = follow(changed(ASYNCIO, "asyncio.run(consume())", ""), nsq)
    publish, publishing, may_publish = nsq.publish, threading.Event(), threading.Event()
    bill, started = names["bill"], []

    def blocked_publish(*arguments):
        """It returns only if the event loop runs meanwhile."""
        publishing.set()
        assert may_publish.wait(10)
        publish(*arguments)

    async def noted_bill(body):
        started.append(body)
        await bill(body)

    async def main():
        task = asyncio.create_task(names["consume"]())
        while not (len(started) == 8 and publishing.is_set()):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.sleep(0.05)
        assert not task.done()
        may_publish.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    names["bill"] = noted_bill
    with mock.patch.object(nsq, "publish", blocked_publish):
        asyncio.run(asyncio.wait_for(main(), 20))
    assert sorted(invoices.wait_for(8)) == [b"invoice for " + body for body in numbered(8)]
    assert not +totals(cluster, "orders", "billing")


def test_the_django_recipe_is_the_code_that_the_example_project_tests():
    """``test_examples.test_django_project`` runs it, with commits, rollbacks and workers."""

    def code(source):
        return [line for line in source.splitlines() if line and '"""' not in line]

    assert code(DJANGO) == code((ROOT / "examples/django_project/shop/jobs.py").read_text())
