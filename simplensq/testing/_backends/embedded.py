"""The stand-in servers, in this process."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from simplensq.testing import _specs as specs
from simplensq.testing._backends.server import Server
from simplensq.testing._errors import BackendUnavailable
from simplensq.testing.embedded import Nsqd, Nsqlookupd


def check() -> None:
    """It needs nothing but Python."""


def servers(cluster: specs.ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]:
    return [InProcess(spec) for spec in specs.server_specs(cluster, folder, cleanup)]


class InProcess(Server):
    def __init__(self, spec: specs.ServerSpec) -> None:
        super().__init__(spec)
        try:
            self._server = Nsqd(spec.flags) if spec.program == "nsqd" else Nsqlookupd(spec.flags)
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
