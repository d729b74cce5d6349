"""A client's options, checked once and then shared by everything that it starts."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, cast, get_args

from simplensq._hints import Hint
from simplensq._net import addresses
from simplensq._runtime import checks
from simplensq._version import __version__
from simplensq.backoff import Backoff

if TYPE_CHECKING:
    import ssl

Compression = Literal["snappy", "deflate"]
Strategy = Literal["round_robin", "random", "failover"]

SPOOL_LIMIT = 1 << 30
LARGEST_SPOOL_LIMIT = 2**62  # Sizes are added up in SQLite's 64-bit integers.
TEST_FOLDER = "_SIMPLENSQ_TEST_FOLDER"
"""``nsq_env`` puts pytest's temporary folder in this variable, so that subprocesses know it too."""
TEST_SPOOLS = "simplensq-spools"


def from_environment(given: Mapping[str, object], has_nsqd: bool = False) -> dict[str, str | None]:
    """Return what the environment says about the options that are missing or None."""
    variables = {"auth_secret": "NSQ_AUTH_SECRET", "lookupd_token": "NSQ_LOOKUPD_TOKEN"}
    if not has_nsqd and given.get("nsqd") is None and given.get("lookupd") is None:
        variables |= {"nsqd": "NSQD_TCP_ADDRESSES", "lookupd": "NSQLOOKUPD_HTTP_ADDRESSES"}
    found = {
        option: os.environ.get(variable, "").strip() or None
        for option, variable in variables.items()
        if given.get(option) is None
    }
    if (folder := os.environ.get(TEST_FOLDER)) and (spool := given.get("spool")) is not None:
        path = check_spool(cast(str, spool))
        found["spool"] = path if path.startswith(folder + os.sep) else spool_for_tests(path, folder)
    return found


def spool_for_tests(path: str, folder: str) -> str:
    """Return the file that takes a real spool's place, so that no message changes cluster."""
    import hashlib

    return os.path.join(folder, TEST_SPOOLS, hashlib.sha256(os.fsencode(path)).hexdigest()[:16])


class Servers:
    """Where a cluster is, and how its nsqlookupd are asked. ``ClusterAdmin`` has this too."""

    def __init__(
        self,
        nsqd: str | Iterable[str] | None,
        lookupd: str | Iterable[str] | None = None,
        nsqd_http: str | Iterable[str] | None = None,
        address_map: Mapping[str, str] | None = None,
        lookupd_tls: ssl.SSLContext | None = None,
        lookupd_token: str | None = None,
    ) -> None:
        self.nsqds = () if nsqd is None else addresses.several("nsqd", nsqd, addresses.nsqd)
        self.lookupds = addresses.lookupd_urls(lookupd)
        self.nsqd_urls = addresses.nsqd_urls(nsqd_http, self.nsqds)
        self.address_map = addresses.mapping(address_map)
        checks.instance("lookupd_tls", lookupd_tls, _context_types(), "an ssl.SSLContext")
        self.lookupd_tls = lookupd_tls
        self.lookupd_token = addresses.check_token(Hint.LOOKUPD_TOKEN, lookupd_token, self.lookupds)

    def only(self, nsqd: str) -> Servers:
        servers, address = Servers(None), addresses.nsqd(nsqd)
        pairs = zip(self.nsqds, self.nsqd_urls, strict=False)
        servers.nsqds = (address,)
        servers.nsqd_urls = tuple(url for each, url in pairs if each == address)
        return servers


class Settings:
    """What :class:`simplensq.Client` makes of its arguments. It fills this in, once.

    It is no tuple, because tools that report errors print those, and it holds the secret.
    """

    servers: Servers
    tls: bool | ssl.SSLContext | None
    secret: bytes | None
    identity: Mapping[str, object]
    """The fields of IDENTIFY that are the same for every connection."""
    timeout: float
    heartbeat_interval: float
    poll_interval: float
    reconnect: Backoff
    strategy: Strategy
    max_message_size: int
    spool: str | None
    spool_limit: int
    telemetry: bool

    @property
    def nsqds(self) -> tuple[addresses.Address, ...]:
        return self.servers.nsqds

    @property
    def lookupds(self) -> tuple[str, ...]:
        return self.servers.lookupds

    def modules_for_publishing(self) -> list[str]:
        """Return the modules that a publish may have to import."""
        needs = {
            "simplensq._http.servers": not self.nsqds,
            "simplensq._wire.tls": self.tls or self.secret,
            "ssl": self.tls or self.secret,
            "sqlite3": self.spool,
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def describe_lookupds(self) -> str:
        return ", ".join(map(addresses.without_login, self.lookupds))


def make_identity(
    compression: Compression | None,
    deflate_level: int,
    msg_timeout: float | None,
    **names: str | None,
) -> dict[str, object]:
    """Return the fields of IDENTIFY. ``names`` are those that nsqd takes as they are."""
    checks.choice("compression", compression, (None, *get_args(Compression)))
    for field, name in names.items():
        checks.instance(field, name, (str, type(None)), "a str")
    hostname = names["hostname"] or socket.gethostname()
    identity: dict[str, object] = {
        **{field: name for field, name in names.items() if name is not None},
        "client_id": names["client_id"] or hostname.partition(".")[0],
        "hostname": hostname,
        "user_agent": f"simplensq/{__version__}",
        "snappy": compression == "snappy",
        "deflate": compression == "deflate",
        "deflate_level": checks.integer("deflate_level", deflate_level, most=9),
    }
    if msg_timeout is not None:
        identity["msg_timeout"] = round(checks.seconds("msg_timeout", msg_timeout, least=1) * 1000)
    return identity


def check_tls(tls: bool | ssl.SSLContext | None) -> bool | ssl.SSLContext | None:
    checks.instance("tls", tls, (bool, *_context_types()), "a bool or an ssl.SSLContext")
    return tls


def _context_types() -> tuple[type, ...]:
    # A program that has made a context has imported ssl. Others need not wait for that import.
    return type(None), getattr(sys.modules.get("ssl"), "SSLContext", type(None))


def check_spool(spool: str | os.PathLike[str]) -> str:
    """Return the real path, so that neither a link nor a later ``chdir`` makes it two spools."""
    checks.instance("spool", spool, (str, os.PathLike), "a path")
    if not (path := os.fsdecode(spool)):
        raise ValueError("spool is empty; pass None for no spool")
    return os.path.realpath(os.path.expanduser(path))


def check_secret(secret: str | bytes | None) -> bytes | None:
    checks.instance("auth_secret", secret, (str, bytes, type(None)), "a str or bytes")
    if secret is not None and not secret:
        raise ValueError("auth_secret is empty; pass None for no secret")
    return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
