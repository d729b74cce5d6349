"""nsqlookupd's parts, put together."""

from __future__ import annotations

import socket
from collections.abc import Sequence

from simplensq.testing.embedded import http
from simplensq.testing.embedded.lookupd.api import Api
from simplensq.testing.embedded.lookupd.options import Options
from simplensq.testing.embedded.lookupd.protocol import Conversation
from simplensq.testing.embedded.lookupd.registry import Registry
from simplensq.testing.embedded.server import NSQ_VERSION, Port, Server
from simplensq.testing.embedded.stream import Stream


class Nsqlookupd(Server):
    """An in-memory nsqlookupd that takes the real one's ``flags``. ``stop()`` forgets all."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self._options = options = Options.parse(flags)
        super().__init__(
            Port(options.tcp_address, self._serve_tcp), Port(options.http_address, self._serve_http)
        )
        self._registry = Registry(options)
        self._api = Api(self._registry)

    async def _on_start(self) -> None:
        self._identity = {
            "version": NSQ_VERSION,
            "hostname": socket.gethostname(),
            "broadcast_address": self._options.broadcast_address,
            "tcp_port": self._tcp.address.port,
            "http_port": self._http.address.port,
        }

    def _on_stop(self) -> None:
        self._registry.clear()

    async def _serve_tcp(self, stream: Stream) -> None:
        await Conversation(stream, self._registry, self._identity).run()

    async def _serve_http(self, stream: Stream) -> None:
        await http.serve(stream, self._api.routes)
