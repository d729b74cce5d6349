"""A small HTTP server on loopback, for the auth server and the proxy for nsqlookupd."""

from __future__ import annotations

import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from simplensq.errors import NSQError
from simplensq.testing._ports import HOST

Answer = Callable[[str, str, dict[str, str]], tuple[int, bytes]]
"""It takes a method, a path and a query, and returns a status and a body."""


class HTTPServer(socketserver.ThreadingTCPServer):
    """It serves until ``close()``. If ``answer`` raises ``NSQError``, the client gets no reply."""

    # The class in http.server asks DNS for its own name, which may take seconds.
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, name: str, answer: Answer, port: int = 0) -> None:
        super().__init__((HOST, port), _Handler)
        self.address = f"{HOST}:{self.server_address[1]}"
        self.answer = answer
        threading.Thread(target=self.serve_forever, args=(0.02,), name=name, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HTTPServer
    timeout = 5

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        with suppress(NSQError, OSError):
            path = "/" + url.path.lstrip("/")
            status, body = self.server.answer(self.command, path, dict(parse_qsl(url.query)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-NSQ-Content-Type", "nsq; version=1.0")
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Print nothing: the request line may hold a secret."""
