"""Imports that are put off until they are needed, so that a short program starts sooner."""

from __future__ import annotations

import codecs
import importlib
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from queue import Empty
from types import ModuleType

from simplensq._runtime import hooks
from simplensq._runtime.clock import monotonic
from simplensq._runtime.tasks import call_with_deadline

_IMPORT_TIMEOUT = 5.0  # Seconds after which the other thread must be waiting for the main thread.
_kept: dict[str, ModuleType] = {}


def export(package: str, modules: Mapping[str, str]) -> None:
    """Give ``package`` each name in ``modules``, from the submodule that it maps to."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    # help() and tab completion list what dir() returns.
    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *modules}))


class Module:
    """Stands for a module, and imports it when one of its names is first used.

    An ``import`` in a function fails once Python has begun to exit, even if the module is loaded.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(import_module(self._name), attribute)


class ImportsAtExit:
    """Loads modules while that is still possible, for a ``__del__`` that may come later."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        hooks.close_at_exit(self)

    def close(self) -> None:
        for name in self.names:
            import_module(name)
        if self.names:
            codecs.lookup("idna")  # ``ssl`` loads this for its first host.
            loaded, standard = sys.modules.copy(), sys.stdlib_module_names
            _kept.update({name: loaded[name] for name in loaded if name.split(".")[0] in standard})


def restore_modules() -> None:
    """While Python exits, let the imports work that an HTTP request makes inside functions."""
    if sys.is_finalizing():
        sys.modules.update(_kept)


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
