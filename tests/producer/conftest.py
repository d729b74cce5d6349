import socket

import pytest

from simplensq import Client


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spool.db"


@pytest.fixture
def nowhere():
    """An address that refuses connections."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture
def offline(path, nowhere):
    return lambda **options: Client(nowhere, **{"spool": path, "timeout": 0.02, **options})
