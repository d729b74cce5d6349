"""HTTP itself, apart from NSQ's endpoints."""

import re
import socket

import pytest

from tests.embedded.peer import TIMEOUT, post


def exchange(server, *requests):
    """Send each request after some answer to the one before, and return the status codes."""
    host, port = server.http_address.split(":")
    answers = b""
    with socket.create_connection((host, int(port)), TIMEOUT) as sock:
        for request in requests:
            sock.sendall(request)
            answers += sock.recv(65536)
        while more := sock.recv(65536):
            answers += more
    return [int(code) for code in re.findall(rb"HTTP/1\.[01] (\d+)", answers)]


PING = b"GET /ping HTTP/1.1\r\nHost: h\r\n"
PUB = b"POST /pub?topic=t HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\n"
CLOSE = b"Connection: close\r\n\r\n"


@pytest.mark.parametrize(
    ("requests", "statuses"),
    [
        pytest.param([b"GET /ping HTTP/1.0\r\n\r\n"], [200], id="HTTP/1.0"),
        pytest.param([PUB + b"\r\nx", PING + CLOSE], [200, 200], id="keep-alive"),
        pytest.param([PING + b"\r\n" + PING + CLOSE], [200, 200], id="pipelined"),
        pytest.param([PUB + b"Expect: 100-continue\r\n" + CLOSE, b"x"], [100, 200], id="continue"),
        pytest.param([b"HEAD /ping HTTP/1.0\r\n\r\n"], [405], id="HEAD"),
        pytest.param([b"  V2NOP\n"], [400], id="not HTTP"),
        pytest.param([PING + b"Content-Length: many\r\n\r\n"], [400], id="bad length"),
    ],
)
def test_requests(either, requests, statuses):
    assert exchange(either.nsqd(), *requests) == statuses


def test_a_chunked_body(either):
    nsqd = either.nsqd()
    post(nsqd, "/pub?topic=t", iter([b"two ", b"chunks"]))
    assert either.consumer(nsqd, ready=1).receive().body == b"two chunks"
