"""A client's options, checked once and then shared by everything that it starts."""

from __future__ import annotations

import os
import socket
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, get_args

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


def add_environment(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options, with those that are missing or None taken from the environment."""
    variables = {"auth_secret": "NSQ_AUTH_SECRET", "lookupd_token": "NSQ_LOOKUPD_TOKEN"}
    if options.get("nsqd") is None and options.get("lookupd") is None:
        variables |= {"nsqd": "NSQD_TCP_ADDRESSES", "lookupd": "NSQLOOKUPD_HTTP_ADDRESSES"}
    return options | {
        option: os.environ.get(variable, "").strip() or None
        for option, variable in variables.items()
        if options.get(option) is None
    }


class Settings:
    """The arguments of :class:`simplensq.Client`, which lists and documents them."""

    def __init__(self, given: SimpleNamespace) -> None:
        nsqd = "127.0.0.1" if given.nsqd is None and given.lookupd is None else given.nsqd
        self.nsqds = () if nsqd is None else addresses.several("nsqd", nsqd, addresses.nsqd)
        self.lookupds = addresses.lookupd_urls(given.lookupd)
        self.nsqd_urls = addresses.nsqd_urls(given.nsqd_http, self.nsqds)
        self.address_map = addresses.mapping(given.address_map)

        checks.instance("tls", given.tls, (bool, *_context_types()), "a bool or an ssl.SSLContext")
        checks.instance("lookupd_tls", given.lookupd_tls, _context_types(), "an ssl.SSLContext")
        if given.lookupd_tls and not any(url.startswith("https") for url in self.lookupds):
            raise ValueError("lookupd_tls needs an https:// URL in lookupd")
        self.tls: bool | ssl.SSLContext | None = given.tls
        self.lookupd_tls: ssl.SSLContext | None = given.lookupd_tls
        self.lookupd_token = addresses.check_token(
            Hint.LOOKUPD_TOKEN, given.lookupd_token, self.lookupds
        )
        self.spool = None if given.spool is None else check_spool(given.spool)
        self.spool_limit = checks.integer("spool_limit", given.spool_limit, most=2**62)
        self.telemetry = checks.flag("telemetry", given.telemetry)
        self.secret = _check_secret(given.auth_secret)
        self.timeout = checks.timeout("timeout", given.timeout)
        self.heartbeat_interval = checks.seconds(
            "heartbeat_interval", given.heartbeat_interval, least=1
        )
        self.poll_interval = checks.timeout("lookupd_poll_interval", given.lookupd_poll_interval)
        checks.instance("reconnect", given.reconnect, Backoff, "a Backoff")
        self.reconnect: Backoff = given.reconnect
        self.strategy: Strategy = checks.choice("strategy", given.strategy, get_args(Strategy))
        self.max_message_size = checks.integer("max_message_size", given.max_message_size)

        checks.choice("compression", given.compression, (None, *get_args(Compression)))
        checks.instance("hostname", given.hostname, (str, type(None)), "a str")
        checks.instance("client_id", given.client_id, (str, type(None)), "a str")
        hostname = given.hostname or socket.gethostname()
        self.identity: dict[str, object] = {
            "client_id": given.client_id or hostname.partition(".")[0],
            "hostname": hostname,
            "user_agent": f"simplensq/{__version__}",
            "snappy": given.compression == "snappy",
            "deflate": given.compression == "deflate",
            "deflate_level": checks.integer("deflate_level", given.deflate_level, most=9),
        }
        for name in "topology_region", "topology_zone":
            if (place := getattr(given, name)) is not None:
                checks.instance(name, place, str, "a str")
                self.identity[name] = place
        if given.msg_timeout is not None:
            checks.seconds("msg_timeout", given.msg_timeout, least=1)
            self.identity["msg_timeout"] = round(given.msg_timeout * 1000)

    def for_node(self, nsqd: str) -> Settings:
        settings, address = object.__new__(Settings), addresses.nsqd(nsqd)
        pairs = zip(self.nsqds, self.nsqd_urls, strict=False)
        urls = tuple(url for each, url in pairs if each == address)
        vars(settings).update(vars(self), nsqds=(address,), nsqd_urls=urls, lookupds=())
        settings.lookupd_tls = None
        settings.spool = None  # Another client would send this one's messages to any node.
        return settings

    def describe_lookupds(self) -> str:
        return ", ".join(map(addresses.without_login, self.lookupds))


def _context_types() -> tuple[type, ...]:
    # A program that has made a context has imported ssl. Others need not wait for that import.
    return type(None), getattr(sys.modules.get("ssl"), "SSLContext", type(None))


def check_spool(spool: str | os.PathLike[str]) -> str:
    """Return the real path, so that neither a link nor a later ``chdir`` makes it two spools."""
    checks.instance("spool", spool, (str, os.PathLike), "a path")
    if not (path := os.fsdecode(spool)):
        raise ValueError("spool is empty; pass None for no spool")
    return os.path.realpath(os.path.expanduser(path))


def _check_secret(secret: str | bytes | None) -> bytes | None:
    checks.instance("auth_secret", secret, (str, bytes, type(None)), "a str or bytes")
    if secret is not None and not secret:
        raise ValueError("auth_secret is empty; pass None for no secret")
    return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
