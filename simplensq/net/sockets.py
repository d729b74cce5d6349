"""Opening a TCP socket within a deadline, name resolution included."""

from __future__ import annotations

import socket
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from simplensq import threads
from simplensq.net.addresses import Address

_Route = tuple[int, Any]  # An address family, and a socket address in it.


def connect(address: Address, deadline: float) -> socket.socket:
    """Try each address of the host in turn, each with its share of the time."""
    *others, last = routes = _resolve(address, deadline)
    for index, route in enumerate(others):
        try:
            return _open(route, remaining(deadline) / (len(routes) - index))
        except OSError:
            continue
    return _open(last, remaining(deadline))


def remaining(deadline: float) -> float:
    """Return the seconds left, or raise if there are none."""
    if (left := deadline - monotonic()) <= 0:
        raise TimeoutError
    return left


def is_loopback(address: Address, sock: socket.socket) -> bool:
    """Tell whether both the name dialled and the peer reached are this machine's loopback."""
    hosts = (address.host, sock.getpeername()[0])
    return all(
        host in ("localhost", "::1") or (host.startswith("127.") and _family(host) is not None)
        for host in hosts
    )


def _open(route: _Route, timeout: float) -> socket.socket:
    family, target = route
    sock = socket.socket(family)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(timeout)
        sock.connect(target)
    except BaseException:
        sock.close()
        raise
    return sock


def _resolve(address: Address, deadline: float) -> list[_Route]:
    if (family := _family(address.host)) is not None:
        return [(family, tuple(address))]

    # getaddrinfo has no timeout, so it runs on a thread that can be left behind.
    outcome: SimpleQueue[list[_Route] | OSError] = SimpleQueue()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            outcome.put([(entry[0], entry[4]) for entry in found])
        except (OSError, UnicodeError) as error:
            outcome.put(socket.gaierror(str(error)))

    threads.spawn("resolver", look_up)
    try:
        routes = outcome.get(timeout=remaining(deadline))
    except Empty:
        raise socket.gaierror("the name server did not answer in time") from None
    if isinstance(routes, OSError):
        raise routes
    return routes


def _family(host: str) -> int | None:
    """Return the address family of an IP address, and None for a name."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.inet_pton(family, host)
    except OSError:
        return None
    return family
