"""Temporary NSQ clusters, and other tools for the tests of programs that use NSQ."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simplensq.testing.auth import AuthRequest, AuthServer, Grant
    from simplensq.testing.backends import available_backends
    from simplensq.testing.cluster import Cluster
    from simplensq.testing.errors import BackendUnavailable, ClusterError
    from simplensq.testing.messages import make_message
    from simplensq.testing.node import Node
    from simplensq.testing.spy import Spy

__all__ = [
    "AuthRequest",
    "AuthServer",
    "BackendUnavailable",
    "Cluster",
    "ClusterError",
    "Grant",
    "Node",
    "Spy",
    "available_backends",
    "make_message",
]

# pytest imports this package in every run, for the plugin, so each name loads on first use.
_HOMES = {
    "AuthRequest": "auth",
    "AuthServer": "auth",
    "BackendUnavailable": "errors",
    "Cluster": "cluster",
    "ClusterError": "errors",
    "Grant": "auth",
    "Node": "node",
    "Spy": "spy",
    "available_backends": "backends",
    "make_message": "messages",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
