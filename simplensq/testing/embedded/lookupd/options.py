"""nsqlookupd's flags and their defaults. Durations are in seconds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from simplensq.net.addresses import Address
from simplensq.testing.embedded import flags


@dataclass
class Options:
    tcp_address: Address = Address(flags.LOOPBACK, 4160)  # noqa: RUF009
    http_address: Address = Address(flags.LOOPBACK, 4161)  # noqa: RUF009
    broadcast_address: str = flags.LOOPBACK
    inactive_producer_timeout: float = 300.0
    tombstone_lifetime: float = 45.0

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Options:
        return flags.parse("nsqlookupd", arguments, cls, "log-level log-prefix verbose")
