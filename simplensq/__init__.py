"""A synchronous NSQ client: messages in a plain ``for`` loop."""

from typing import TYPE_CHECKING

from simplensq import lazy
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
from simplensq.producer.pipeline import Pipeline
from simplensq.version import __version__

# A program that publishes once and exits should not wait for these to load.
if TYPE_CHECKING:
    from simplensq.bus import Bus
    from simplensq.consumer.stats import NodeStats, Stats
    from simplensq.consumer.subscription import Subscription
    from simplensq.dead_letters import DeadLetterTopic
    from simplensq.producer.spool import Spool
    from simplensq.producer.spool_file import SpoolStatus
else:
    lazy.export(
        __name__,
        {
            "Bus": "bus",
            "DeadLetterTopic": "dead_letters",
            "NodeStats": "consumer.stats",
            "Spool": "producer.spool",
            "SpoolStatus": "producer.spool_file",
            "Stats": "consumer.stats",
            "Subscription": "consumer.subscription",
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
