"""The stand-in servers, in this process."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from simplensq.testing import plans
from simplensq.testing.backends.server import Server
from simplensq.testing.embedded import Nsqd, Nsqlookupd
from simplensq.testing.errors import BackendUnavailable


def check() -> None:
    """It needs nothing but Python."""


def servers(order: plans.Order, folder: Path, cleanup: ExitStack) -> list[Server]:
    return [InProcess(plan) for plan in plans.draw(order, folder, cleanup)]


class InProcess(Server):
    def __init__(self, plan: plans.Plan) -> None:
        super().__init__(plan)
        try:
            self._server = Nsqd(plan.flags) if plan.program == "nsqd" else Nsqlookupd(plan.flags)
        except (OSError, ValueError) as error:
            raise BackendUnavailable(f"{error}; check the flags or use another backend") from error

    def start(self) -> None:
        self._server.start()

    def stop(self) -> None:
        self._server.stop()

    def kill(self) -> None:
        self._server.stop()  # It has no disk queue, so it has nothing to replay, and keeps all.

    def freeze(self) -> None:
        self._server.freeze()

    def thaw(self) -> None:
        self._server.thaw()

    def discard(self) -> None:
        self._server.stop()

    def has_exited(self) -> bool:
        return False  # Its failures come out of start().

    def log(self) -> str:
        return ""
