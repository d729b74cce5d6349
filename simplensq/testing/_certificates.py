"""A temporary certificate authority, with one certificate for servers and one for clients."""

from __future__ import annotations

import ssl
from pathlib import Path

from simplensq.testing._errors import BackendUnavailable

CLIENT_NAME = "simplensq-test-client"


class Certificates:
    """The PEM files, written to ``folder``."""

    def __init__(self, folder: Path) -> None:
        try:
            import trustme
        except ImportError as error:
            raise BackendUnavailable(
                "tls=True needs the trustme package: pip install 'simplensq[testing]'"
            ) from error
        authority = trustme.CA()
        server = authority.issue_cert("127.0.0.1", "::1", "localhost")
        client = authority.issue_cert(CLIENT_NAME, common_name=CLIENT_NAME)

        def write(name: str, pem: trustme.Blob) -> Path:
            pem.write_to_path(folder / name)
            return folder / name

        self.ca = write("ca.pem", authority.cert_pem)
        self.server_cert = write("server.pem", server.cert_chain_pems[0])
        self.server_key = write("server.key", server.private_key_pem)
        self.client_cert = write("client.pem", client.cert_chain_pems[0])
        self.client_key = write("client.key", client.private_key_pem)

    def nsqd_flags(self) -> list[str]:
        return [
            f"--tls-cert={self.server_cert}",
            f"--tls-key={self.server_key}",
            f"--tls-root-ca-file={self.ca}",
        ]

    def client_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.client_cert, self.client_key)
        return context

    def admin_context(self) -> ssl.SSLContext:
        """Return a context that reaches a node even if a test gave it a bad certificate."""
        context = self.client_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
