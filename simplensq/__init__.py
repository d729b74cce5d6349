"""A synchronous NSQ client: messages in a plain ``for`` loop."""

from simplensq.backoff import Backoff
from simplensq.bus import Bus
from simplensq.client import Client
from simplensq.consuming.feed import NodeStats, Stats
from simplensq.consuming.message import Batch, Message
from simplensq.consuming.subscription import Subscription
from simplensq.errors import (
    AuthError,
    ConnectError,
    NSQError,
    ProtocolError,
    PublishError,
    RemoteError,
    RequestTimeout,
    ServerError,
    TLSError,
)
from simplensq.events import Event
from simplensq.publishing.pipeline import Pipeline
from simplensq.version import __version__

__all__ = [
    "AuthError",
    "Backoff",
    "Batch",
    "Bus",
    "Client",
    "ConnectError",
    "Event",
    "Message",
    "NSQError",
    "NodeStats",
    "Pipeline",
    "ProtocolError",
    "PublishError",
    "RemoteError",
    "RequestTimeout",
    "ServerError",
    "Stats",
    "Subscription",
    "TLSError",
    "__version__",
]
