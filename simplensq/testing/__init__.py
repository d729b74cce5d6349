"""Temporary NSQ clusters, and other tools for the tests of programs that use NSQ."""

from typing import TYPE_CHECKING

from simplensq import lazy

if TYPE_CHECKING:
    from simplensq.testing.auth import AuthRequest, AuthServer, Grant
    from simplensq.testing.backends import available_backends
    from simplensq.testing.cluster import Cluster
    from simplensq.testing.errors import BackendUnavailable, ClusterError
    from simplensq.testing.messages import make_message
    from simplensq.testing.node import Node
    from simplensq.testing.spy import Spy
else:
    # pytest imports this package in every run, for the plugin, so each name loads on first use.
    lazy.export(
        __name__,
        {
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
