"""Imports that are put off until they are needed, so that a short program starts sooner."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from queue import Empty
from types import ModuleType

from simplensq._runtime.clock import monotonic
from simplensq._runtime.tasks import call_with_deadline

_IMPORT_TIMEOUT = 5.0  # Seconds after which the other thread must be waiting for the main thread.


def export(package: str, modules: Mapping[str, str]) -> None:
    """Give ``package`` each name in ``modules``, from the submodule that it maps to."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    # help() and tab completion list what dir() returns.
    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *modules}))


@cache
def import_module(name: str) -> ModuleType:
    """Import a module so that a signal handler that publishes cannot find it half loaded.

    Signal handlers run on the main thread, so another thread does the work. It is given up if it
    is waiting for an import that the main thread has begun.
    """
    if name not in sys.modules and threading.current_thread() is threading.main_thread():
        with suppress(Empty):
            call_with_deadline(
                "import", partial(importlib.import_module, name), monotonic() + _IMPORT_TIMEOUT
            )
    return importlib.import_module(name)
