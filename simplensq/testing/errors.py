"""What can go wrong with a test cluster."""

from simplensq.errors import NSQError


class ClusterError(NSQError):
    """A server did not start, stop, freeze or thaw."""


class BackendUnavailable(ClusterError):
    """The backend is not on this machine, or cannot give what was asked for."""
