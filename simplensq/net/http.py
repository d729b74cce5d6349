"""One HTTP exchange, bounded in time and size, on a connection of its own.

The timeout of ``requests`` starts again with every byte, so a server that drips could hold a
call for ever. Here every read of the socket goes through ``_Meter``, which has one deadline.
"""

from __future__ import annotations

import http.client
import io
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
import urllib3

from simplensq.errors import ConnectError, NSQError, ProtocolError, TLSError
from simplensq.net import addresses, sockets
from simplensq.version import __version__

MAX_ANSWER = 64 * 2**20
"""Bytes, headers included. That is the statistics of about 100,000 consumers."""

_HEADERS = {
    "Accept": "application/vnd.nsq; version=1.0",
    "Connection": "close",
    "User-Agent": f"simplensq/{__version__}",
}


class Endpoint:
    """A base URL to send requests to. Its errors leave naming the server to the caller."""

    def __init__(self, url: str, timeout: float, tls: ssl.SSLContext | None) -> None:
        parts = urlsplit(url)
        if tls is not None and parts.scheme != "https":
            raise ValueError(f"tls needs an https:// URL, not {addresses.without_login(url)!r}")
        # The login travels apart from the URL, which libraries log and quote in their errors.
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._login = None
        if parts.username is not None:
            self._login = unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or "")
        self._host, self._port = parts.hostname or "", parts.port
        self._timeout = timeout
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)

    def request(self, method: str, path: str, query: Mapping[str, str]) -> tuple[int, bytes]:
        """Return the status and body of the answer."""
        try:
            return self._exchange(method, path, query)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise _explain(error, self._timeout) from error

    def _exchange(self, method: str, path: str, query: Mapping[str, str]) -> tuple[int, bytes]:
        request = requests.Request(
            method, self._url + path, headers=_HEADERS, params=query, auth=self._login
        )
        deadline = time.monotonic() + self._timeout
        with _Pool(self._host, self._port, deadline=deadline, tls=self._tls) as pool:
            # Going straight to an adapter skips what a Session adds: redirects, proxies, .netrc.
            response = _Adapter(pool).send(request.prepare(), stream=True, timeout=self._timeout)
            with closing(response):
                chunks = iter(lambda: response.raw.read(2**16, decode_content=False), b"")
                return response.status_code, b"".join(chunks)


class _Meter(io.RawIOBase):
    """The bytes from a socket, for as long as they are HTTP, on time and not too many."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._socket = sock
        self._stream = sock.makefile("rb", buffering=0)
        self._deadline = deadline
        self._total = 0

    def makefile(self, mode: str) -> io.BufferedReader:
        """Stand in for the socket: this is all that ``HTTPResponse`` asks of one."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(sockets.remaining(self._deadline))
        count = self._stream.readinto(buffer) or 0
        if self._total == 0 and not b"HTTP/".startswith(bytes(buffer[: min(count, 5)])):
            raise ProtocolError(
                "it does not speak HTTP; this looks like a TCP port, so give the HTTP one "
                "(usually 4151 for nsqd and 4161 for nsqlookupd)"
            )
        self._total += count
        if self._total > MAX_ANSWER:
            raise ProtocolError(
                f"its answer is over {MAX_ANSWER >> 20} MiB; "
                "check that this is an NSQ server, or ask about one topic"
            )
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Connection(urllib3.connection.HTTPConnection):
    """A connection with a deadline. It starts TLS itself, as urllib3 alters a caller's context."""

    def __init__(self, *, deadline: float, tls: ssl.SSLContext | None, **options: Any) -> None:
        super().__init__(**options)
        self._deadline = deadline
        self._tls = tls

    def connect(self) -> None:
        super().connect()
        if self._tls is not None:
            self.sock.settimeout(sockets.remaining(self._deadline))
            self.sock = self._tls.wrap_socket(self.sock, server_hostname=self.host)

    def response_class(self, sock: socket.socket, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        metered: Any = _Meter(sock, self._deadline)
        return http.client.HTTPResponse(metered, *args, **options)


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _Adapter(requests.adapters.HTTPAdapter):
    """Sends through the given pool."""

    def __init__(self, pool: _Pool) -> None:
        super().__init__()
        self._pool = pool

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> _Pool:
        return self._pool

    def cert_verify(self, *args: Any, **options: Any) -> None:
        """Leave verification to the ``SSLContext`` in ``_Connection``."""


def _explain(error: BaseException, timeout: float) -> NSQError:
    """Describe the failure that requests and urllib3 have wrapped in layers of their own."""
    cause = error
    while cause.__context__ and _is_wrapper(cause):
        cause = cause.__context__
    if isinstance(cause, TimeoutError):
        return ConnectError(
            f"no full answer within {timeout:g} s; check that it is healthy, or raise the timeout"
        )
    if isinstance(cause, ssl.SSLCertVerificationError):
        return TLSError(
            f"its certificate was not accepted ({cause.verify_message}); use the name on the "
            "certificate and, for your own CA, tls=ssl.create_default_context(cafile=...)"
        )
    if isinstance(cause, ssl.SSLError):
        return TLSError(
            f"TLS failed ({cause}); check that this is its HTTPS port, "
            "and whether it wants a client certificate"
        )
    if isinstance(cause, socket.gaierror):
        return ConnectError(f"its name does not resolve ({cause}); check the spelling")
    if isinstance(cause, OSError):
        return ConnectError(f"{cause}; check that it is running and that this is its HTTP port")
    if isinstance(cause, http.client.IncompleteRead):
        return ConnectError("it hung up in the middle of its answer; check that it is running")
    return ProtocolError(
        f"its answer is not valid HTTP ({type(cause).__name__}); check that this is an NSQ server"
    )


def _is_wrapper(error: BaseException) -> bool:
    theirs = isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError)
    return theirs and not isinstance(error, http.client.HTTPException)
