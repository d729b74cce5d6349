import pytest

from tests.embedded.harness import BACKENDS, Harness


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness


@pytest.fixture(params=BACKENDS)
def either(request):
    """Run the test on the embedded servers, and on the real ones to check what it expects."""
    with Harness(request.param) as harness:
        yield harness


@pytest.fixture(autouse=True)
def no_server_logs_a_failure(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
