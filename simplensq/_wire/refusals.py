"""nsqd's error frames, turned into exceptions that say what to do about them."""

from __future__ import annotations

import re
from typing import NamedTuple

from simplensq._hints import Hint, Text
from simplensq.errors import AuthError, ConnectError, NSQError, ServerError, TLSError


class TLSNeeded(TLSError):
    """The connection is plain and may not be. One with TLS could succeed."""


class AuthFailed(AuthError):
    """nsqd says the same whether its auth server rejects a secret or is down."""


class OutputBufferRefused(ServerError):
    """nsqd's flags do not allow the output buffer that was asked for."""


class FailedAck(NamedTuple):
    """An error for a FIN, REQ or TOUCH. Only these leave the connection open."""

    verb: str
    nsqd_id: str
    reason: str

    @property
    def is_pong(self) -> bool:
        """Tell whether this is the reply to ``commands.PING``."""
        return self.verb == "TOUCH" and not self.nsqd_id.strip("0")

    @property
    def is_lost(self) -> bool:
        """Tell whether nsqd took a requeued message out of flight, and then could not store it."""
        return self.verb == "REQ" and not self.reason.startswith(("ID ", "client does not own"))


def failed_ack(frame: bytes) -> FailedAck | None:
    """Parse an error such as ``E_FIN_FAILED FIN <id> failed <reason>``; return None for others."""
    code, _, nsqd_id, _, reason, *_ = [*repr(frame[:300])[2:-1].split(" ", 4), *[""] * 4]
    if code not in ("E_FIN_FAILED", "E_REQ_FAILED", "E_TOUCH_FAILED"):
        return None
    return FailedAck(code.split("_")[1], nsqd_id, reason)


_ADVICE = {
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
        return AuthFailed(
            Text(f"{code}: ", Hint.SECRET, " is wrong, or nsqd's auth server is down"), code
        )
    if code == "E_UNAUTHORIZED":
        return AuthError(
            Text(f"{code}: ", Hint.SECRET, " does not grant this topic, channel or action"), code
        )
    if code == "E_AUTH_FIRST":
        return AuthError(Text(f"{code}: it requires a secret; ", Hint.GIVE_SECRET), code)
    if "failed to read" in text:
        return ConnectError(f"it received only a part of a command ({text})")
    if "output buffer" in text:
        return OutputBufferRefused(text, code)
    advice = next((f"; {advice}" for cause, advice in _ADVICE.items() if cause in text), "")
    too_big = re.search(r"message too big \d+ > (\d+)", text)
    return ServerError(text + advice, code, limit=int(too_big[1]) if too_big else None)
