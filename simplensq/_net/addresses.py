"""Addresses as people type them, turned into one canonical form."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from typing import NamedTuple, TypeVar

from simplensq._hints import Hint, Text
from simplensq._runtime import checks

NSQD_TCP_PORT = 4150
NSQD_HTTP_PORT = 4151
LOOKUPD_HTTP_PORT = 4161

_T = TypeVar("_T")
_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_IPV6 = re.compile(r"[0-9A-Fa-f.]*(?::[0-9A-Fa-f.]*){2,7}(?:%[\w.-]+)?", re.ASCII)
_BRACKETED_IPV6 = re.compile(rf"\[{_IPV6.pattern}\]", re.ASCII)
_HOST_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:]*))(?::(?P<port>.*))?", re.DOTALL)
_URL = re.compile(r"(https?)://([^/?#\s]*@)?([^/?#]*)(/[^?#\s]*)?", re.IGNORECASE)


class Address(NamedTuple):
    """A TCP address, which prints as ``host:port``, or the path of a Unix socket with port 0."""

    host: str
    port: int

    @property
    def is_unix(self) -> bool:
        return self.host.startswith("/")

    def __str__(self) -> str:
        if self.is_unix:
            return f"unix://{self.host}"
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


def family(host: str) -> int | None:
    """Return the address family of an IP address, and None for a name."""
    found = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.inet_pton(found, host)
    except OSError:
        return None
    return found


def nsqd(text: str) -> Address:
    """Parse a TCP address or ``unix:///path``."""
    if not (isinstance(text, str) and text.strip().lower().startswith("unix:")):
        return tcp(text)
    # A path becomes part of message ids and log lines, where a space or a newline is syntax.
    match = re.fullmatch(r"unix://(/\S+)", text.strip(), re.IGNORECASE)
    if not (match and match[1].isprintable()):
        raise _bad_address(text, ValueError("it must look like 'unix:///path', with no space"))
    if not hasattr(socket, "AF_UNIX"):
        raise _bad_address(text, ValueError("this system has no Unix sockets"))
    return Address(match[1], 0)


def of_url(url: str) -> Address:
    """Return the host and port of a URL that :func:`http` has returned."""
    return tcp(without_login(url).split("/")[2])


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
        if not (login.isascii() and login.isprintable()) or "[" in login or "]" in login:
            raise ValueError("percent-encode its user name and password")
        # An "@" there may also end a password that has a slash, so the host would be a guess.
        if "@" in path or not path.isprintable():
            raise ValueError("percent-encode its password and its path")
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
        raise ValueError(Text("give ", Hint.HTTP_FOR_EACH, ", in the same order"))
    return urls


def check_token(name: str | Hint, token: str | None, urls: Iterable[str]) -> str | None:
    """Return a Bearer token if it can be sent to these URLs. No error quotes it."""
    checks.instance(str(name), token, (str, type(None)), "a str")
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError(
            Text(name, " must be printable ASCII with no space or newline, and not empty")
        )
    if token is not None and any(url != without_login(url) for url in urls):
        raise ValueError(
            Text("give either ", name, " or a user name and password in the URL, not both")
        )
    return token


def mapping(address_map: Mapping[str, str] | None) -> dict[Address, Address]:
    checks.instance("address_map", address_map, (Mapping, type(None)), "a mapping")
    return {tcp(listed): nsqd(reachable) for listed, reachable in (address_map or {}).items()}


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
    shown = without_login(text.strip())[:100]
    if re.search(r"""["'()<>{}[\]]""", _BRACKETED_IPV6.sub("", shown)):
        return ValueError(f"bad address {shown!r}: remove the quotes or brackets around it")
    return ValueError(f"bad address {shown!r}: {reason}")
