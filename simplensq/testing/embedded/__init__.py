"""An nsqd and an nsqlookupd that run inside this process, for tests, demos and local work.

Each server runs an asyncio loop on its own thread, and only that thread uses the server's state.
The servers do not use the client's code for frames and commands. If they did, the same mistake on
both sides could go unnoticed.
"""

from simplensq.testing.embedded._lookupd import Nsqlookupd
from simplensq.testing.embedded._nsqd.server import Nsqd

__all__ = ["Nsqd", "Nsqlookupd"]
