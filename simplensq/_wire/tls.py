"""TLS as a layer that turns bytes into bytes, so that it can start in mid-stream."""

from __future__ import annotations

import ssl
from collections.abc import Iterator

from simplensq._hints import Hint, Text
from simplensq.errors import TLSError

_RECORD = 16_384
# OpenSSL's codes for the faults that only strict checking finds, which Python 3.13 turned on.
_LACKS = {
    79: "its CA's certificate lacks 'basicConstraints=critical,CA:TRUE'",
    85: "a certificate lacks 'authorityKeyIdentifier=keyid'",
    86: "its CA's certificate lacks 'subjectKeyIdentifier=hash'",
    89: "its CA's certificate lacks 'critical' in 'basicConstraints=critical,CA:TRUE'",
    92: "its CA's certificate lacks 'keyUsage=critical,keyCertSign'",
}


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
            # Checking ``pending`` first avoids an exception on most reads.
            while self._incoming.pending and (record := self._session.read(_RECORD)):
                records.append(record)
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        except ssl.SSLError as error:
            raise _explain(error) from error
        yield b"".join(records)


def explain_certificate(error: ssl.SSLCertVerificationError) -> TLSError:
    if lack := _LACKS.get(error.verify_code):
        advice = f"{lack}, so issue it again with that extension"
    else:
        advice = Text("use the name on the certificate and, for your own CA, ", Hint.GIVE_CA)
    return TLSError(Text(f"its certificate was not accepted ({error.verify_message}); ", advice))


def _explain(error: Exception) -> TLSError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return explain_certificate(error)
    reason = getattr(error, "reason", None) or ""  # OpenSSL's name for the alert that it got.
    if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason:
        return TLSError(
            Text(f"it wants a client certificate that it trusts ({error}); ", Hint.GIVE_CERTIFICATE)
        )
    return TLSError(f"TLS failed ({error})")
