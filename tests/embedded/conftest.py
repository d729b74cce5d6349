import pytest

from tests.embedded.lab import BACKENDS, Lab


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(params=BACKENDS)
def either(request):
    """A lab of each kind. Passing on the real servers shows that the test asks for the truth."""
    with Lab(request.param) as lab:
        yield lab


@pytest.fixture(autouse=True)
def no_server_logs_a_failure(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
