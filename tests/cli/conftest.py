import os
import signal
from contextlib import ExitStack

import pytest

from tests.cli.program import Program, Terminal


@pytest.fixture
def start():
    """Start the command. Whatever still runs at the end of the test is killed."""
    # A child inherits an ignored SIGINT, as a test run in the background has, but no handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Program(*args, **options))
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def run(start):
    """Run the command to its end, check its exit code, and return its output."""

    def run(*args, input=b"", code=0, **options):
        return start(*args, **options).finish(code, input)

    return run


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(lookupds=0)


@pytest.fixture
def terminal():
    if not hasattr(os, "openpty"):
        pytest.skip("no pseudo-terminals here")
    with Terminal() as terminal:
        yield terminal
