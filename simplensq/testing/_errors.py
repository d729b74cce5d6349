"""What can go wrong with a test cluster."""

from simplensq.errors import NSQError


class ClusterError(NSQError):
    """A test cluster could not do what was asked, such as start or stop a server."""


class BackendUnavailable(ClusterError):
    """The backend is not on this machine, or cannot provide the cluster that was asked for."""
