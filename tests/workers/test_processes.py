"""Handlers in worker processes."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from simplensq import Client
from tests.support import direct, eventually, in_background, numbered, output_of, python, totals
from tests.support.stubs import FakeNsqd
from tests.workers import handlers

pytestmark = pytest.mark.one_backend

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and process groups")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and F_SETSIG")

SERVICE = """
import functools, signal, sys, simplensq
from tests.workers import handlers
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
        if sys.platform == "linux":
            return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
        if sys.platform == "win32":
            import _winapi

            handle = subprocess.Handle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(pid)))
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
    except OSError:
        return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def test_each_failure_is_charged_to_its_own_message(cluster, topic, tmp_path, caplog):
    bad = ["hang", "touch", "exit", "kill", "raise", "unpicklable", "unprintable", "reworded"]
    bad.append("cancelled")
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
        "cancelled": "Cancelled: stop",
    }
    assert any(isinstance(each.error, KeyError) for each in dead)
    assert 'handlers.py", line' in caplog.text
    assert totals(cluster, topic)["depth"] == totals(cluster, topic)["in_flight"] == 0
    assert not any(is_running(pid) for (pid,) in tries(tmp_path).values())


def test_a_handler_may_acknowledge_its_own_message_and_no_other(cluster, topic):
    nsq, dead = direct(cluster), []
    nsq.publish_many(topic, ["late", "next", "by id", "reject", "finish"])
    with nsq.subscribe(topic, "c", limit=5, dead_letter=dead.append, max_in_flight=1) as messages:
        messages.run(partial(handlers.acknowledge, nsq), processes=1)
    assert [(each.body, repr(each.error)) for each in dead] == [(b"reject", "Reject('no')")]
    assert +totals(cluster, topic) == {"deferred": 1, "requeue_count": 1}


def test_a_process_that_dies_with_no_message_fails_none(cluster, topic, tmp_path, caplog):
    nsq, options = direct(cluster), {"initializer": partial(handlers.prepare, tmp_path)}
    messages = nsq.subscribe(topic, "c")
    with messages.start(partial(handlers.obey, tmp_path), processes=1, **options):
        nsq.publish(topic, "first")
        eventually(lambda: messages.stats.finished)
        os.kill(int(tries(tmp_path)["first"][0]), 9)
        eventually(lambda: len(tries(tmp_path)["starts"]) == 2)
        nsq.publish(topic, "second")
        eventually(lambda: messages.stats.finished == 2)
    assert messages.stats.requeued == 0
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@linux
def test_a_message_that_its_process_never_read_has_not_failed(cluster, topic, tmp_path):
    nsq, dead = direct(cluster), []
    messages = nsq.subscribe(topic, "c", max_attempts=1, dead_letter=dead.append)
    with messages.start(partial(handlers.obey, tmp_path), processes=1):
        nsq.publish(topic, "first")
        eventually(lambda: messages.stats.finished)
        os.kill(pid := int(tries(tmp_path)["first"][0]), signal.SIGSTOP)
        nsq.publish(topic, "second")
        eventually(lambda: messages.stats.busy_for > 0.2)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: messages.stats.finished == 2)
    assert (dead, len(tries(tmp_path)["second"])) == ([], 1)


@posix
def test_the_time_limit_covers_a_large_body_that_is_not_read(cluster, topic, tmp_path):
    nsq, dead = direct(cluster), []
    messages = nsq.subscribe(topic, "c", max_attempts=1, dead_letter=dead.append)
    with messages.start(partial(handlers.obey, tmp_path), processes=1, time_limit=0.5):
        nsq.publish(topic, "first")
        eventually(lambda: messages.stats.finished)
        os.kill(int(tries(tmp_path)["first"][0]), signal.SIGSTOP)
        nsq.publish(topic, bytes(1 << 20))
        assert isinstance(eventually(lambda: dead)[0].error, TimeoutError)


@pytest.mark.parametrize(
    ("fault", "logged"),
    [("hang", "had not started"), ("raise", "KeyError: 'tea'"), ("kill", "while it was starting")],
)
def test_work_resumes_when_a_process_can_start_again(
    cluster, topic, tmp_path, caplog, monkeypatch, fault, logged
):
    monkeypatch.setattr("simplensq._workers.pool._LEAST_START_LIMIT", 1)
    nsq, options = direct(cluster), {"initializer": partial(handlers.prepare, tmp_path)}
    messages = nsq.subscribe(topic, "c", retry_delay=600)
    with messages.start(partial(handlers.obey, tmp_path), processes=1, **options):
        eventually(lambda: tries(tmp_path) and messages.stats.state == "idle")
        (tmp_path / "start").write_text(fault)
        nsq.publish_many(topic, ["kill", "good"])
        eventually(lambda: logged in caplog.text, timeout=30)
        assert (messages.stats.state, messages.stats.received) == ("stalled", 1)
        (tmp_path / "start").unlink()
        eventually(lambda: messages.stats.finished, timeout=30)
        assert messages.stats.state == "idle"
    assert not any(map(is_running, tries(tmp_path)["starts"]))


def test_a_replacement_that_needs_longer_to_start_gets_it(
    cluster, topic, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("simplensq._workers.pool._LEAST_START_LIMIT", 0.4)
    monkeypatch.setattr("simplensq._workers.pool._START_LIMIT_FACTOR", 0)
    nsq, options = direct(cluster), {"initializer": partial(handlers.prepare, tmp_path)}
    messages = nsq.subscribe(topic, "c", retry_delay=600)
    with messages.start(partial(handlers.obey, tmp_path), processes=1, **options):
        eventually(lambda: tries(tmp_path) and messages.stats.state == "idle")
        (tmp_path / "start").write_text("slow")
        nsq.publish_many(topic, ["kill", "good"])
        eventually(lambda: messages.stats.finished, timeout=30)
    assert "had not started" in caplog.text


def test_stop_ends_a_start_that_hangs(cluster, topic, tmp_path):
    (tmp_path / "start").write_text("hang")
    with direct(cluster).subscribe(topic, "c") as messages:
        options = {"processes": 1, "initializer": partial(handlers.prepare, tmp_path)}
        done = in_background(partial(messages.run, print, **options))
        (pid,) = eventually(lambda: tries(tmp_path).get("starts"))
        assert messages.stats.state == "stalled"
        messages.stop()
        done.result(5)
        assert messages.stats.state == "idle"
    assert not is_running(pid)


def test_a_process_that_cannot_start_does_not_keep_the_others_from_ending(cluster, topic, tmp_path):
    nsq, options = direct(cluster), {"initializer": partial(handlers.prepare, tmp_path)}
    with nsq.subscribe(topic, "c", idle_timeout=0.3, retry_delay=600) as messages:
        messages.pause()
        run = partial(messages.run, partial(handlers.obey, tmp_path), processes=2, **options)
        done = in_background(run)
        eventually(lambda: len(tries(tmp_path).get("starts", ())) == 2)
        (tmp_path / "start").write_text("raise")
        nsq.publish_many(topic, ["kill", "good"])
        messages.resume()
        done.result(20)
        assert messages.stats[:3] == (2, 1, 1)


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
        (print, {"processes": 1, "initializer": lambda: None}, "initializer cannot go to"),
        (print, {"initializer": 5}, "initializer must be callable"),
        (print, {"time_limit": 5}, "time_limit needs processes"),
        (print, {"processes": 2, "workers": 2}, "not both"),
        (print, {"processes": 0}, "processes must be at least 1"),
        (print, {"processes": 1, "time_limit": 0}, "time_limit must be"),
    ],
)
@pytest.mark.parametrize("method", ["run", "start"])
def test_bad_arguments_are_refused_before_anything_is_fetched(handler, options, reason, method):
    with FakeNsqd() as server, Client(server.address) as nsq:
        with pytest.raises((TypeError, ValueError), match=reason):
            getattr(nsq.subscribe("t", "c"), method)(handler, **options)
    assert b"RDY 1" not in server.commands


SCRIPT = """
{top}
import os, sys, simplensq
from tests.workers import handlers
if __name__ != "__main__":
    {in_child}
def handle(message):
    handlers.obey(sys.argv[3], message)
if {guard}:
    options = dict(max_attempts=1, dead_letter=lambda each: print(each.body.decode(), flush=True))
    jobs = simplensq.Client(sys.argv[1]).subscribe(sys.argv[2], "c", limit={limit}, **options)
    jobs.run(handle, processes=1)
    {after}
"""


@pytest.fixture
def start_script(cluster, topic, tmp_path):
    """Start a program from a file, which its worker processes import."""
    started, script, folder = [], tmp_path / "script.py", tmp_path / "tries"
    folder.mkdir()

    def start(top="", in_child="pass", guard="__name__ == '__main__'", limit=1, after=""):
        script.write_text(
            SCRIPT.format(top=top, in_child=in_child, guard=guard, limit=limit, after=after)
        )
        command = [sys.executable, script, cluster.nsqds[0].tcp_address, topic, folder]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"guard": "True"}, "RuntimeError: the main script starts worker processes"),
        ({"in_child": "raise OSError('no database')"}, "OSError: no database"),
        ({"in_child": "os._exit(5)"}, "ChildProcessError: a worker process exited with code 5"),
    ],
)
def test_a_handler_that_never_loads_raises_the_true_cause(
    start_script, cluster, topic, parts, reason
):
    direct(cluster).publish(topic, "x")
    errors = start_script(**parts).communicate(timeout=30)[1]
    assert errors.splitlines()[-1].startswith(reason)
    assert ("if __name__" in errors) == ("guard" in parts)
    assert +totals(cluster, topic) == {"depth": 1}


@linux
def test_a_process_that_hangs_in_its_import_dies_with_its_parent(start_script, tmp_path):
    parent = start_script(in_child="handlers.note(sys.argv[3], 'pid'); handlers.ACTIONS['hang']()")
    (pid,) = eventually(lambda: tries(tmp_path / "tries").get("pid"))
    parent.kill()
    eventually(lambda: not is_running(pid))


REAP_ALL = """
import os, signal, threading, time
def reap():
    while True:
        try: os.wait()
        except ChildProcessError: time.sleep(0.01)
if __name__ == "__main__": threading.Thread(target=reap, daemon=True).start()
"""
HOSTS = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "children ignored": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "another reaper": REAP_ALL,
}


@posix
@pytest.mark.parametrize("host", HOSTS)
def test_each_message_gets_its_own_outcome_on_any_host(start_script, cluster, topic, host):
    if host == "gevent":
        pytest.importorskip("gevent")
    direct(cluster).publish_many(topic, ["1", "kill", "2", "raise", "slow", "exit", "3"])
    dead = output_of(start_script(HOSTS[host], limit=7)).split()
    assert sorted(dead) == ["exit", "kill", "raise"]
    assert (+totals(cluster, topic)).keys() <= {"requeue_count"}  # A slow start causes hand-backs.


@linux
def test_a_parent_that_inherits_orphans_leaves_no_zombies(start_script, cluster, topic):
    as_pid_1 = "import ctypes; __name__ == '__main__' and ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
    direct(cluster).publish_many(topic, ["orphans", "orphans"])
    parent = start_script(as_pid_1, limit=2, after="os.waitpid(-1, os.WNOHANG)")
    assert parent.communicate(timeout=30)[1].endswith("No child processes\n")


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
        from tests.workers.handlers import obey
        address, topic, folder = sys.argv[1:]
        run = simplensq.Client(address).subscribe(topic, "c").run
        run = functools.partial(run, functools.partial(obey, folder), processes=1)
        threading.Thread(target=run, daemon=True).start()
        while not os.listdir(folder):
            time.sleep(0.01)
    """
    output_of(python(source, cluster.nsqds[0].tcp_address, topic, tmp_path), timeout=20)
    assert totals(cluster, topic)["depth"] == 1
