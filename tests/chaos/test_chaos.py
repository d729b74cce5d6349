import sys

import pytest

from tests.chaos import faults
from tests.chaos.__main__ import main
from tests.chaos.run import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.one_backend
def test_a_short_run_loses_nothing(backend, record_property):
    if backend == "compose":
        pytest.skip("the compose services have no TLS or AUTH")
    record_property("backend", backend)
    outcome = run(seed=1, messages=10_000, backend=backend)
    assert not any(outcome.failures()), outcome.report()
    assert outcome.confirmed >= 10_000
    assert set(outcome.faults) == {fault.__name__ for group in faults.GROUPS for fault in group}


@pytest.mark.parametrize(
    "complaints",
    [
        {"finish-unhandled": "never handled", "overrun-deadline": "close overran"},
        {"keep-one-slot": "stayed collapsed"},
        {
            "confirm-unsent": "never handled",
            "leak-descriptors": "descriptors",
            "leak-threads": "threads",
            "leak-memory": "mebibytes",
        },
    ],
    ids=",".join,
)
def test_a_broken_client_fails_the_verdict(complaints, capsys):
    status = main(["--backend=embedded", "--messages=2000", "--calm", "--bugs", *complaints])
    report = capsys.readouterr().out
    assert status == 1, report
    assert all(each in report.partition("FAILED")[2] for each in complaints.values()), report
