"""Asking an auth server what a secret allows."""

from __future__ import annotations

import random
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from simplensq.testing.embedded import _http as http
from simplensq.testing.embedded._nsqd.options import Options
from simplensq.testing.embedded._server import CommandError
from simplensq.testing.embedded._stream import CONNECTION_ERRORS, Stream

_MALFORMED = (ValueError, TypeError, AttributeError, re.error)


class Authorization:
    """One entry of ``authorizations``. Its patterns are not anchored."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self._topic = re.compile(entry.get("topic") or "")
        self._channels = [re.compile(channel) for channel in entry.get("channels") or ()]
        self._permissions = set(entry.get("permissions") or ())
        if not self._permissions <= {"publish", "subscribe"}:
            raise ValueError("unknown permission")

    def allows(self, topic: str, channel: str) -> bool:
        """An empty ``channel`` means publishing. The empty name must also match a pattern."""
        return (
            ("subscribe" if channel else "publish") in self._permissions
            and self._topic.search(topic) is not None
            and any(pattern.search(channel) for pattern in self._channels)
        )


@dataclass(repr=False)
class AuthState:
    secret: bytes
    identity: str
    identity_url: str
    authorizations: list[Authorization]
    expires: float


async def query_auth(secret: bytes, stream: Stream, options: Options) -> AuthState:
    """Try the auth servers in random order. A refusal and an outage give the same error."""
    query = urlencode(
        {
            "common_name": stream.tls.common_name if stream.tls else "",
            "remote_ip": stream.peer.host,
            "secret": secret,
            "tls": "true" if stream.tls else "false",
        }
    )
    servers = options.auth_http_address
    for server in random.Random().sample(servers, len(servers)):
        endpoint = server if "://" in server else f"http://{server}/auth"
        try:
            answer = await http.get_json(
                f"{endpoint}?{query}", options.http_client_request_timeout, options.client_tls()
            )
            return _read_state(secret, answer)
        except (*CONNECTION_ERRORS, *_MALFORMED):
            continue
    raise CommandError("E_AUTH_FAILED", "AUTH failed")


def _read_state(secret: bytes, answer: dict[str, Any]) -> AuthState:
    ttl = answer.get("ttl")
    if type(ttl) is not int or ttl <= 0:
        raise ValueError("ttl must be a positive integer")
    return AuthState(
        secret,
        identity=answer.get("identity") or "",
        identity_url=answer.get("identity_url") or "",
        authorizations=[Authorization(entry) for entry in answer.get("authorizations") or ()],
        expires=time.monotonic() + ttl,
    )
