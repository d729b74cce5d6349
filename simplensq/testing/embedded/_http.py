"""Serving NSQ's HTTP endpoints, and asking an auth server or nsqlookupd. h11 does the parsing."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlsplit

import h11

from simplensq._net.addresses import Address
from simplensq._wire import names
from simplensq.errors import ProtocolError
from simplensq.testing.embedded._stream import Stream

_MAX_JSON = 16 * 1024 * 1024
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")

_Head = TypeVar("_Head", h11.Request, h11.Response)


class HTTPError(Exception):
    """Raise this to answer a request with an error status and NSQ's code for the reason."""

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
"""A handler returns ``None`` for an empty body, a ``str`` for text, or anything else for JSON."""


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def ping(request: Request) -> str:
    return "OK"


async def serve(stream: Stream, routes: Mapping[str, Handler], max_body: int = 0) -> None:
    """Answer requests from ``routes``, whose keys are like ``"GET /ping"``.

    The path of a key may end in ``*``, and the key ``"*"`` takes every request. A handler gets at
    most one byte more than ``max_body``, which is enough to tell that the body is too long.
    """
    connection = h11.Connection(h11.SERVER)
    while True:
        try:
            head, body = await _receive(stream, connection, h11.Request, max_body + 1)
        except ProtocolError:
            _respond(stream, connection, 400, {"Connection": "close"}, b"")
            return
        path, _, query = head.target.decode().partition("?")
        request = Request(head.method.decode(), path, query, body)
        status, headers, body = await _handle(request, routes)
        _respond(stream, connection, status, headers, b"" if request.method == "HEAD" else body)
        if connection.our_state is not h11.DONE:
            return
        await stream.drain()
        connection.start_next_cycle()


async def get_json(url: str, timeout: float, context: ssl.SSLContext | None = None) -> Any:
    """Fetch JSON from ``url``. A failure raises ``ValueError`` or one of ``CONNECTION_ERRORS``."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    peer = Address(parts.hostname or "", parts.port or (443 if secure else 80))
    target = f"{quote(parts.path, safe='/%') or '/'}?{parts.query}"
    headers = [("Host", str(peer)), ("Accept", "application/vnd.nsq; version=1.0")]
    connection = h11.Connection(h11.CLIENT)
    async with await Stream.connect(peer, timeout) as stream:
        if secure:
            await stream.start_tls(context or ssl.create_default_context(), peer.host)
        stream.write(connection.send(h11.Request(method="GET", target=target, headers=headers)))
        head, body = await _receive(stream, connection, h11.Response, _MAX_JSON)
    if head.status_code != 200:
        raise ValueError(f"status {head.status_code}")
    return json.loads(body)


async def _receive(
    stream: Stream, connection: h11.Connection, kind: type[_Head], max_body: int
) -> tuple[_Head, bytes]:
    """Read a request or a response. Return its head, and its body up to ``max_body`` bytes."""
    body = bytearray()
    while True:
        try:
            event = connection.next_event()
        except h11.RemoteProtocolError as error:
            raise ProtocolError(str(error)) from error
        if isinstance(event, kind):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data[: max_body - len(body)]
        elif isinstance(event, h11.EndOfMessage):
            return head, bytes(body)
        elif isinstance(event, h11.ConnectionClosed):
            raise EOFError
        elif event is h11.NEED_DATA:
            if connection.they_are_waiting_for_100_continue:
                go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
                stream.write(connection.send(go_on))
            try:
                connection.receive_data(await stream.receive())
            except EOFError:
                connection.receive_data(b"")


async def _handle(
    request: Request, routes: Mapping[str, Handler]
) -> tuple[int, dict[str, str], bytes]:
    """Return the status, the headers and the body of the response."""
    status, headers = 200, {"X-Nsq-Content-Type": "nsq; version=1.0"}
    paths = (request.path, request.path.rpartition("/")[0] + "/*")
    handlers = {key.split()[0]: routes[key] for key in routes if key.split()[-1] in paths}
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
        return status, headers, b""
    if isinstance(result, str):
        return status, headers | {"Content-Type": "text/plain; charset=utf-8"}, result.encode()
    return status, headers | {"Content-Type": "application/json; charset=utf-8"}, to_json(result)


def _respond(
    stream: Stream, connection: h11.Connection, status: int, headers: dict[str, str], body: bytes
) -> None:
    fields = [*headers.items(), ("Content-Length", str(len(body)))]
    head = h11.Response(status_code=status, headers=fields, reason=HTTPStatus(status).phrase)
    for event in head, h11.Data(body), h11.EndOfMessage():
        stream.write(connection.send(event))
