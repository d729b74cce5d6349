"""Fixtures. A test that needs a server runs once on each backend chosen for the run."""

import itertools
import os
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from simplensq.testing import BackendUnavailable, Cluster, available_backends
from tests.support import join_background
from tests.support.compose import copy_our_file, project_folder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if os.name == "nt" and not find_spec("docker"):  # It does not install on a free-threaded Python.
    collect_ignore_glob = ["kit/test_backends.py", "kit/test_compose*.py"]

_backends_run = set()
_serial = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--require-nsq",
        action="store_true",
        help="fail at once if a test would fall back to the embedded server",
    )


def pytest_configure(config):
    if not config.getoption("require_nsq"):
        return
    if config.getoption("nsq_backend") == "embedded":
        raise pytest.UsageError("--require-nsq cannot be used with --nsq-backend=embedded")
    # Samples, examples and the comparisons with the embedded server look for NSQ's programs,
    # whatever the backend. A backend that is named never falls back, so it needs no check here.
    if "binary" not in available_backends():
        raise pytest.UsageError(
            "--require-nsq needs a POSIX system with nsqd and nsqlookupd on PATH"
        )


@cache  # Asking Docker again for each test function would take seconds.
def _backends(config):
    """The one asked for, or else those that are here and start in a moment."""
    if (chosen := config.getoption("nsq_backend")) != "auto":
        return [chosen]
    return [name for name in available_backends() if name in ("binary", "embedded")]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        count = 1 if metafunc.definition.get_closest_marker("one_backend") else None
        backends = _backends(metafunc.config)[:count]
        metafunc.parametrize("backend", backends, indirect=True, scope="session")


def pytest_runtest_logreport(report):
    if report.when == "call" and not report.skipped:
        _backends_run.update(value for name, value in report.user_properties if name == "backend")


def pytest_terminal_summary(terminalreporter):
    names = ", ".join(sorted(_backends_run)) or "none"
    terminalreporter.write_line(f"NSQ backends that ran: {names}")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in (
        "NSQD_TCP_ADDRESSES",
        "NSQLOOKUPD_HTTP_ADDRESSES",
        "NSQ_AUTH_SECRET",
        "NSQ_LOOKUPD_TOKEN",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _join_background():
    yield
    join_background()


@pytest.fixture(scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def _compose_project(backend, tmp_path_factory):
    """On the compose backend, this worker's copy of our file, and a cluster that keeps it up."""
    if backend != "compose":
        yield (), None
        return
    file = project_folder(tmp_path_factory.getbasetemp()) / "docker-compose.yml"
    with ExitStack() as stack:
        copy_our_file(file, stack)
        yield file, stack.enter_context(Cluster(backend=backend, compose_file=file))


@pytest.fixture
def make_cluster(backend, _compose_project, record_property):
    """Start clusters that end with the test. Skips if the backend cannot give what is asked."""
    record_property("backend", backend)
    file, shared = _compose_project
    with ExitStack() as stack:

        def start(**options):
            return stack.enter_context(Cluster(backend=backend, compose_file=file, **options))

        def make(**options):
            if not shared:
                return start(**options)
            try:
                # Another cluster does the reset, so that it comes after the clients are closed.
                # That cluster must have every nsqd that the test uses.
                stack.callback((start(**options) if options.get("nsqds", 1) > 1 else shared).reset)
                return start(**options)
            except BackendUnavailable as error:
                pytest.skip(str(error))

        yield make


@pytest.fixture
def topic():
    """A name that no other test uses, even on servers that they share."""
    return f"t{os.getpid()}-{next(_serial)}-{os.urandom(3).hex()}"
