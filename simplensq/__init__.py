"""A synchronous NSQ client: messages in a plain ``for`` loop.

PYTEST_DONT_REWRITE, or pytest warns if a program imports this package before ``pytest.main()``.
"""

from typing import TYPE_CHECKING

from simplensq._producer.pipeline import Pipeline
from simplensq._runtime import lazy
from simplensq._version import __version__
from simplensq.backoff import Backoff
from simplensq.client import Client
from simplensq.errors import (
    AuthError,
    BacklogError,
    ConnectError,
    NSQError,
    ProtocolError,
    PublishError,
    Reject,
    RemoteError,
    RequestTimeout,
    ServerError,
    SpoolError,
    TLSError,
)
from simplensq.events import Event
from simplensq.message import Batch, Message

# A program that publishes once and exits should not wait for these to load.
if TYPE_CHECKING:
    from simplensq._consumer.stats import NodeStats, Stats
    from simplensq._producer.spool import Spool
    from simplensq._producer.spool_file import SpoolStatus
    from simplensq.bus import Bus
    from simplensq.dead_letters import DeadLetterTopic
    from simplensq.subscription import Subscription
else:
    lazy.export(
        __name__,
        {
            "Bus": "bus",
            "DeadLetterTopic": "dead_letters",
            "NodeStats": "_consumer.stats",
            "Spool": "_producer.spool",
            "SpoolStatus": "_producer.spool_file",
            "Stats": "_consumer.stats",
            "Subscription": "subscription",
        },
    )


__all__ = [
    "AuthError",
    "BacklogError",
    "Backoff",
    "Batch",
    "Bus",
    "Client",
    "ConnectError",
    "DeadLetterTopic",
    "Event",
    "Message",
    "NSQError",
    "NodeStats",
    "Pipeline",
    "ProtocolError",
    "PublishError",
    "Reject",
    "RemoteError",
    "RequestTimeout",
    "ServerError",
    "Spool",
    "SpoolError",
    "SpoolStatus",
    "Stats",
    "Subscription",
    "TLSError",
    "__version__",
]
