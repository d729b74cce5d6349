"""Fixtures. A test that needs a server runs once on each backend chosen for the run."""

import itertools
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from simplensq.testing import BackendUnavailable, Cluster, available_backends

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_backends_run = set()
_serial = itertools.count()


def _backends(config):
    """The one asked for, or else those that are here and start in a moment."""
    if (chosen := config.getoption("nsq_backend")) != "auto":
        return [chosen]
    return [name for name in available_backends() if name in ("binary", "embedded")]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), indirect=True, scope="session")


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


@pytest.fixture(scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def _running_services(backend):
    """Keep the compose services up between tests, which then borrow them."""
    with ExitStack() as stack:
        if backend == "compose":
            stack.enter_context(Cluster(backend=backend))
        yield


@pytest.fixture
def make_cluster(backend, _running_services, record_property):
    """Start clusters that end with the test. Skips if the backend cannot give what is asked."""
    record_property("backend", backend)
    with ExitStack() as stack:

        def make(**options):
            try:
                return stack.enter_context(Cluster(backend=backend, **options))
            except BackendUnavailable as error:
                if backend != "compose":
                    raise
                pytest.skip(str(error))

        yield make


@pytest.fixture
def topic():
    """A name that no other test uses, even on servers that they share."""
    return f"t{os.getpid()}-{next(_serial)}-{os.urandom(3).hex()}"
