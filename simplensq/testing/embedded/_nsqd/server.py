"""The embedded nsqd, which joins its queues to its TCP, HTTP and HTTPS ports."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence

from simplensq.testing.embedded import _http as http
from simplensq.testing.embedded._nsqd.api import Api
from simplensq.testing.embedded._nsqd.broker import Broker
from simplensq.testing.embedded._nsqd.options import Options
from simplensq.testing.embedded._nsqd.protocol import TLS_HANDSHAKE_TIMEOUT, Protocol
from simplensq.testing.embedded._server import Port, Server
from simplensq.testing.embedded._stream import Stream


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
        self._api = Api(self._broker, lambda: self._identity(options.broadcast_address))

    @property
    def https_address(self) -> str | None:
        """Where the HTTP endpoints are served over TLS, if there is a certificate."""
        return str(self._https.address) if self._tls else None

    async def _on_start(self) -> None:
        self._broker.started_at = time.time()
        identity = self._identity(self._options.broadcast_address)
        identity["tcp_port"] = self._options.broadcast_tcp_port or identity["tcp_port"]
        identity["http_port"] = self._options.broadcast_http_port or identity["http_port"]
        attempts = {lookupd: asyncio.Event() for lookupd in self._broker.lookupds}
        for lookupd, tried in attempts.items():
            self._spawn(lookupd.run(identity, tried))
            self._spawn(lookupd.keep_pinging())
        for tried in attempts.values():
            await tried.wait()

    def _on_stop(self) -> None:
        self._broker.shut_down()

    async def _serve_tcp(self, stream: Stream) -> None:
        await Protocol(stream, self._broker, self._tls).run()

    async def _serve_http(self, stream: Stream) -> None:
        refused = self._options.tls_required == "true" and not stream.tls
        max_body = max(self._options.max_body_size, self._options.max_msg_size)
        routes = {"*": self._require_tls} if refused else self._api.routes
        await http.serve(stream, routes, max_body)

    async def _serve_https(self, stream: Stream) -> None:
        assert self._tls is not None
        stream.set_deadline(TLS_HANDSHAKE_TIMEOUT)
        await stream.start_tls(self._tls)
        stream.set_deadline(math.inf)
        await self._serve_http(stream)

    async def _require_tls(self, request: http.Request) -> None:
        raise http.HTTPError(403, "TLS_REQUIRED", https_port=self._https.address.port)
