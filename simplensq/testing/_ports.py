"""Free loopback ports."""

from __future__ import annotations

import socket
import sys
from contextlib import ExitStack

HOST = "127.0.0.1"

_reserved: set[int] = set()  # Where no socket holds a port, the system may offer it twice.


def reserve(count: int, cleanup: ExitStack) -> list[int]:
    """Return free ports and, on Linux, keep them from other programs until ``cleanup``.

    Linux lets a server listen on a port to which an idle socket is bound, if both set
    ``SO_REUSEADDR``. It gives that port to no other program, and refuses connections to it while
    the server is down. Other systems do not allow this, so another program may take the port.
    """
    with ExitStack() as held:
        found: list[int] = []
        while len(found) < count:
            sock = held.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((HOST, 0))
            if (port := sock.getsockname()[1]) not in _reserved:
                found.append(port)
                _reserved.add(port)
                cleanup.callback(_reserved.discard, port)
        if sys.platform == "linux":
            cleanup.enter_context(held.pop_all())
        return found
