"""The ways to run a server, and how one of them is chosen.

A backend is a module, imported only when it is considered, with two functions. ``check()``
raises ``BackendUnavailable`` unless it can run with nothing to download, and
``servers(cluster, folder, cleanup)`` returns the servers of a cluster, ready to be started.
"""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from simplensq.testing._errors import BackendUnavailable

if TYPE_CHECKING:
    from simplensq.testing._backends.server import Server
    from simplensq.testing._specs import ClusterSpec

NAMES = ("binary", "docker", "compose", "embedded")
PROGRAMS = ("nsqd", "nsqlookupd")


class Backend(Protocol):
    def check(self) -> None: ...

    def servers(self, cluster: ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]: ...


def available_backends() -> list[str]:
    """Return the backends that can run here and now, with nothing to download."""
    return [name for name in NAMES if _is_available(name)]


def resolve(name: str) -> str:
    """Return the backend that ``name`` stands for: itself, unless it is "auto"."""
    if name == "auto":
        return next(filter(_is_available, ("binary", "docker")), "embedded")
    if name not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {name!r}")
    return name


def describe_auto() -> str:
    """Say what "auto" stands for, as far as that is known without asking Docker."""
    return "binary" if _is_available("binary") else "docker or embedded"


def load(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ModuleNotFoundError as error:
        if error.name != "docker":
            raise
        raise BackendUnavailable(
            f"the {name} backend needs the docker package: pip install 'simplensq[testing]'"
        ) from error


def _is_available(name: str) -> bool:
    try:
        load(name).check()
    except BackendUnavailable:
        return False
    return True
