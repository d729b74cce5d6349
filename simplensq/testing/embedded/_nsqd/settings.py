"""The settings that a client chooses with IDENTIFY, and their limits."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from simplensq.testing.embedded._nsqd.options import Options, milliseconds
from simplensq.testing.embedded._server import CommandError

_FIELDS: dict[str, type] = {
    **dict.fromkeys(["client_id", "hostname", "user_agent"], str),
    **dict.fromkeys(["feature_negotiation", "tls_v1", "snappy", "deflate"], bool),
    **dict.fromkeys(["heartbeat_interval", "msg_timeout", "sample_rate", "deflate_level"], int),
    **dict.fromkeys(["output_buffer_size", "output_buffer_timeout"], int),
}


def read_identify(body: bytes) -> dict[str, Any]:
    """Decode an IDENTIFY body. A field that is absent or null becomes 0, "" or false."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if isinstance(given, dict):
        fields = {
            name: kind() if given.get(name) is None else given[name]
            for name, kind in _FIELDS.items()
        }
        if all(type(fields[name]) is kind for name, kind in _FIELDS.items()):
            return fields
    raise CommandError("E_BAD_BODY", "IDENTIFY failed to decode JSON body")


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

    def update(self, fields: dict[str, Any], options: Options) -> None:
        def choose(name: str, least: int, most: int, off: int | None = None) -> None:
            value = fields[name]
            if value == -1 and off is not None:
                setattr(self, name, off)
            elif value and not least <= value <= most:
                reason = f"IDENTIFY {name.replace('_', ' ')} ({value}) is invalid"
                raise CommandError("E_BAD_BODY", reason)
            elif value:
                setattr(self, name, value)

        self.client_id = fields["client_id"]
        self.hostname = fields["hostname"]
        self.user_agent = fields["user_agent"]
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
        if fields["output_buffer_size"] == -1:
            self.output_buffer_timeout = 0
