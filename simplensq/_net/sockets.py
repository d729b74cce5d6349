"""Opening a socket within a deadline."""

from __future__ import annotations

import socket
import sys
from collections.abc import Sequence
from typing import Any

from simplensq._net import addresses
from simplensq._runtime.clock import monotonic

if sys.platform == "linux":
    import fcntl
    import termios

Route = tuple[int, Any]
"""An address family, and a socket address in it."""


def connect(routes: Sequence[Route], deadline: float) -> socket.socket:
    """Try each route in turn, each with its share of the time."""
    *others, last = routes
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


def unacknowledged(sock: socket.socket) -> int:
    """Return how many of the bytes sent the other side has yet to take, or 0 if that is unknown."""
    if sys.platform != "linux":
        return 0
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def is_local(name: str, sock: socket.socket) -> bool:
    """Tell whether this is a Unix socket, or both the name and the peer reached are loopback."""
    return not _is_tcp(sock) or all(
        host in ("localhost", "::1") or (host.startswith("127.") and addresses.family(host))
        for host in (name, sock.getpeername()[0])
    )


def _is_tcp(sock: socket.socket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6)


def _open(route: Route, timeout: float) -> socket.socket:
    family, target = route
    sock = socket.socket(family)
    try:
        if _is_tcp(sock):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(timeout)
        sock.connect(target)
    except BaseException:
        sock.close()
        raise
    return sock
