"""Temporary NSQ clusters, and other tools for the tests of programs that use NSQ."""

from typing import TYPE_CHECKING

from simplensq._runtime import lazy

if TYPE_CHECKING:
    from simplensq.testing._auth import AuthRequest, AuthServer, Grant
    from simplensq.testing._backends import available_backends
    from simplensq.testing._cluster import Cluster
    from simplensq.testing._errors import BackendUnavailable, ClusterError
    from simplensq.testing._messages import make_message
    from simplensq.testing._node import Node
    from simplensq.testing._spy import Spy
else:
    # pytest imports this package in every run, for the plugin, so each name loads on first use.
    lazy.export(
        __name__,
        {
            "AuthRequest": "_auth",
            "AuthServer": "_auth",
            "BackendUnavailable": "_errors",
            "Cluster": "_cluster",
            "ClusterError": "_errors",
            "Grant": "_auth",
            "Node": "_node",
            "Spy": "_spy",
            "available_backends": "_backends",
            "make_message": "_messages",
        },
    )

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
