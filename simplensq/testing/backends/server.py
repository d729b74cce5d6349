"""What a backend provides for each node."""

from __future__ import annotations

from abc import ABC, abstractmethod

from simplensq.testing.plans import Plan

PATIENCE = 30
"""Seconds that a server is given to start or stop, on a machine that may be very busy."""


class Server(ABC):
    """One nsqd or nsqlookupd. ``Node`` calls these methods one at a time, in a sensible order."""

    borrowed = False
    """Whether it ran before the cluster, and so has to run after it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def start(self) -> None:
        """Set it going. It need not be listening yet."""

    @abstractmethod
    def stop(self) -> None:
        """End it as SIGTERM does, also if it is frozen, and wait for that."""

    @abstractmethod
    def kill(self) -> None:
        """End it as SIGKILL does, also if it is frozen, and wait for that."""

    @abstractmethod
    def freeze(self) -> None: ...

    @abstractmethod
    def thaw(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """End it for good, in whatever state it is and as quickly as can be."""

    @abstractmethod
    def has_exited(self) -> bool:
        """Tell whether it has ended since it was last started."""

    @abstractmethod
    def log(self) -> str: ...
