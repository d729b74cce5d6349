"""Child processes, bounded in time and ended on the way out."""

import json
import os
import select
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from benchmarks import usage
from benchmarks.environments import ROOT, VARIABLES
from benchmarks.errors import Unable

POLL_INTERVAL = 0.02


class Child:
    """A process. If it times out or fails, `Unable` says so or gives its last line of stderr."""

    def __init__(
        self,
        command: list[str],
        time_limit: float,
        stdin: IO[bytes] | int = subprocess.PIPE,
        stdout: IO[bytes] | int = subprocess.PIPE,
        root: Path = ROOT,
    ) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._time_limit = time_limit
        self._started = time.perf_counter()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=self._errors,
                cwd=root,
                env=VARIABLES | {"PYTHONPATH": str(root)},
            )
        except FileNotFoundError:
            raise Unable("not on PATH") from None
        self.pid = self._process.pid

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._errors, self._process:
            self._process.kill()

    def read_line(self) -> str:
        self._await_readable(self._process.stdout)
        line = self._process.stdout.readline()
        if not line:
            raise self._crash()
        return line.decode().strip()

    def read_report(self) -> dict[str, Any]:
        return json.loads(self.read_line())

    def peak_mib(self) -> float:
        try:
            return usage.peak_mib(self.pid)
        except (KeyError, OSError):  # It has ended.
            raise self._crash() from None

    def wait_until(self, condition: Callable[[], object], goal: str) -> None:
        while not condition():
            if self._process.poll() is not None:
                raise self._crash()
            if not self._time_left():
                raise Unable(f"did not {goal} within {self._time_limit} s")
            time.sleep(POLL_INTERVAL)

    def wait_for_exit(self) -> dict[str, Any]:
        """Return a report like a meter's, for the whole life of the process."""
        kill_timer = threading.Timer(self._time_left(), self._process.kill)
        kill_timer.start()
        try:
            _, status, used = os.wait4(self.pid, 0)
        finally:
            kill_timer.cancel()
        seconds = time.perf_counter() - self._started
        self._process.returncode = os.waitstatus_to_exitcode(status)
        if not self._time_left():
            raise Unable(f"not done after {self._time_limit} s")
        if status:
            raise self._crash()
        return {"seconds": seconds, "cpu": used.ru_utime + used.ru_stime}

    def _await_readable(self, file: IO[Any]) -> None:
        if not select.select([file], [], [], self._time_left())[0]:
            raise Unable(f"not done after {self._time_limit} s")

    def _time_left(self) -> float:
        return max(0, self._started + self._time_limit - time.perf_counter())

    def _crash(self) -> Unable:
        status = self._process.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return Unable(lines[-1] if lines else f"exit status {status}")
