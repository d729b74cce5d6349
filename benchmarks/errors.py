"""The one way in which a run fails."""


class Unable(Exception):
    """A contender crashed, hung, cannot be installed or left the work undone."""
