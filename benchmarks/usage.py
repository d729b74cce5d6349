"""What a running process has used so far."""

import contextlib
import ctypes
import os
import time
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all its threads, those that have ended included."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def peak_mib(pid: int) -> float:
    """Return its peak resident memory. Unlike ``ru_maxrss``, this leaves its parent's out."""
    return int(_status(pid)["VmHWM"].split()[0]) / 1024


def count_threads(pid: int) -> int:
    return int(_status(pid)["Threads"])


def children_named(name: str) -> list[int]:
    """Return the ids of this process's children that run the program of that name."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has just ended.
            status = _status(int(process.name))
            if status["Name"] == name and int(status["PPid"]) == os.getpid():
                found.append(int(process.name))
    return found


def _status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
