"""What a client may choose with IDENTIFY, and how its wishes are checked."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from simplensq.testing.embedded.nsqd.options import Options, milliseconds
from simplensq.testing.embedded.refusal import Refusal

_WISHES: dict[str, type] = {
    **dict.fromkeys(["client_id", "hostname", "user_agent"], str),
    **dict.fromkeys(["feature_negotiation", "tls_v1", "snappy", "deflate"], bool),
    **dict.fromkeys(["heartbeat_interval", "msg_timeout", "sample_rate", "deflate_level"], int),
    **dict.fromkeys(["output_buffer_size", "output_buffer_timeout"], int),
}


def read_wishes(body: bytes) -> dict[str, Any]:
    """Decode an IDENTIFY body. A field that is absent or null becomes 0, "" or false."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if isinstance(given, dict):
        wishes = {
            name: kind() if given.get(name) is None else given[name]
            for name, kind in _WISHES.items()
        }
        if all(type(wishes[name]) is kind for name, kind in _WISHES.items()):
            return wishes
    raise Refusal("E_BAD_BODY", "IDENTIFY failed to decode JSON body")


@dataclass
class Settings:
    """Durations are in milliseconds, as on the wire, and 0 means off."""

    client_id: str
    hostname: str
    msg_timeout: int
    output_buffer_timeout: int
    output_buffer_size: int = 16 * 1024
    heartbeat_interval: int = 30_000
    sample_rate: int = 0
    user_agent: str = ""
    snappy: bool = False
    deflate: bool = False

    @classmethod
    def default(cls, host: str, options: Options) -> Settings:
        timeouts = options.msg_timeout, options.output_buffer_timeout
        return cls(host, host, milliseconds(timeouts[0]), milliseconds(timeouts[1]))

    def grant(self, wishes: dict[str, Any], options: Options) -> None:
        def choose(name: str, least: int, most: int, off: int | None = None) -> None:
            wish = wishes[name]
            if wish == -1 and off is not None:
                setattr(self, name, off)
            elif wish and not least <= wish <= most:
                raise Refusal(
                    "E_BAD_BODY", f"IDENTIFY {name.replace('_', ' ')} ({wish}) is invalid"
                )
            elif wish:
                setattr(self, name, wish)

        self.client_id = wishes["client_id"]
        self.hostname = wishes["hostname"]
        self.user_agent = wishes["user_agent"]
        self.sample_rate = 0
        choose("heartbeat_interval", 1000, milliseconds(options.max_heartbeat_interval), off=0)
        choose(
            "output_buffer_timeout",
            milliseconds(options.min_output_buffer_timeout),
            milliseconds(options.max_output_buffer_timeout),
            off=0,
        )
        choose("output_buffer_size", 64, options.max_output_buffer_size, off=1)
        choose("sample_rate", 1, 99)
        choose("msg_timeout", 1000, milliseconds(options.max_msg_timeout))
        if wishes["output_buffer_size"] == -1:
            self.output_buffer_timeout = 0
