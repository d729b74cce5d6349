import sys

import pytest

from tests.chaos import faults
from tests.chaos.__main__ import main
from tests.chaos.run import run
from tests.chaos.service import ACTIONS
from tests.chaos.workers_run import run_workers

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


@pytest.mark.one_backend
def test_a_short_run_of_the_workers_gives_each_message_its_outcome(backend, record_property):
    if backend == "compose":
        pytest.skip("the run starts a server of its own")
    record_property("backend", backend)
    outcome = run_workers(seed=1, rounds=1, backend=backend, calm=True)
    assert not any(outcome.failures()), outcome.report()
    assert set(outcome.actions) == set(ACTIONS)


@pytest.mark.parametrize(
    "complaints",
    [
        {"finish-unhandled": "never handled", "overrun-deadline": "close overran"},
        {"leave-zombies": "zombies", "hide-stall": "could work", "finish-failures": "outcome"},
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
    part = "workers" if "hide-stall" in complaints else "cluster"
    short = ["--backend=embedded", "--messages=2000", "--rounds=1", "--calm"]
    status = main([f"--only={part}", *short, "--bugs", *complaints])
    report = capsys.readouterr().out
    assert status == 1, report
    assert all(each in report.partition("FAILED")[2] for each in complaints.values()), report
