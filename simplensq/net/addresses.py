"""Addresses as people type them, turned into one canonical form."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from typing import NamedTuple, TypeVar

from simplensq import checks

NSQD_TCP_PORT = 4150
NSQD_HTTP_PORT = 4151
LOOKUPD_HTTP_PORT = 4161

_T = TypeVar("_T")
_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_IPV6 = re.compile(r"[0-9A-Fa-f.]*(?::[0-9A-Fa-f.]*){2,7}(?:%[\w.-]+)?", re.ASCII)
_HOST_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:]*))(?::(?P<port>.*))?", re.DOTALL)
_URL = re.compile(r"(https?)://([^/?#\s]*@)?([^/?#]*)(/[^?#\s]*)?", re.IGNORECASE)


class Address(NamedTuple):
    """A TCP address. It prints as ``host:port``, with brackets around an IPv6 host."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def make(host: str, port: int) -> Address:
    """Join a host (a name, or an IP address without brackets) and a port."""
    if len(host) > 253 or not (_NAME.fullmatch(host) or _IPV6.fullmatch(host)):
        raise ValueError(f"{host[:80]!r} is not a host name or an IP address")
    host, percent, zone = host.partition("%")
    if ":" in host:
        try:
            socket.inet_pton(socket.AF_INET6, host)
        except OSError:
            raise ValueError(f"{host[:80]!r} is not an IPv6 address") from None
    return Address(host.lower() + percent + zone, checks.integer("a port", port, most=65535))


def tcp(text: str, default_port: int = NSQD_TCP_PORT) -> Address:
    """Parse ``host``, ``host:port``, ``[::1]:port`` or ``tcp://host:port``."""
    checks.instance("an address", text, str, "a str such as 'host:port'")
    scheme, _, rest = text.strip().rpartition("://")
    try:
        if scheme.lower() not in ("", "tcp"):
            raise ValueError(f"it must be a TCP address such as 'host:{default_port}', not a URL")
        return _host_and_port(rest.removesuffix("/"), default_port)
    except ValueError as error:
        raise _bad_address(text, error) from None


def http(text: str, default_port: int) -> str:
    """Return the base URL, with no slash at its end, for ``host[:port]`` or a full URL."""
    checks.instance("an address", text, str, "a str such as 'host:port' or a URL")
    if not text.strip().lower().startswith("http") or "://" not in text:
        return f"http://{tcp(text, default_port)}"
    try:
        if not (match := _URL.fullmatch(text.strip())):
            raise ValueError("it must be an http(s) URL with no space, query or fragment")
        scheme, login, place, path = match.groups("")
        if not login.isascii() or "[" in login or "]" in login:
            raise ValueError("percent-encode its user name and password")
        address = _host_and_port(place, 443 if scheme.lower() == "https" else 80)
    except ValueError as error:
        raise _bad_address(text, error) from None
    # Other NSQ clients take the lookup endpoint itself, so people paste that.
    return f"{scheme.lower()}://{login}{address}{path.rstrip('/').removesuffix('/lookup')}"


def several(name: str, value: str | Iterable[str], parse: Callable[[str], _T]) -> tuple[_T, ...]:
    """Parse one address, a comma-separated string or a sequence; drop repeats."""
    if isinstance(value, str):
        value = [value]
    elif isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a str or a sequence of them, not {type(value).__name__}")
    texts = []
    for item in value:
        checks.instance(f"each address in {name}", item, str, "a str such as 'host:port'")
        texts += [text for text in item.split(",") if text.strip()]
    if not texts:
        raise ValueError(f"{name} holds no address")
    return tuple(dict.fromkeys(map(parse, texts)))


def lookupd_urls(lookupd: str | Iterable[str] | None) -> tuple[str, ...]:
    parse = partial(http, default_port=LOOKUPD_HTTP_PORT)
    return () if lookupd is None else several("lookupd", lookupd, parse)


def nsqd_urls(nsqd_http: str | Iterable[str] | None, nsqds: Sized) -> tuple[str, ...]:
    """Parse the HTTP addresses that go with the TCP addresses in ``nsqds``, if there are any."""
    parse = partial(http, default_port=NSQD_HTTP_PORT)
    urls = () if nsqd_http is None else several("nsqd_http", nsqd_http, parse)
    if urls and len(nsqds) not in (0, len(urls)):
        raise ValueError("give one nsqd_http address for each nsqd address, in the same order")
    return urls


def mapping(address_map: Mapping[str, str] | None) -> dict[Address, Address]:
    checks.instance("address_map", address_map, (Mapping, type(None)), "a mapping")
    return {tcp(listed): tcp(reachable) for listed, reachable in (address_map or {}).items()}


def without_login(url: str) -> str:
    """Return ``url`` as it may be shown, without a user name or password."""
    scheme, slashes, rest = url.partition("://")
    return scheme + slashes + rest.rpartition("@")[2] if slashes else url.rpartition("@")[2]


def _host_and_port(text: str, default_port: int) -> Address:
    if "@" in text:
        raise ValueError("it cannot hold a user name or password")
    if _IPV6.fullmatch(text):
        if re.search(r":\d{4,5}$", text):
            raise ValueError("put an IPv6 host in brackets, as in '[::1]:4150'")
        return make(text, default_port)
    if text.isdigit():
        raise ValueError(f"it has no host; did you mean '127.0.0.1:{text}'?")
    if not (match := _HOST_PORT.fullmatch(text)):
        raise ValueError("it must look like 'host:port'")
    port = match["port"]
    if port is not None and not re.fullmatch(r"[0-9]{1,5}", port):
        raise ValueError("its port must be a number; put commas between addresses")
    return make(match["ipv6"] or match["name"] or "", default_port if port is None else int(port))


def _bad_address(text: str, reason: ValueError) -> ValueError:
    return ValueError(f"bad address {without_login(text.strip())[:100]!r}: {reason}")
