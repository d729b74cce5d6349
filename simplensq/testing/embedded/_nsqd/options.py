"""nsqd's flags and their defaults. Durations are in seconds."""

from __future__ import annotations

import socket
import ssl
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from simplensq._net.addresses import Address
from simplensq.testing.embedded import _flags as flags

_TCP_ADDRESS = Address(flags.LOOPBACK, 4150)
_HTTP_ADDRESS = Address(flags.LOOPBACK, 4151)
_HTTPS_ADDRESS = Address(flags.LOOPBACK, 0)
_IGNORED = """
    data-path e2e-processing-latency-percentile e2e-processing-latency-window-time
    http-client-connect-timeout log-level log-prefix max-bytes-per-file queue-scan-selection-count
    queue-scan-worker-pool-max statsd-address statsd-exclude-ephemeral statsd-interval
    statsd-mem-stats statsd-prefix statsd-udp-packet-size sync-every sync-timeout verbose
"""
_TLS_VERSIONS = {
    **dict.fromkeys(["ssl3.0", "tls1.0", "tls1.1", "tls1.2"], ssl.TLSVersion.TLSv1_2),
    "tls1.3": ssl.TLSVersion.TLSv1_3,
}


@dataclass
class Options:
    tcp_address: Address = _TCP_ADDRESS
    http_address: Address = _HTTP_ADDRESS
    https_address: Address = _HTTPS_ADDRESS
    broadcast_address: str = flags.LOOPBACK
    broadcast_tcp_port: int = 0
    broadcast_http_port: int = 0
    lookupd_tcp_address: list[str] = field(default_factory=list)
    auth_http_address: list[str] = field(default_factory=list)
    http_client_request_timeout: float = 5.0
    node_id: int = zlib.crc32(socket.gethostname().encode()) % 1024

    tls_cert: str = ""
    tls_key: str = ""
    tls_required: str = "false"
    tls_root_ca_file: str = ""
    tls_client_auth_policy: str = ""
    tls_min_version: str = "tls1.2"
    snappy: bool = True
    deflate: bool = True
    max_deflate_level: int = 6

    mem_queue_size: int = 10_000
    max_msg_size: int = 1024 * 1024
    max_body_size: int = 5 * 1024 * 1024
    max_rdy_count: int = 2500
    max_channel_consumers: int = 0
    msg_timeout: float = 60.0
    max_msg_timeout: float = 900.0
    max_req_timeout: float = 3600.0
    max_heartbeat_interval: float = 60.0
    max_output_buffer_size: int = 64 * 1024
    output_buffer_timeout: float = 0.25
    min_output_buffer_timeout: float = 0.025
    max_output_buffer_timeout: float = 30.0

    def __post_init__(self) -> None:
        _check(0 <= self.node_id < 1024, "--node-id must be from 0 to 1023")
        _check(1 <= self.max_deflate_level <= 9, "--max-deflate-level must be from 1 to 9")
        _check(self.tls_min_version in _TLS_VERSIONS, "--tls-min-version must be like tls1.2")
        _check(
            self.tls_required in ("true", "false", "tcp-https"),
            "--tls-required must be true, false or tcp-https",
        )
        if self.tls_client_auth_policy and self.tls_required == "false":
            self.tls_required = "true"
        _check(
            self.tls_required == "false" or bool(self.tls_cert),
            "TLS cannot be required without --tls-cert and --tls-key",
        )

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Options:
        return flags.parse("nsqd", arguments, cls, _IGNORED)

    def server_tls(self) -> ssl.SSLContext | None:
        if not self.tls_cert:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = _TLS_VERSIONS[self.tls_min_version]
        context.load_cert_chain(self.tls_cert, self.tls_key or None)
        if self.tls_client_auth_policy in ("require", "require-verify"):
            context.verify_mode = ssl.CERT_REQUIRED
            if self.tls_root_ca_file:
                context.load_verify_locations(self.tls_root_ca_file)
            else:
                context.load_default_certs(ssl.Purpose.CLIENT_AUTH)
        return context

    def client_tls(self) -> ssl.SSLContext | None:
        """Return the context for reaching an auth server, or ``None`` for the system's."""
        if not self.tls_root_ca_file:
            return None
        return ssl.create_default_context(cafile=self.tls_root_ca_file)


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"embedded nsqd: {message}")
