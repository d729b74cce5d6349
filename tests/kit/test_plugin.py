"""The pytest plugin, as another project sees it."""

import os
import subprocess
import sys

import pytest

from simplensq._wire import names
from tests.support import stored

pytest_plugins = ["pytester"]

# pytester changes the home folder, where Docker may keep its Compose plugin.
DOCKER_CONFIG = os.environ.get("DOCKER_CONFIG", os.path.expanduser("~/.docker"))

ROUND_TRIP = """
import pytest, simplensq

@pytest.mark.parametrize("body", [b"a", b"b", b"c"])
def test_round_trip(nsq, nsq_topic, nsq_cluster, body):
    assert nsq_cluster.backend == "embedded"
    nsq.publish(nsq_topic, body)
    assert next(nsq.subscribe(nsq_topic, "c", idle_timeout=10)).body == body

@pytest.mark.parametrize("body", [b"a", b"b", b"c"])
def test_fixed_names(nsq_spy, nsq, nsq_env, body):
    assert list(nsq_env) == ["NSQLOOKUPD_HTTP_ADDRESSES"]
    assert not nsq.admin.stats().topic("orders")
    spy = nsq_spy("orders")
    with simplensq.Client.from_env() as client:
        client.publish("orders", body)
    assert spy.wait_for(1) == [body]
"""


def test_the_fixtures_work_with_no_setup(pytester, monkeypatch):
    monkeypatch.setenv("NSQD_TCP_ADDRESSES", "127.0.0.1:1")  # nsq_env must unset this.
    pytester.makepyfile(ROUND_TRIP)
    result = pytester.runpytest_subprocess("--nsq-backend=embedded", "-n2")
    result.assert_outcomes(passed=6)
    result.stdout.fnmatch_lines(["nsq backend: embedded"])


APP = """
import simplensq
nsq = simplensq.Client.from_env(spool="spool.db", timeout=0.5, client_id="app")
pipe, admin, bus = nsq.pipeline(), nsq.admin, simplensq.Bus(nsq)
"""
TESTS_OF_THE_APP = """
import subprocess, sys, pytest, simplensq, app

def test_an_outage_goes_to_a_spool_of_the_test(nsq_env, nsq_cluster):
    nsq_cluster.nsqds[0].stop()
    app.nsq.publish("t", b"spooled")
    assert len(app.nsq.spool) == 1

@pytest.mark.parametrize("closes", [False, True, False])
def test_all_that_it_had_made_follows(nsq_env, nsq_spy, closes):
    spy = nsq_spy("t")
    app.nsq.publish("t", b"plain")
    app.pipe.publish("t", b"piped")
    app.pipe.flush()
    app.bus.publish("t", 1)
    app.nsq.spool.flush()
    assert spy.wait_for(3) == [b"plain", b"piped", b"1"]
    assert app.admin.stats().nodes[0].stats.producers[0].client_id == "app"
    app.pipe.publish("t", b"not flushed")
    if closes:
        app.nsq.close()

def test_a_later_import_leaves_the_real_spool_too(nsq_env, tmp_path):
    subprocess.run([sys.executable, "-c", "import app; app.nsq.spool.flush()"], check=True)
    assert len(simplensq.Client.from_env(spool="spool.db").spool) == 0
    assert tmp_path.name in repr(simplensq.Client.from_env(spool=tmp_path / "s").spool)

def test_afterwards_it_has_its_own_addresses_and_spool(request):
    assert len(app.nsq.spool) == 1
    with app.nsq.subscribe("own", "c"), pytest.raises(simplensq.NSQError, match="from before"):
        request.getfixturevalue("nsq_env")
    app.pipe.publish("own", b"x")
    app.nsq.close()
"""


def test_a_client_that_was_made_at_import_does_not_reach_the_cluster_of_the_shell(
    make_cluster, backend, pytester, monkeypatch
):
    monkeypatch.setenv("DOCKER_CONFIG", DOCKER_CONFIG)
    cluster = make_cluster(lookupds=0)
    (real,) = cluster.nsqds
    real.stop()
    with cluster.client(spool="spool.db", timeout=0.02) as nsq:
        nsq.publish("own", b"waiting for the real cluster")
    real.start()
    monkeypatch.setenv("NSQD_TCP_ADDRESSES", real.tcp_address)
    pytester.makepyfile(app=APP, test_app=TESTS_OF_THE_APP)
    inner = "embedded" if backend == "compose" else backend
    pytester.runpytest_subprocess(f"--nsq-backend={inner}").assert_outcomes(passed=6)
    assert (stored(real, "t"), stored(real, "own")) == (0, 2)


def test_a_missing_backend_fails_only_the_tests_that_need_it(pytester, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    pytester.makepyfile("def test_with(nsq): pass\ndef test_without(nsq_topic): pass")
    result = pytester.runpytest_subprocess("--nsq-backend=binary")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*BackendUnavailable*nsqd on PATH*"])


def test_pytest_may_be_started_by_a_program_that_has_imported_the_package(pytester):
    # pytest finds the package in the list of installed files, which an editable install lacks.
    pytester.makeconftest("import pytest; pytest.register_assert_rewrite('simplensq')")
    pytester.makepyfile("def test_it(): pass")
    result = pytester.runpython_c("import simplensq, pytest; exit(pytest.main(['-W', 'error']))")
    assert result.ret == 0


def test_loading_it_and_printing_the_header_import_nothing_heavy():
    program = """
import sys, types, pytest
before = set(sys.modules)
from simplensq.testing import _plugin as plugin
print(plugin.pytest_report_header(types.SimpleNamespace(getoption={"nsq_backend": "auto"}.get)))
print(*set(sys.modules) - before)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    header, modules = output.splitlines()
    assert header.startswith("nsq backend: auto (")
    heavy = {"http.client", "docker", "asyncio", "ssl", "simplensq.testing.embedded"}
    assert not heavy & set(modules.split())


@pytest.mark.parametrize("label", ["spaces, slashes/and ünïcode " * 5])
def test_a_topic_is_valid_whatever_the_name_of_the_test(nsq_topic, label):
    assert names.is_valid(nsq_topic + "x" * 20)
