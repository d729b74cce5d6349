"""One HTTP exchange, bounded in time and size, on a connection of its own.

The timeout of ``requests`` starts again with every byte, so a server that sends slowly could hold
a call for ever. The exchange therefore runs on a thread that the caller can leave behind.
"""

from __future__ import annotations

import http.client
import logging
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from queue import Empty
from urllib.parse import unquote_to_bytes, urlsplit

import requests
import urllib3

from simplensq._net import addresses, sockets
from simplensq._runtime import tasks
from simplensq._runtime.clock import monotonic
from simplensq._version import __version__
from simplensq._wire.tls import explain_certificate
from simplensq.errors import ConnectError, NSQError, ProtocolError, TLSError

MAX_ANSWER = 64 * 2**20
"""Bytes. That is the statistics of about 100,000 consumers."""

_HEADERS = {
    "Accept": "application/vnd.nsq; version=1.0",
    "Connection": "close",
    "User-Agent": f"simplensq/{__version__}",
}
_TCP_PORT_ADVICE = "give the HTTP one (usually 4151 for nsqd and 4161 for nsqlookupd)"


def _is_not_ours(record: logging.LogRecord) -> bool:
    return threading.current_thread().name != "simplensq http"


# A log handler that publishes would wait for the very lookup that urllib3 is logging about.
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(_is_not_ours)


class Endpoint:
    """A base URL to send requests to. Its errors leave naming the server to the caller.

    :param ip: Connect to this address. The host in the URL is still sent, and verified by TLS.
    """

    def __init__(
        self,
        url: str,
        timeout: float,
        tls: ssl.SSLContext | None,
        token: str | None = None,
        ip: str | None = None,
    ) -> None:
        parts = urlsplit(url)
        if tls is not None and parts.scheme != "https":
            raise ValueError(f"tls needs an https:// URL, not {addresses.without_login(url)!r}")
        # The login travels apart from the URL, which libraries log and quote in their errors.
        self.url = addresses.without_login(url)
        self._login = None
        if parts.username is not None:
            self._login = unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or "")
        self._headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
        self._name = parts.hostname or ""
        if ip is not None and ip != self._name:
            default_port = ":443" if parts.scheme == "https" else ":80"
            self._headers["Host"] = parts.netloc.rpartition("@")[2].removesuffix(default_port)
            place = addresses.make(ip, parts.port or 0)
            self.url = parts._replace(netloc=str(place)).geturl()
        self._timeout = timeout
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)

    def request(self, method: str, path: str, query: Mapping[str, str]) -> tuple[int, bytes]:
        """Return the status and body of the answer."""
        deadline = monotonic() + self._timeout
        exchange = partial(self._exchange, method, path, query, deadline)
        try:
            return tasks.call_with_deadline("http", exchange, deadline)
        except (Empty, OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise _explain(error, self._timeout) from error

    def _exchange(
        self, method: str, path: str, query: Mapping[str, str], deadline: float
    ) -> tuple[int, bytes]:
        request = requests.Request(
            method, self.url + path, headers=self._headers, params=query, auth=self._login
        )
        # Going straight to an adapter skips what a Session adds: redirects, proxies, .netrc.
        with closing(requests.adapters.HTTPAdapter()) as adapter:
            if self._tls is not None:
                adapter.init_poolmanager(1, 1, ssl_context=_ReadOnlyContext(self._tls, self._name))
            with adapter.send(request.prepare(), stream=True, timeout=self._timeout) as response:
                body = bytearray()
                while chunk := response.raw.read1(2**16, decode_content=False):
                    body += chunk
                    sockets.remaining(deadline)
                    if len(body) > MAX_ANSWER:
                        raise ProtocolError(
                            f"its answer is over {MAX_ANSWER >> 20} MiB; "
                            "check that this is an NSQ server, or ask about one topic"
                        )
                return response.status_code, bytes(body)


class _ReadOnlyContext:
    """Stands in for an ``SSLContext``, which urllib3 would alter.

    It would add certifi's roots to those that the user chose, also for connections to nsqd.
    """

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._context = context
        self._name = name
        self.check_hostname = True  # The real context decides, and urllib3 adds no check.

    def load_verify_locations(self, *locations: object) -> None:
        """Keep the roots as they are."""

    def set_alpn_protocols(self, protocols: object) -> None:
        """Keep the protocols as they are."""

    def wrap_socket(self, sock: socket.socket, server_hostname: object) -> ssl.SSLSocket:
        return self._context.wrap_socket(sock, server_hostname=self._name)


def _explain(error: BaseException, timeout: float) -> NSQError:
    """Describe the failure that requests and urllib3 have wrapped in layers of their own."""
    cause = error
    while cause.__context__ and _is_wrapper(cause):
        cause = cause.__context__
    if isinstance(cause, TimeoutError | Empty):
        return ConnectError(
            f"no full answer within {timeout:g} s; check that it is healthy, or raise the timeout"
        )
    if isinstance(cause, ssl.SSLCertVerificationError):
        return explain_certificate(cause)
    if isinstance(cause, ssl.SSLError):
        return TLSError(
            f"TLS failed ({cause}); check that this is its HTTPS port, "
            "and whether it wants a client certificate"
        )
    if isinstance(cause, socket.gaierror):
        return ConnectError(f"its name does not resolve ({cause}); check the spelling")
    if isinstance(cause, ConnectionResetError | ConnectionAbortedError):
        return ConnectError(
            f"it closed the connection without a reply; if it is a TCP port, {_TCP_PORT_ADVICE}"
        )
    if isinstance(cause, OSError):
        return ConnectError(f"{cause}; check that it is running and that this is its HTTP port")
    if isinstance(cause, http.client.IncompleteRead):
        return ConnectError("it hung up in the middle of its answer; check that it is running")
    if isinstance(cause, http.client.BadStatusLine) and not cause.args[0].startswith("HTTP/"):
        return ProtocolError(
            f"it does not speak HTTP; this looks like a TCP port, so {_TCP_PORT_ADVICE}"
        )
    return ProtocolError(
        f"its answer is not valid HTTP ({type(cause).__name__}); check that this is an NSQ server"
    )


def _is_wrapper(error: BaseException) -> bool:
    theirs = isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError)
    return theirs and not isinstance(error, http.client.HTTPException)
