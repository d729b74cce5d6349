"""Public names that are imported when they are first used."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module


def export(package: str, modules: Mapping[str, str]) -> None:
    """Give ``package`` each name in ``modules``, from the submodule that it maps to."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    # help() and tab completion list what dir() returns.
    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *modules}))
