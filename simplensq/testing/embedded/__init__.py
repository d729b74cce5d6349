"""In-process, in-memory stand-ins for nsqd and nsqlookupd, for tests, demos and local work.

Each server runs an asyncio loop on a thread of its own, and all of its state belongs to that
thread. Frames and commands are handled here, apart from the client's code, so that a mistake on
one side cannot be cancelled out by the same mistake on the other.
"""

from simplensq.testing.embedded.lookupd.server import Nsqlookupd
from simplensq.testing.embedded.nsqd.server import Nsqd

__all__ = ["Nsqd", "Nsqlookupd"]
