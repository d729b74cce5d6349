"""nsqlookupd's flags and their defaults. Durations are in seconds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from simplensq.net.addresses import Address
from simplensq.testing.embedded import flags

_TCP_ADDRESS = Address(flags.LOOPBACK, 4160)
_HTTP_ADDRESS = Address(flags.LOOPBACK, 4161)


@dataclass
class Options:
    tcp_address: Address = _TCP_ADDRESS
    http_address: Address = _HTTP_ADDRESS
    broadcast_address: str = flags.LOOPBACK
    inactive_producer_timeout: float = 300.0
    tombstone_lifetime: float = 45.0

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Options:
        return flags.parse("nsqlookupd", arguments, cls, "log-level log-prefix verbose")
