"""A proxy for nsqlookupd that replaces the addresses in its answers with ones that work here.

An nsqd in a container usually advertises an address that only other containers can reach. An
``address_map`` solves that for one ``Client``. This proxy solves it for any program that is
given its address, and it follows a container whose ports change when it restarts.
"""

from __future__ import annotations

import json
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from simplensq._net import addresses
from simplensq._net.http import Endpoint
from simplensq.errors import NSQError
from simplensq.testing._backends.server import TIMEOUT
from simplensq.testing._node import LookupdNode
from simplensq.testing._ports import HOST


class LookupdProxy(socketserver.ThreadingTCPServer):
    """It listens on a free port of loopback until ``close()``."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, lookupd: LookupdNode, address_map: Callable[[], dict[str, str]]) -> None:
        super().__init__((HOST, 0), _Handler)
        self.address = f"{HOST}:{self.server_address[1]}"
        self._lookupd = lookupd
        self._address_map = address_map
        name = "simplensq-lookupd-proxy"
        threading.Thread(target=self.serve_forever, args=(0.02,), name=name, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def forward(self, method: str, path: str, query: dict[str, str]) -> tuple[int, bytes]:
        """Send a request to nsqlookupd, and return the status and the translated body."""
        address_map = self._address_map()
        for advertised, reachable in address_map.items():
            if query.get("node") == reachable:  # A tombstone names an nsqd.
                query["node"] = advertised
                break
        endpoint = Endpoint(self._lookupd.admin.url, TIMEOUT, tls=None)
        status, body = endpoint.request(method, path, query)
        if status != 200 or path not in ("/lookup", "/nodes"):
            return status, body
        answer = json.loads(body)
        for producer in answer["producers"] or ():
            host = producer["broadcast_address"].strip("[]")
            for port in ("http_port", "tcp_port"):
                if found := address_map.get(str(addresses.Address(host, producer[port]))):
                    producer["broadcast_address"], producer[port] = addresses.tcp(found)
        return status, json.dumps(answer).encode()


class _Handler(BaseHTTPRequestHandler):
    server: LookupdProxy

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        # If nsqlookupd is down, close the connection, as the published port of a container does.
        with suppress(NSQError, OSError):
            path = "/" + url.path.lstrip("/")
            status, body = self.server.forward(self.command, path, dict(parse_qsl(url.query)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-NSQ-Content-Type", "nsq; version=1.0")
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Do not print a line for each request."""
