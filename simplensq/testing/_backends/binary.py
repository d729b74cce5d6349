"""The real programs from ``PATH``, as child processes."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from simplensq.testing import _leftovers as leftovers
from simplensq.testing import _specs as specs
from simplensq.testing._backends import PROGRAMS
from simplensq.testing._backends.server import TIMEOUT, Server
from simplensq.testing._errors import BackendUnavailable, ClusterError


def check() -> None:
    for program in PROGRAMS:
        if shutil.which(program) is None:
            raise BackendUnavailable(
                f"the binary backend needs {program} on PATH; install NSQ or use another backend"
            )
    if not hasattr(signal, "SIGSTOP"):
        raise BackendUnavailable(
            "the binary backend needs POSIX signals to stop and freeze servers, and this system "
            "has none; use the docker or embedded backend"
        )


def servers(cluster: specs.ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]:
    check()
    return [Process(spec) for spec in specs.server_specs(cluster, folder, cleanup)]


class Process(Server):
    _child: subprocess.Popen[bytes]
    _forget_child: Callable[[], None]
    """Call this once the child has ended, because another process may then get its id."""

    def start(self) -> None:
        # It stays in our process group, so that a signal to the group also ends it.
        with open(self.spec.folder / "log", "ab") as log:
            self._child = subprocess.Popen(
                [self.spec.program, *self.spec.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._forget_child = leftovers.if_killed(os.kill, self._child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self._child.terminate()
        self.thaw()
        try:
            self._child.wait(TIMEOUT)
        except subprocess.TimeoutExpired as error:
            raise ClusterError(f"{self.spec.program} ignored SIGTERM for {TIMEOUT} s") from error
        self._forget_child()

    def kill(self) -> None:
        self.discard()

    def freeze(self) -> None:
        self._child.send_signal(signal.SIGSTOP)
        if self._child.returncode is None:
            os.waitpid(self._child.pid, os.WUNTRACED)  # Its threads stop one by one.

    def thaw(self) -> None:
        self._child.send_signal(signal.SIGCONT)

    def discard(self) -> None:
        if hasattr(self, "_child"):
            self._child.kill()
            self._child.wait()
        if hasattr(self, "_forget_child"):
            self._forget_child()

    def has_exited(self) -> bool:
        if has_exited := self._child.poll() is not None:
            self._forget_child()
        return has_exited

    def log(self) -> str:
        return (self.spec.folder / "log").read_text(errors="replace")
