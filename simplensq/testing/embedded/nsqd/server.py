"""nsqd's parts, put together."""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections.abc import Sequence

from simplensq.testing.embedded import http
from simplensq.testing.embedded.nsqd.api import Api
from simplensq.testing.embedded.nsqd.broker import Broker
from simplensq.testing.embedded.nsqd.options import Options
from simplensq.testing.embedded.nsqd.protocol import TLS_HANDSHAKE_TIMEOUT, Conversation
from simplensq.testing.embedded.server import NSQ_VERSION, Port, Server
from simplensq.testing.embedded.stream import Stream


class Nsqd(Server):
    """An in-memory nsqd that takes the real one's ``flags``, such as ``["--msg-timeout=5s"]``.

    Durable topics and channels keep their messages from ``stop()`` to the next ``start()``.
    """

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self._options = options = Options.parse(flags)
        self._tls = options.server_tls()
        self._https = Port(options.https_address, self._serve_https)
        super().__init__(
            Port(options.tcp_address, self._serve_tcp),
            Port(options.http_address, self._serve_http),
            *([self._https] if self._tls else []),
        )
        self._broker = Broker(options)
        self._api = Api(self._broker, self._tcp, self._http)

    @property
    def https_address(self) -> str | None:
        """Where the HTTP endpoints are served over TLS, if there is a certificate."""
        return str(self._https.address) if self._tls else None

    async def _on_start(self) -> None:
        self._broker.started_at = time.time()
        identity = {
            "version": NSQ_VERSION,
            "hostname": socket.gethostname(),
            "broadcast_address": self._options.broadcast_address,
            "tcp_port": self._options.broadcast_tcp_port or self._tcp.address.port,
            "http_port": self._options.broadcast_http_port or self._http.address.port,
        }
        attempts = {link: asyncio.Event() for link in self._broker.links}
        for link, tried in attempts.items():
            self._spawn(link.run(identity, tried))
        for tried in attempts.values():
            await tried.wait()

    def _on_stop(self) -> None:
        self._broker.shut_down()

    async def _serve_tcp(self, stream: Stream) -> None:
        await Conversation(stream, self._broker, self._tls).run()

    async def _serve_http(self, stream: Stream) -> None:
        refused = self._options.tls_required == "true" and not stream.tls
        max_body = max(self._options.max_body_size, self._options.max_msg_size)
        await http.serve(stream, {"*": self._demand_tls} if refused else self._api.routes, max_body)

    async def _serve_https(self, stream: Stream) -> None:
        assert self._tls is not None
        stream.allow(TLS_HANDSHAKE_TIMEOUT)
        await stream.start_tls(self._tls)
        stream.allow(math.inf)
        await self._serve_http(stream)

    async def _demand_tls(self, request: http.Request) -> None:
        raise http.HTTPError(403, "TLS_REQUIRED", https_port=self._https.address.port)
