"""Starts servers, embedded or real, on free loopback ports, and cleans up after them."""

import contextlib
import http.server
import re
import shutil
import socketserver
import ssl
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme

from simplensq.testing.embedded import Nsqd, Nsqlookupd
from tests.embedded.peer import Peer

FREE_PORTS = ["--tcp-address=127.0.0.1:0", "--http-address=127.0.0.1:0"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {', '.join(missing)}")


needs_real = needs("nsqd", "nsqlookupd")
BACKENDS = ["embedded", pytest.param("real", marks=needs_real)]


def eventually(check):
    """Repeat ``check`` until it neither fails an assertion nor returns something false."""
    deadline = time.monotonic() + 8
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError):
            if result := check():
                return result
        time.sleep(0.01)
    result = check()
    assert result
    return result


class RealServer:
    def __init__(self, program, flags, folder):
        self._command = [program, *flags]
        self._folder = Path(tempfile.mkdtemp(dir=folder))

    def start(self):
        self._log = self._folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stderr=log)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @property
    def tcp_address(self):
        return self._address("TCP")

    @property
    def http_address(self):
        return self._address("HTTP")

    def _address(self, kind):
        return eventually(
            lambda: re.search(rf"{kind}: listening on (\S+)\n", self._log.read_text())
        )[1]


class AuthHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Accept"]))
        answer = self.server.answers[parse_qs(urlsplit(self.path).query)["secret"][0]]
        self.send_response(answer["status"])
        self.end_headers()
        self.wfile.write(answer["body"].encode())

    def log_message(self, *arguments):
        pass


class Harness(contextlib.ExitStack):
    def __init__(self, backend="embedded"):
        super().__init__()
        self.backend = backend
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def nsqd(self, *flags, lookupd=None, backend=None):
        if lookupd:
            flags = (*flags, f"--lookupd-tcp-address={lookupd.tcp_address}")
        return self._start(Nsqd, ["--https-address=127.0.0.1:0", *flags], backend)

    def lookupd(self, *flags, backend=None):
        return self._start(Nsqlookupd, flags, backend)

    def connect(self, server, magic=b"  V2"):
        peer = Peer(server.tcp_address)
        self.callback(peer.close)
        peer.send(magic)
        return peer

    def consumer(self, server, topic="t", channel="c", *, ready=0, **settings):
        peer = self.connect(server)
        peer.identify(**{"output_buffer_size": -1, **settings})
        assert peer.ask(f"SUB {topic} {channel}") == "OK"
        peer.command(f"RDY {ready}")
        return peer

    def auth_server(self, answers):
        """Serve ``answers``, a status and a body for each secret. ``.flag`` points nsqd here."""
        # HTTPServer would ask DNS for its own name, which can take many seconds on macOS.
        server = self.enter_context(socketserver.TCPServer(("127.0.0.1", 0), AuthHandler))
        server.answers, server.requests = answers, []
        server.flag = f"--auth-http-address=127.0.0.1:{server.server_address[1]}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        self.callback(thread.join)
        self.callback(server.shutdown)
        return server

    def tls_flags(self):
        """Make an authority, and return the flags of an nsqd that it has certified."""
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(root := self.folder / "ca.pem")
        identity = self.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        identity.write_to_path(path := self.folder / "nsqd.pem")
        return [f"--tls-cert={path}", f"--tls-key={path}", f"--tls-root-ca-file={root}"]

    def tls_context(self, common_name=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if common_name:
            self.authority.issue_cert("a.invalid", common_name=common_name).configure_cert(context)
        return context

    def _start(self, embedded, flags, backend):
        flags = [*FREE_PORTS, "--broadcast-address=127.0.0.1", *flags]
        if (backend or self.backend) == "real":
            server = RealServer(embedded.__name__.lower(), flags, self.folder)
        else:
            server = embedded(flags)
        server.start()
        self.callback(server.stop)
        return server
