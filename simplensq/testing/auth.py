"""The HTTP service that nsqd asks what a client's secret allows."""

from __future__ import annotations

import json
import socketserver
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from simplensq import checks
from simplensq.testing.ports import HOST

Grants = str | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class AuthRequest:
    """One question from an nsqd."""

    secret: str = field(repr=False)
    remote_ip: str
    tls: bool
    common_name: str
    """The name on the client's certificate, if it showed one."""


class AuthServer:
    """Lets each known secret publish to and subscribe on its topics. ``Cluster`` makes one."""

    address: str
    """Where it listens, as ``host:port``."""
    grants: dict[str, list[str]]
    """Each secret's topic regexes, which nsqd does not anchor. It may be changed at any time."""
    ttl: int
    """Seconds for which nsqd may remember an answer. It may be changed at any time."""
    requests: list[AuthRequest]
    """Every question so far, oldest first."""

    def __init__(self, grants: dict[str, list[str]], port: int) -> None:
        self.address = f"{HOST}:{port}"
        self.grants = grants
        self.ttl = 3600
        self.requests = []
        self._port = port
        self._listener: _Listener | None = None

    def start(self) -> None:
        """Listen, always on the same port."""
        if self._listener is None:
            self._listener = _Listener(self, self._port)
            threading.Thread(
                target=self._listener.serve_forever,
                kwargs={"poll_interval": 0.02},
                name="simplensq-auth-server",
                daemon=True,
            ).start()

    def stop(self) -> None:
        """Refuse connections, as in an outage."""
        if self._listener is not None:
            self._listener.shutdown()
            self._listener.server_close()
            self._listener = None

    def _answer(self, request: AuthRequest) -> tuple[int, dict[str, Any]]:
        self.requests.append(request)
        if (topics := self.grants.get(request.secret)) is None:
            return 403, {"message": "NOT_AUTHORIZED"}
        rights = {"channels": [".*"], "permissions": ["publish", "subscribe"]}
        granted = [{"topic": topic, **rights} for topic in topics]
        return 200, {"ttl": self.ttl, "identity": "simplensq.testing", "authorizations": granted}


def read_grants(auth: Grants) -> dict[str, list[str]]:
    """Turn the ``auth`` option of a cluster into a table of secrets and their topic regexes."""
    checks.instance("auth", auth, (str, Mapping), "a secret, or a mapping of secret to regexes")
    given = {auth: ".*"} if isinstance(auth, str) else auth
    grants = {key: [each] if isinstance(each, str) else list(each) for key, each in given.items()}
    for secret, topics in grants.items():
        for text in (secret, *topics):
            checks.instance("each secret and regex in auth", text, str, "a str")
    if not grants or "" in grants:
        raise ValueError("auth needs a secret that is not empty")
    return grants


class _Listener(socketserver.ThreadingTCPServer):
    # Not an HTTPServer, which asks DNS for its own name and may wait seconds for it.
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, owner: AuthServer, port: int) -> None:
        super().__init__((HOST, port), _Handler)
        self.owner = owner


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = 5

    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        status, answer = self.server.owner._answer(
            AuthRequest(
                secret=query.get("secret", ""),
                remote_ip=query.get("remote_ip", ""),
                tls=query.get("tls") == "true",
                common_name=query.get("common_name", ""),
            )
        )
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing: the request line holds the secret."""
