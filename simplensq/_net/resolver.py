"""Host names, and the servers that each stands for."""

from __future__ import annotations

import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from queue import Empty

from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._net.sockets import Route
from simplensq._runtime import tasks
from simplensq._runtime.clock import monotonic

_MAX_AGE = 1.0  # Seconds for which an answer is reused, so a lookup and a connect share one.


def find_routes(address: Address, deadline: float) -> list[Route]:
    """Return the socket addresses to try, or raise ``socket.gaierror``."""
    if sys.platform != "win32" and address.is_unix:
        return [(socket.AF_UNIX, address.host)]
    if (family := addresses.family(address.host)) is not None:
        return [(family, tuple(address))]
    # getaddrinfo has no timeout, so it runs on a thread that can be left behind.
    # For a ``str`` it imports a codec, which Python cannot do once it has begun to exit.
    host = address.host.encode() if sys.is_finalizing() and address.host.isascii() else address.host
    look_up = partial(socket.getaddrinfo, host, address.port, 0, socket.SOCK_STREAM)
    try:
        found = tasks.call_with_deadline("resolver", look_up, deadline)
    except Empty:
        raise socket.gaierror("the name server did not answer in time") from None
    except (OSError, UnicodeError) as error:
        raise socket.gaierror(str(error)) from None
    return [(entry[0], entry[4]) for entry in found]


def may_be_several(address: Address) -> bool:
    """Tell whether this is a name that could stand for more than one server."""
    is_local = address.is_unix or address.host == "localhost"
    return not is_local and addresses.family(address.host) is None


class Resolver:
    """A name with several addresses of one family stands for a server at each of them.

    IPv6 addresses count only if there is no IPv4 one, as a server often has both. Once a name has
    had several, its servers keep their IP addresses as their identity, even if only one is left.
    Any thread may use this.
    """

    def __init__(self) -> None:
        self._routes: dict[Address, tuple[float, list[Route]]] = {}
        self._members: dict[Address, tuple[Address, ...]] = {}
        self._names: dict[Address, str] = {}

    def routes(self, address: Address, deadline: float) -> list[Route]:
        found_at, routes = self._routes.get(address, (0.0, []))
        if not routes or monotonic() > found_at + _MAX_AGE:
            routes = find_routes(address, deadline)
            self._routes[address] = monotonic(), routes
        return routes

    def resolve(self, address: Address, deadline: float) -> None:
        """Bring ``members`` up to date for one address, or raise ``socket.gaierror``."""
        if not may_be_several(address):
            return
        routes = self.routes(address, deadline)
        ipv4 = {target[0] for family, target in routes if family == socket.AF_INET}
        hosts = sorted(ipv4 or {target[0] for _, target in routes})
        if len(hosts) > 1 or address in self._members:
            members = tuple(Address(host, address.port) for host in hosts)
            self._names.update(dict.fromkeys(members, address.host))
            self._members[address] = members

    def refresh(self, given: Iterable[Address], deadline: float) -> None:
        """Resolve several addresses at once. A name that fails keeps the members that it had."""

        def resolve(address: Address) -> None:
            with suppress(OSError):
                self.resolve(address, deadline)

        tasks.call_for_each(resolve, filter(may_be_several, given), at_once=16)

    def members(self, *given: Address) -> list[Address]:
        """Return the servers that these addresses stood for when they were last resolved."""
        found = (member for each in given for member in self._members.get(each, (each,)))
        return list(dict.fromkeys(found))

    def name(self, address: Address) -> str:
        """Return the host name by which the user knows this server, which is what TLS verifies."""
        return "localhost" if address.is_unix else self._names.get(address, address.host)
