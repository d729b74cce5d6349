"""The places where telemetry joins a subscription. Without it, they cost nothing for a message."""

from __future__ import annotations

from collections.abc import Callable

from simplensq._consumer.stats import Stats
from simplensq.message import Batch, Message


class Observer:
    """This one observes nothing. ``simplensq._telemetry`` has the subclass that does."""

    message_type: type[Message] = Message
    batch_type: type[Batch] = Batch

    def wrap(self, handler: Callable[[Message], object]) -> Callable[[Message], object]:
        return handler

    def opened(self, read_stats: Callable[[], Stats]) -> None:
        pass

    def closed(self) -> None:
        """Read the stats for the last time. The I/O thread calls this."""
