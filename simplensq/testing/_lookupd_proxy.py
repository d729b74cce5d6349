"""A proxy for nsqlookupd that replaces the addresses in its answers with ones that work here.

An nsqd in a container usually advertises an address that only other containers can reach. An
``address_map`` solves that for one ``Client``. This proxy solves it for any program that is
given its address, and it follows a container whose ports change when it restarts.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from simplensq._net import addresses
from simplensq._net.http import Endpoint
from simplensq.testing._backends.server import TIMEOUT
from simplensq.testing._http_server import HTTPServer
from simplensq.testing._node import LookupdNode


class LookupdProxy(HTTPServer):
    """If nsqlookupd is down, it closes each connection, as a container's published port does."""

    def __init__(self, lookupd: LookupdNode, address_map: Callable[[], dict[str, str]]) -> None:
        self._lookupd = lookupd
        self._address_map = address_map
        super().__init__("simplensq-lookupd-proxy", self._forward)

    def _forward(self, method: str, path: str, query: dict[str, str]) -> tuple[int, bytes]:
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
