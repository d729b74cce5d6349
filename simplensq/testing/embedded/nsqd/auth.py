"""Asking an auth server what a secret allows."""

from __future__ import annotations

import random
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from simplensq.testing.embedded import http
from simplensq.testing.embedded.nsqd.options import Options
from simplensq.testing.embedded.refusal import Refusal
from simplensq.testing.embedded.stream import ENDED, Stream

_MALFORMED = (ValueError, TypeError, AttributeError, re.error)


class Rule:
    """One entry of ``authorizations``. Its patterns are not anchored."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self._topic = re.compile(entry.get("topic") or "")
        self._channels = [re.compile(channel) for channel in entry.get("channels") or ()]
        self._permissions = set(entry.get("permissions") or ())
        if not self._permissions <= {"publish", "subscribe"}:
            raise ValueError("unknown permission")

    def allows(self, topic: str, channel: str) -> bool:
        """An empty ``channel`` means publishing, and has to match a pattern all the same."""
        return (
            ("subscribe" if channel else "publish") in self._permissions
            and self._topic.search(topic) is not None
            and any(pattern.search(channel) for pattern in self._channels)
        )


@dataclass(repr=False)
class Grants:
    secret: bytes
    identity: str
    identity_url: str
    rules: list[Rule]
    expires: float


async def fetch_grants(secret: bytes, stream: Stream, options: Options) -> Grants:
    """Try the auth servers in random order. A rejection and an outage look alike."""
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
            return _read_grants(secret, answer)
        except (*ENDED, *_MALFORMED):
            continue
    raise Refusal("E_AUTH_FAILED", "AUTH failed")


def _read_grants(secret: bytes, answer: dict[str, Any]) -> Grants:
    ttl = answer.get("ttl")
    if type(ttl) is not int or ttl <= 0:
        raise ValueError("ttl must be a positive integer")
    return Grants(
        secret,
        identity=answer.get("identity") or "",
        identity_url=answer.get("identity_url") or "",
        rules=[Rule(entry) for entry in answer.get("authorizations") or ()],
        expires=time.monotonic() + ttl,
    )
