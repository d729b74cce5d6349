"""What holds for every kind of worker: one thread, several threads, processes and the bus."""

import gc
import os
import signal
import sys
import threading
import time
from functools import partial

import pytest

from simplensq import Bus, RemoteError
from tests.support import (
    consumers,
    direct,
    eventually,
    needs_posix,
    numbered,
    output_of,
    python,
    totals,
)
from tests.workers import handlers

pytestmark = pytest.mark.one_backend

KINDS = {"one thread": {}, "threads": {"workers": 2}, "processes": {"processes": 1}}
each_kind = pytest.mark.parametrize("kind", KINDS)
with_the_bus = pytest.mark.parametrize("kind", [*KINDS, "bus"])

PROGRAM = """
import signal, sys, time, types, simplensq
from tests.workers import handlers
nsq = simplensq.Client(sys.argv[1])
{setup}
try:
    if {kind!r} == "bus":
        bus = simplensq.Bus(nsq, group="c", encode=bytes, decode=bytes)
        as_message = lambda body: types.SimpleNamespace(body=body, finish=int)
        bus.process(sys.argv[2], lambda body, subject: handler(as_message(body)), **options)
        stop = bus.stop
        bus.run()
    else:
        jobs = nsq.subscribe(sys.argv[2], "c", **options)
        stop = jobs.stop
        jobs.run(handler, **{arguments})
except SystemExit:
    assert bus._closed if {kind!r} == "bus" else jobs.stats.state == "disconnected"
    raise
finally:
    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(lookupds=0)


@pytest.fixture
def start_program(cluster, topic):
    """`setup` is source that defines `handler` and the subscription's `options`."""
    started = []

    def start(kind, setup):
        source = PROGRAM.format(kind=kind, setup=setup, arguments=KINDS.get(kind))
        started.append(python(source, cluster.nsqds[0].tcp_address, topic))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def obeying(folder):
    return f"import functools; handler = functools.partial(handlers.obey, {str(folder)!r})"


def is_drained(cluster, topic):
    return (+totals(cluster, topic)).keys() <= {"requeue_count"}


def dead_letters(cluster, topic, kind, handler, bodies):
    """Give each body one try, and return the errors of those that fail."""
    nsq, errors = direct(cluster), {}
    nsq.publish_many(topic, bodies)
    options = {"max_attempts": 1, "backoff": None}
    options["dead_letter"] = lambda message: errors.update({message.body: message.error})
    with nsq.subscribe(topic, "c", limit=len(bodies), **options) as messages:
        messages.run(handler, **KINDS[kind])
    assert is_drained(cluster, topic)
    return errors


@each_kind
def test_an_exception_that_is_no_exit_fails_only_its_message(cluster, topic, tmp_path, kind):
    handler = partial(handlers.obey, tmp_path)
    errors = dead_letters(cluster, topic, kind, handler, ["1", "cancelled", "2", "3"])
    assert {body: type(error) for body, error in errors.items()} == {
        b"cancelled": handlers.Cancelled
    }


def test_the_bus_outlives_such_an_exception_in_each_kind_of_handler(cluster, topic, caplog):
    def cancel(*_):
        raise handlers.Cancelled

    with Bus(direct(cluster)) as bus:
        bus.process(f"{topic}.job", cancel, max_attempts=1, dead_letter=(dead := []).append)
        bus.subscribe(f"{topic}.job", cancel)
        bus.listen(topic, cancel)
        bus.start()
        bus.publish(f"{topic}.job", 1)
        eventually(lambda: dead and "a subscriber failed" in caplog.text)
        with pytest.raises(RemoteError, match="Cancelled"):
            bus.request(topic)


@pytest.mark.parametrize("kind", ["one thread", "processes"])
def test_the_locals_of_a_failed_job_are_freed_at_once(cluster, topic, kind):
    try:
        errors = dead_letters(cluster, topic, kind, handlers.fail_with_data, numbered(4))
    finally:
        gc.enable()  # The handler has disabled it.
    assert [error.args for error in errors.values()] == [(0,)] * 4


def test_a_generator_that_has_caught_the_error_goes_on(cluster, topic):
    def catch():
        while True:
            try:
                raise OSError
            except OSError as error:
                yield error

    errors = catch()
    found = dead_letters(cluster, topic, "one thread", lambda _: handlers.fail(next(errors)), ["x"])
    assert type(found[b"x"]) is type(next(errors)) is OSError


@each_kind
def test_a_handler_that_returns_false_gets_one_warning(cluster, topic, kind, caplog):
    assert dead_letters(cluster, topic, kind, callable, numbered(20)) == {}
    assert ["returned False" in record.getMessage() for record in caplog.records] == [True]


@needs_posix("fork")
@with_the_bus
def test_a_forked_child_reports_nothing_and_can_be_terminated(start_program, cluster, topic, kind):
    codes = {"raises": 1, "exits": 7, "returns": 0, "finishes": 0, "terminated": -signal.SIGTERM}
    direct(cluster).publish_many(topic, [b for key in codes for b in (f"child {key}", "good")])
    setup = """
import os
handler = handlers.fork
report = lambda each: os.write(1, b"%s %r\\n" % (each.body, each.error))
options = dict(max_attempts=1, backoff=None, dead_letter=report)
"""
    program = start_program(kind, setup)
    eventually(lambda: consumers(cluster, topic) and is_drained(cluster, topic), timeout=30)
    assert len(consumers(cluster, topic)) == 1
    program.terminate()
    lines = output_of(program, 143).splitlines()
    expected = [f"child {key} ValueError({code})" for key, code in codes.items()]
    assert sorted(lines) == sorted([*expected, "True"])


@needs_posix("fork")
@pytest.mark.parametrize("kind", ["one thread", "processes"])
def test_a_fork_beside_a_worker_under_gevent_harms_neither(cluster, topic, tmp_path, kind):
    pytest.importorskip("gevent")
    direct(cluster).publish(topic, "slow")
    source = f"""
        from gevent import monkey; monkey.patch_all()
        import atexit, functools, os, sys, time, simplensq
        from tests.workers.handlers import obey
        jobs = simplensq.Client(sys.argv[1]).subscribe(sys.argv[2], "c", limit=1)
        with jobs.start(functools.partial(obey, sys.argv[3]), **{KINDS[kind]}):
            while not os.listdir(sys.argv[3]):
                time.sleep(0.01)
            if not (pid := os.fork()):
                atexit._run_exitfuncs()
                time.sleep(0.6)
                os._exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print(*jobs.stats[:3])
    """
    program = python(source, cluster.nsqds[0].tcp_address, topic, tmp_path)
    assert output_of(program).splitlines() == ["7", "1 1 0"]


@needs_posix("signals between processes")
@with_the_bus
def test_sigterm_lets_running_handlers_end(start_program, cluster, topic, tmp_path, kind):
    direct(cluster).publish_many(topic, [b"slow " + each for each in numbered(20)])
    program = start_program(kind, f"{obeying(tmp_path)}; options = {{}}")
    eventually(lambda: any(tmp_path.iterdir()))
    program.terminate()
    assert (*program.communicate(timeout=20), program.returncode) == ("True\n", "", 143)
    counts = totals(cluster, topic)
    assert counts["depth"] == 20 - len(list(tmp_path.iterdir())) > 0
    assert counts["in_flight"] == counts["deferred"] == 0


@needs_posix("signals between processes")
@with_the_bus
def test_a_second_sigterm_does_not_wait(start_program, cluster, topic, tmp_path, kind):
    direct(cluster).publish(topic, "hang")
    program = start_program(kind, f"{obeying(tmp_path)}; options = {{}}")
    eventually(lambda: any(tmp_path.iterdir()))
    program.terminate()
    time.sleep(0.5)
    assert program.poll() is None
    program.terminate()
    output_of(program, 143, timeout=10)
    assert +totals(cluster, topic) == {"depth": 1, "requeue_count": 1}


@needs_posix("signals between processes")
@pytest.mark.parametrize("kind", ["threads", "bus"])
def test_a_sigterm_handler_of_the_program_is_left_alone(
    start_program, cluster, topic, tmp_path, kind
):
    direct(cluster).publish(topic, "x")
    own = "signal.signal(signal.SIGTERM, lambda *_: stop())"
    program = start_program(kind, f"{obeying(tmp_path)}; options = {{}}; {own}")
    eventually(lambda: any(tmp_path.iterdir()))
    program.terminate()
    assert output_of(program) == "False\n"


@pytest.mark.parametrize("workers", [1, 3])
def test_the_initializer_runs_once_in_each_thread(cluster, topic, workers):
    nsq, threads, local = direct(cluster), [], threading.local()
    nsq.publish_many(topic, numbered(30))

    def initialize():
        local.is_ready = True
        threads.append(threading.current_thread())

    with nsq.subscribe(topic, "c", limit=30) as messages:
        messages.run(lambda message: local.is_ready, workers=workers, initializer=initialize)
        assert messages.stats.finished == 30
    assert len(threads) == len(set(threads)) == workers


def test_a_process_runs_the_initializer_before_it_imports_the_handler(
    cluster, topic, tmp_path, monkeypatch
):
    (tmp_path / "needs_setup.py").write_text(
        f"import os\nassert os.getpid() == {os.getpid()} or "
        f"os.path.exists({str(tmp_path / 'starts')!r})\ndef handle(message): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "needs_setup", raising=False)
    from needs_setup import handle

    nsq = direct(cluster)
    nsq.publish(topic, "x")
    with nsq.subscribe(topic, "c", limit=1) as messages:
        messages.run(handle, processes=1, initializer=partial(handlers.prepare, tmp_path))
        assert messages.stats.finished == 1


@each_kind
def test_an_initializer_that_fails_ends_the_run(cluster, topic, kind):
    nsq = direct(cluster)
    nsq.publish(topic, "x")
    with nsq.subscribe(topic, "c") as messages, pytest.raises(OSError, match="no database"):
        messages.run(
            print, initializer=partial(handlers.fail, OSError("no database")), **KINDS[kind]
        )
    assert +totals(cluster, topic) == {"depth": 1}


@each_kind
def test_leaving_start_waits_for_the_handler_and_closes(cluster, topic, tmp_path, kind):
    nsq = direct(cluster)
    nsq.publish(topic, "slow")
    with nsq.subscribe(topic, "c").start(partial(handlers.obey, tmp_path), **KINDS[kind]) as jobs:
        eventually(lambda: any(tmp_path.iterdir()))
    assert (jobs.stats.finished, jobs.stats.state) == (1, "disconnected")
    assert is_drained(cluster, topic)


def test_start_logs_a_failure_at_once_and_raises_it_at_its_exit(cluster, topic, caplog):
    nsq = direct(cluster)
    nsq.publish(topic, "x")
    worker = nsq.subscribe(topic, "c").start(handlers.return_a_generator)
    eventually(lambda: "returned a generator" in caplog.text)
    with pytest.raises(TypeError, match="returned a generator"), worker:
        pass
    assert totals(cluster, topic)["depth"] == 1
