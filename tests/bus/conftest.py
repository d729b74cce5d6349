from contextlib import ExitStack

import pytest

from simplensq import Bus


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(nsqds=2)


@pytest.fixture
def make_bus(cluster):
    """Make buses, each with a client of its own, that are dispatching in the background."""
    with ExitStack() as stack:

        def make(client=None, *, start=True, **options):
            bus = stack.enter_context(Bus(client or cluster.client(), **options))
            if start:
                bus.start()
            return bus

        yield make
