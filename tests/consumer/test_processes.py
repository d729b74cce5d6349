"""Handlers in worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from simplensq import Client
from tests.consumer import handlers
from tests.support import direct, eventually, in_background, numbered, output_of, python, totals
from tests.support.stubs import FakeNsqd

pytestmark = pytest.mark.one_backend

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and process groups")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and F_SETSIG")

SERVICE = """
import functools, signal, sys, simplensq
from tests.consumer import handlers
address, topic, handler, folder, time_limit = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
with simplensq.Client(address) as nsq:
    messages = nsq.subscribe(topic, "c", retry_delay=lambda message: 600)
    signal.signal(signal.SIGTERM, lambda *_: messages.stop())
    handler = functools.partial(getattr(handlers, handler), folder)
    try:
        messages.run(handler, processes=2, time_limit=float(time_limit))
    except KeyboardInterrupt:
        sys.exit(130)
"""


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(lookupds=0)


@pytest.fixture
def start_service(cluster, topic, tmp_path):
    started = []

    def start(handler, time_limit=60):
        arguments = [cluster.nsqds[0].tcp_address, topic, handler, tmp_path, str(time_limit)]
        service = subprocess.Popen(
            [sys.executable, "-W", "error", "-c", SERVICE, *arguments],
            cwd=Path(__file__).parents[2],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(service)
        return service

    yield start
    for service in started:
        with service:
            service.kill()


def tries(folder):
    """Map each body to the processes that have tried it."""
    return {path.name: path.read_text().split() for path in folder.iterdir()}


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_each_failure_is_charged_to_its_own_message(cluster, topic, tmp_path, caplog):
    bad = ["hang", "touch", "exit", "kill", "raise", "unpicklable", "unprintable", "reworded"]
    good = ["slow 1", "slow 2", *map(str, range(40))]
    nsq, dead = direct(cluster), []
    nsq.publish_many(topic, [*good[:2], *bad, *good[2:]])
    options = {"max_attempts": 1, "dead_letter": dead.append, "idle_timeout": 0.1}
    with nsq.subscribe(topic, "c", **options) as messages:
        messages.run(partial(handlers.obey, tmp_path), processes=3, time_limit=1.5)

    assert {body: len(pids) for body, pids in tries(tmp_path).items()} == dict.fromkeys(
        bad + good, 1
    )
    errors = {each.body.decode(): f"{type(each.error).__name__}: {each.error}" for each in dead}
    assert errors.pop("kill").startswith("ChildProcessError: the worker process")
    assert errors == {
        "hang": "TimeoutError: the handler was killed at its time_limit of 1.5 s",
        "touch": "TimeoutError: the handler was killed at its time_limit of 1.5 s",
        "exit": "ChildProcessError: the worker process exited with code 3",
        "raise": "KeyError: 'tea'",
        "unpicklable": "Unpicklable: no name",
        "unprintable": "Unprintable: ",
        "reworded": "Reworded: no name",
    }
    assert any(isinstance(each.error, KeyError) for each in dead)
    assert 'handlers.py", line' in caplog.text
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["in_flight"] == 0
    assert not multiprocessing.active_children()


def test_a_handler_may_acknowledge_its_own_message_and_no_other(cluster, topic):
    nsq, dead = direct(cluster), []
    nsq.publish_many(topic, ["late", "next", "by id", "reject", "finish"])
    with nsq.subscribe(topic, "c", limit=5, dead_letter=dead.append, max_in_flight=1) as messages:
        messages.run(partial(handlers.acknowledge, nsq), processes=1)
    assert [(each.body, repr(each.error)) for each in dead] == [(b"reject", "Reject('no')")]
    assert +totals(cluster, topic) == {"deferred": 1, "requeue_count": 1}


def test_a_process_that_dies_with_no_message_fails_none(cluster, topic, tmp_path, caplog):
    nsq = direct(cluster)
    with nsq.subscribe(topic, "c", limit=2) as messages:
        done = in_background(partial(messages.run, partial(handlers.obey, tmp_path), processes=1))
        nsq.publish(topic, "first")
        eventually(lambda: messages.stats.finished)
        (child,) = multiprocessing.active_children()
        child.kill()
        eventually(lambda: not multiprocessing.active_children())
        nsq.publish(topic, "second")
        done.result(20)
    assert len({pid for (pid,) in tries(tmp_path).values()}) == 2
    assert not caplog.text


def test_a_handler_that_has_not_run_ends_the_run(cluster, topic):
    nsq = direct(cluster)
    nsq.publish(topic, "x")
    with nsq.subscribe(topic, "c") as messages, pytest.raises(TypeError, match="generator"):
        messages.run(handlers.return_a_generator, processes=1)
    assert totals(cluster, topic)["depth"] == 1


@pytest.mark.parametrize(
    ("handler", "options", "reason"),
    [
        (lambda message: None, {"processes": 2}, "cannot go to a worker process.*top level"),
        (print, {"time_limit": 5}, "time_limit needs processes"),
        (print, {"processes": 2, "workers": 2}, "not both"),
        (print, {"processes": 0}, "processes must be at least 1"),
        (print, {"processes": 1, "time_limit": 0}, "time_limit must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_fetched(handler, options, reason):
    with FakeNsqd() as server, Client(server.address) as nsq:
        with pytest.raises((TypeError, ValueError), match=reason):
            nsq.subscribe("t", "c").run(handler, **options)
    assert b"RDY 1" not in server.commands


UNGUARDED = """
import sys, simplensq
def handle(message): pass
simplensq.Client(sys.argv[1]).subscribe("t", "c").run(handle, processes=1)
"""


@pytest.mark.parametrize(
    ("is_file", "reason"), [(True, "if __name__ == '__main__'"), (False, "cannot load the handler")]
)
def test_a_handler_that_a_process_cannot_load_is_a_clear_error(is_file, reason, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    with FakeNsqd() as server:
        command = [sys.executable, *([script] if is_file else ["-c", UNGUARDED]), server.address]
        run = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert reason in run.stderr.splitlines()[-1]
    assert b"RDY 1" not in server.commands


@posix
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_running_handlers_end(start_service, cluster, topic, tmp_path, number, code):
    direct(cluster).publish_many(topic, [b"slow " + each for each in numbered(20)])
    service = start_service("obey")
    eventually(lambda: len(tries(tmp_path)) >= 2 and all(tries(tmp_path).values()))
    for pid in {service.pid, *(int(pid) for (pid,) in tries(tmp_path).values())}:
        os.kill(pid, number)  # systemd signals every process of a service.
    assert (service.communicate(timeout=20)[1], service.returncode) == ("", code)
    counts = totals(cluster, topic)
    assert counts["depth"] == 20 - len(tries(tmp_path)) > 0
    assert counts["in_flight"] == counts["deferred"] == 0


@linux
@pytest.mark.parametrize("end", ["time limit", "parent killed", "second Ctrl-C", "SIGTERM"])
def test_no_process_is_left_behind(start_service, cluster, topic, tmp_path, end):
    direct(cluster).publish(topic, end)
    service = start_service("spin_beside_a_subprocess", 1 if end == "time limit" else 60)
    eventually((tmp_path / "pids").exists)
    if end == "parent killed":
        service.kill()
    if end == "SIGTERM":
        service.terminate()
    while end == "second Ctrl-C" and service.poll() is None:
        service.send_signal(signal.SIGINT)
        time.sleep(0.5)
    eventually(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))
    if end == "second Ctrl-C":
        assert +totals(cluster, topic) == {"depth": 1, "requeue_count": 1}


def test_a_run_on_a_daemon_thread_does_not_hold_up_the_exit(cluster, topic, tmp_path):
    direct(cluster).publish(topic, "hang")
    source = """
        import functools, os, sys, threading, time, simplensq
        from tests.consumer.handlers import obey
        address, topic, folder = sys.argv[1:]
        run = simplensq.Client(address).subscribe(topic, "c").run
        run = functools.partial(run, functools.partial(obey, folder), processes=1)
        threading.Thread(target=run, daemon=True).start()
        while not os.listdir(folder):
            time.sleep(0.01)
    """
    output_of(python(source, cluster.nsqds[0].tcp_address, topic, tmp_path), timeout=20)
    assert totals(cluster, topic)["depth"] == 1
