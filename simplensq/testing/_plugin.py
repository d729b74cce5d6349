"""The pytest plugin. pytest loads it in every run, so it does nothing until a fixture is used."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from simplensq import testing
from simplensq.testing import _backends as backends

if TYPE_CHECKING:
    from simplensq import Client
    from simplensq.testing._cluster import Cluster
    from simplensq.testing._spy import Spy


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("simplensq")
    group.addoption(
        "--nsq-backend",
        choices=("auto", *backends.NAMES),
        default="auto",
        help="what runs NSQ for the nsq fixtures (default: auto, which is the programs on PATH, "
        "else Docker if it has the image, else the embedded server)",
    )
    group.addoption(
        "--nsq-compose-file",
        action="append",
        metavar="FILE",
        help="the Compose file to run; repeat the option to add override files. With it, "
        "--nsq-backend=auto means compose (default: the file that 'docker compose' finds, "
        "else the one that 'simplensq compose' prints)",
    )


def pytest_report_header(config: pytest.Config) -> str:
    backend = _backend(config)
    if backend == "auto":
        backend = f"auto ({backends.describe_auto()})"
    return f"nsq backend: {backend}"


def _backend(config: pytest.Config) -> str:
    backend: str = config.getoption("nsq_backend")
    return "compose" if backend == "auto" and config.getoption("nsq_compose_file") else backend


@pytest.fixture(scope="session")
def nsq_cluster(pytestconfig: pytest.Config) -> Iterator[Cluster]:
    """One nsqd and one nsqlookupd for the whole session, or for each xdist worker."""
    folder = pytestconfig.invocation_params.dir
    files = [folder / file for file in pytestconfig.getoption("nsq_compose_file") or ()]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # Compose looks for its file here, even if a fixture has left.
        cluster = testing.Cluster(backend=_backend(pytestconfig), compose_file=files)
    with cluster:
        yield cluster


@pytest.fixture
def nsq(nsq_cluster: Cluster, _nsq_after_test: ExitStack) -> Iterator[Client]:
    """A client of ``nsq_cluster``, closed after the test."""
    with nsq_cluster.client() as client:
        yield client


@pytest.fixture
def nsq_topic(request: pytest.FixtureRequest) -> str:
    """A topic name that no other test has. You can add up to 20 characters to it."""
    test = re.sub(r"[^A-Za-z0-9_]+", "_", request.node.name)
    return f"{test[:31]}-{os.urandom(6).hex()}"


@pytest.fixture
def nsq_env(
    nsq_cluster: Cluster,
    monkeypatch: pytest.MonkeyPatch,
    tmp_path_factory: pytest.TempPathFactory,
    _nsq_after_test: ExitStack,
) -> dict[str, str]:
    """Point ``Client.from_env()`` and the ``simplensq`` command at ``nsq_cluster``.

    This also works for subprocesses, and for clients that ``from_env`` made before the test. None
    of them uses its real spool. After the test, ``nsq_cluster.reset()`` deletes the topics.
    The value of the fixture is a dict of the environment variables that name the cluster.
    """
    from simplensq.testing._stand_ins import redirect_clients

    nsq_cluster._check_not_shared()
    _nsq_after_test.callback(nsq_cluster.reset)
    redirect_clients(nsq_cluster, tmp_path_factory.getbasetemp(), _nsq_after_test)
    variables = nsq_cluster._environment()
    for name, value in variables.items():
        if value:
            monkeypatch.setenv(name, value)
        else:
            monkeypatch.delenv(name, raising=False)
    return {name: value for name, value in variables.items() if value}


@pytest.fixture
def nsq_spy(nsq_cluster: Cluster, _nsq_after_test: ExitStack) -> Iterator[Callable[[str], Spy]]:
    """A function that takes a topic, and returns a ``Spy`` that records its messages."""
    with ExitStack() as spies:

        def make_spy(topic: str) -> Spy:
            spy = nsq_cluster.spy(topic)
            spies.callback(spy.close)
            return spy

        yield make_spy


@pytest.fixture
def _nsq_after_test(nsq_cluster: Cluster) -> Iterator[ExitStack]:
    """Runs the reset after ``nsq`` is closed, whatever the order of a test's arguments.

    A subscription that is still open would create its topic again.
    """
    with ExitStack() as stack:
        yield stack
