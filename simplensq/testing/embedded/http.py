"""Just enough HTTP to serve NSQ's endpoints, and to ask an auth server or nsqlookupd."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from simplensq.errors import ProtocolError
from simplensq.net.addresses import Address
from simplensq.testing.embedded.stream import Stream
from simplensq.wire import names

_PIECE = 64 * 1024
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")


class HTTPError(Exception):
    """Ends a request with a status and NSQ's name for the reason."""

    def __init__(self, status: int, code: str, **details: object) -> None:
        self.status = status
        self.body = {"message": code, **details}


@dataclass
class Request:
    method: str
    path: str
    query: str
    body: bytes

    def get(self, argument: str) -> str | None:
        if _BAD_ESCAPE.search(self.query):
            raise HTTPError(400, "INVALID_REQUEST")
        pairs = parse_qsl(self.query, keep_blank_values=True)
        return next((value for key, value in pairs if key == argument), None)

    def require(self, argument: str) -> str:
        if (value := self.get(argument)) is None:
            raise HTTPError(400, f"MISSING_ARG_{argument.upper()}")
        return value

    def name(self, argument: str, code: str = "") -> str:
        """Return an argument that has to be a valid topic or channel name."""
        if not names.is_valid(value := self.require(argument)):
            raise HTTPError(400, code or f"INVALID_ARG_{argument.upper()}")
        return value


Handler = Callable[[Request], Awaitable[object]]
"""Returns ``None`` for an empty answer, a ``str`` for plain text, or anything else for JSON."""


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def ping(request: Request) -> str:
    return "OK"


async def serve(stream: Stream, routes: Mapping[str, Handler], max_body: int = 0) -> None:
    """Answer requests from ``routes``, whose keys are like ``"GET /ping"``.

    The path of a key may end in ``*``, and ``"*"`` alone takes every request. A handler sees at
    most one byte more than ``max_body``, which is enough to tell that the body is too long.
    """
    while True:
        first_line = await stream.read_line()
        if not (match := re.fullmatch(r"(\S+) ([^\s?]+)\??(\S*) HTTP/1\.([01])", first_line)):
            stream.write(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n400 Bad Request")
            return
        method, path, query, minor_version = match.groups()
        headers = await _read_headers(stream)
        if headers.get("expect") == "100-continue":
            stream.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        async for piece in _read_body(stream, headers):
            body += piece[: max_body + 1 - len(body)]
        last = minor_version == "0" or headers.get("connection") == "close"
        stream.write(await _answer(Request(method, path, query, bytes(body)), routes, last))
        await stream.drain()
        if last:
            return


async def get_json(url: str, timeout: float, context: ssl.SSLContext | None = None) -> Any:
    """Fetch ``url``. Raise one of ``stream.ENDED`` or ``ValueError`` unless it gives JSON."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    peer = Address(parts.hostname or "", parts.port or (443 if secure else 80))
    stream = await Stream.connect(peer, timeout)
    try:
        if secure:
            await stream.start_tls(context or ssl.create_default_context(), peer.host)
        stream.write(
            f"GET {parts.path or '/'}?{parts.query} HTTP/1.0\r\nHost: {peer}\r\n"
            "Accept: application/vnd.nsq; version=1.0\r\n\r\n".encode()
        )
        status_line = await stream.read_line()
        if status_line.split()[1:2] != ["200"]:
            raise ValueError(status_line)
        length = (await _read_headers(stream)).get("content-length")
        return json.loads(await (stream.read(int(length)) if length else stream.read_rest()))
    finally:
        stream.close()


async def _answer(request: Request, routes: Mapping[str, Handler], last: bool) -> bytes:
    headers = {"Connection": "close"} if last else {}
    paths = (request.path, request.path.rpartition("/")[0] + "/*")
    handlers = {key.split()[0]: routes[key] for key in routes if key.split()[-1] in paths}
    status = 200
    try:
        if handler := routes.get("*") or handlers.get(request.method):
            result = await handler(request)
        elif handlers:
            headers["Allow"] = ", ".join(sorted([*handlers, "OPTIONS"]))
            raise HTTPError(405, "METHOD_NOT_ALLOWED")
        else:
            raise HTTPError(404, "NOT_FOUND")
    except HTTPError as error:
        status, result = error.status, error.body

    if result is None:
        body = b""
    elif isinstance(result, str):
        body, headers["Content-Type"] = result.encode(), "text/plain; charset=utf-8"
    else:
        body, headers["Content-Type"] = to_json(result), "application/json; charset=utf-8"
    headers["Content-Length"] = str(len(body))
    headers["X-Nsq-Content-Type"] = "nsq; version=1.0"
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{head}\r\n".encode() + (b"" if request.method == "HEAD" else body)


async def _read_headers(stream: Stream) -> dict[str, str]:
    headers = {}
    while line := await stream.read_line():
        name, _, value = line.lower().partition(":")
        headers[name] = value.strip()
    return headers


async def _read_body(stream: Stream, headers: Mapping[str, str]) -> AsyncIterator[bytes]:
    chunked = headers.get("transfer-encoding") == "chunked"
    while True:
        try:
            if chunked:
                size = int((await stream.read_line()).partition(";")[0], 16)
            else:
                size = int(headers.get("content-length", "0"))
        except ValueError as error:
            raise ProtocolError("the length of a body is not a number") from error
        for start in range(0, size, _PIECE):
            yield await stream.read(min(_PIECE, size - start))
        if chunked:
            await _read_headers(stream)  # The empty line that ends a chunk, or the trailer.
        if not chunked or size == 0:
            return
