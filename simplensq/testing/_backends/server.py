"""What a backend provides for each node."""

from __future__ import annotations

from abc import ABC, abstractmethod

from simplensq.testing._ports import HOST
from simplensq.testing._specs import ServerSpec

TIMEOUT = 30
"""Seconds that a server is given to start or stop, on a machine that may be very busy."""


class Server(ABC):
    """One nsqd or nsqlookupd. ``Node`` calls these methods one at a time, in a valid order."""

    borrowed = False
    """Whether it was running before the cluster was opened. If so, it must also run afterwards."""
    is_new = False
    """Whether it is certain to have no data from before the cluster was opened."""
    service: str | None = None
    """Its name in a Compose file."""
    project: str | None = None
    """The name of its Compose project."""
    project_hosts: frozenset[str] = frozenset()
    """The host names of the containers of that project."""

    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec

    def addresses(self) -> tuple[str, str]:
        """Return the TCP and HTTP addresses at which this machine reaches the running server."""
        return f"{HOST}:{self.spec.tcp_port}", f"{HOST}:{self.spec.http_port}"

    @abstractmethod
    def start(self) -> None:
        """Start it. It does not have to be listening when this returns."""

    @abstractmethod
    def stop(self) -> None:
        """End it as SIGTERM does, even if it is frozen, and wait until it has ended."""

    @abstractmethod
    def kill(self) -> None:
        """End it as SIGKILL does, even if it is frozen, and wait until it has ended."""

    @abstractmethod
    def freeze(self) -> None: ...

    @abstractmethod
    def thaw(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Remove it as quickly as possible, in any state. It is not started again."""

    @abstractmethod
    def has_exited(self) -> bool:
        """Tell whether it has ended since it was last started."""

    @abstractmethod
    def log(self) -> str: ...
