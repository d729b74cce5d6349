"""The pytest plugin. pytest loads it in every run, so it does nothing until a fixture is used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from simplensq import testing
from simplensq.testing import backends

if TYPE_CHECKING:
    from simplensq import Client
    from simplensq.testing.cluster import Cluster


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("simplensq").addoption(
        "--nsq-backend",
        choices=("auto", *backends.NAMES),
        default="auto",
        help="what runs NSQ for the nsq fixtures (default: auto, which is the programs on PATH, "
        "else Docker if it has the image, else the embedded server)",
    )


def pytest_report_header(config: pytest.Config) -> str:
    backend = config.getoption("nsq_backend")
    if backend == "auto":
        backend = f"auto ({backends.forecast()})"
    return f"nsq backend: {backend}"


@pytest.fixture(scope="session")
def nsq_cluster(pytestconfig: pytest.Config) -> Iterator[Cluster]:
    """One nsqd and one nsqlookupd for the whole session, or for each xdist worker."""
    with testing.Cluster(backend=pytestconfig.getoption("nsq_backend")) as cluster:
        yield cluster


@pytest.fixture
def nsq(nsq_cluster: Cluster) -> Iterator[Client]:
    """A client of ``nsq_cluster``, closed after the test."""
    with nsq_cluster.client() as client:
        yield client


@pytest.fixture
def nsq_topic(request: pytest.FixtureRequest) -> str:
    """A topic name that no other test has, and that leaves room for a 20-character suffix."""
    test = re.sub(r"[^A-Za-z0-9_]+", "_", request.node.name)
    return f"{test[:31]}-{os.urandom(6).hex()}"
