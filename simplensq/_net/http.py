"""One HTTP exchange, bounded in time and size, on a connection of its own.

A socket's timeout starts again with every byte, so a server that sends slowly could hold a call for
ever. The exchange therefore runs on a thread that the caller can leave behind. No redirect is
followed and no proxy is used, so a token goes only to the server that was named.
"""

from __future__ import annotations

import base64
import http.client
import socket
import ssl
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from queue import Empty
from urllib.parse import quote, unquote_to_bytes, urlencode, urlsplit

from simplensq._net import addresses, resolver, sockets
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
        self._headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
        if parts.username is not None:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._named = addresses.of_url(url)
        self._address = addresses.make(ip, self._named.port) if ip else self._named
        self.url = parts._replace(netloc=str(self._address)).geturl()
        """It has no login, so it may be shown."""
        self._path = quote(parts.path, safe="/%:@!$&'()*+,;=")
        self._timeout = timeout
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)

    def request(self, method: str, path: str, query: Mapping[str, str]) -> tuple[int, bytes]:
        """Return the status and body of the answer."""
        deadline = monotonic() + self._timeout
        target = self._path + path + (f"?{urlencode(query)}" if query else "")
        exchange = partial(self._exchange, method, target, deadline)
        try:
            return tasks.call_with_deadline("http", exchange, deadline)
        except (Empty, OSError, ValueError, http.client.HTTPException) as error:
            raise _explain(error, self._timeout) from error

    def _exchange(self, method: str, target: str, deadline: float) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(*self._named)) as connection:
            routes = resolver.find_routes(self._address, deadline)
            connection.sock = sock = sockets.connect(routes, deadline)
            sock.settimeout(self._timeout)
            if self._tls:
                connection.default_port = http.client.HTTPS_PORT
                connection.sock = self._tls.wrap_socket(sock, server_hostname=self._named.host)
            connection.request(method, target, headers=self._headers)
            with connection.getresponse() as response:
                body = bytearray()
                while chunk := response.read1(2**16):
                    body += chunk
                    sockets.remaining(deadline)
                    if len(body) > MAX_ANSWER:
                        raise ProtocolError(
                            f"its answer is over {MAX_ANSWER >> 20} MiB; "
                            "check that this is an NSQ server, or ask about one topic"
                        )
                if response.length:
                    raise http.client.IncompleteRead(b"")
                return response.status, bytes(body)


def _explain(cause: Exception, timeout: float) -> NSQError:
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
