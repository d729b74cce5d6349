"""nsqd's error frames, turned into exceptions that say what to do about them."""

from __future__ import annotations

from simplensq.errors import AuthError, NSQError, ServerError, TLSError


class TLSNeeded(TLSError):
    """The connection is plain and may not be. One with TLS could succeed."""


class AuthFailed(AuthError):
    """nsqd says the same whether its auth server rejects a secret or is down."""


_MENDS = {
    "message too big": "send less, or raise nsqd's --max-msg-size",
    "DPUB timeout": "use a shorter delay, or raise nsqd's --max-req-timeout",
    "heartbeat interval": "lower heartbeat_interval, or raise nsqd's --max-heartbeat-interval",
    "msg timeout": "lower msg_timeout, or raise nsqd's --max-msg-timeout",
}


def explain(frame: bytes) -> NSQError:
    """Return the exception for the payload of an error frame."""
    text = repr(frame[:300])[2:-1]  # Safe for a log line or a terminal.
    code = text.partition(" ")[0]
    if "TLS required" in text:
        return TLSNeeded("it requires TLS; leave tls unset, or pass True or an SSLContext")
    # What nsqd says about authentication is left out, in case it quotes the secret.
    if code == "E_AUTH_FAILED":
        return AuthFailed(f"{code}: auth_secret is wrong, or nsqd's auth server is down")
    if code == "E_UNAUTHORIZED":
        return AuthError(f"{code}: auth_secret does not grant this topic, channel or action")
    if code == "E_AUTH_FIRST":
        return AuthError(f"{code}: it requires a secret; pass auth_secret")
    mend = next((f"; {mend}" for cause, mend in _MENDS.items() if cause in text), "")
    return ServerError(text + mend, code)
