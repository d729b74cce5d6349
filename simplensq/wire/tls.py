"""TLS as a layer that turns bytes into bytes, so that it can start in mid-stream."""

from __future__ import annotations

import ssl
from collections.abc import Iterator

from simplensq.errors import TLSError

_RECORD = 16_384


class TLS:
    """The client's end of a session with ``hostname``, or the server's end if there is none."""

    def __init__(self, context: ssl.SSLContext, hostname: str | None) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        try:
            self._session = context.wrap_bio(
                self._incoming, self._outgoing, hostname is None, hostname
            )
        except (ssl.SSLError, ValueError) as error:
            raise _explain(error) from error

    def handshake(self, data: bytes) -> tuple[bool, bytes]:
        """Take bytes from the peer; return whether the handshake is over, and bytes to send.

        Data that arrived behind the handshake comes out of the next ``decode``.
        """
        self._incoming.write(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False, self._outgoing.read()
        except ssl.SSLError as error:
            raise _explain(error) from error
        return True, self._outgoing.read()

    def encode(self, data: bytes) -> bytes:
        try:
            self._session.write(data)
        except ssl.SSLError as error:
            raise _explain(error) from error
        return self._outgoing.read()

    def decode(self, data: bytes) -> Iterator[bytes]:
        self._incoming.write(data)
        records = []
        try:
            # Asking first spares an exception on most reads.
            while self._incoming.pending and (record := self._session.read(_RECORD)):
                records.append(record)
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        except ssl.SSLError as error:
            raise _explain(error) from error
        yield b"".join(records)


def _explain(error: Exception) -> TLSError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return TLSError(
            f"its certificate was not accepted ({error.verify_message}); use the name on the "
            "certificate and, for your own CA, tls=ssl.create_default_context(cafile=...)"
        )
    if "CERTIFICATE" in str(error) or "UNKNOWN_CA" in str(error):
        return TLSError(
            f"it wants a client certificate that it trusts ({error}); "
            "give one to the SSLContext with load_cert_chain()"
        )
    return TLSError(f"TLS failed ({error})")
