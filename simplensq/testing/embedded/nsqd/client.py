"""A connected client as the queues see it, and the frames that it is sent."""

from __future__ import annotations

import enum
import struct
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from simplensq.testing.embedded.nsqd.auth import Grants
from simplensq.testing.embedded.nsqd.settings import Settings
from simplensq.testing.embedded.stream import Stream

RESPONSE, ERROR, _MESSAGE = range(3)

_FRAME_HEAD = struct.Struct(">ii")
_MESSAGE_HEAD = struct.Struct(">qH16s")


class Message(NamedTuple):
    id: str
    timestamp: int
    body: bytes
    attempts: int = 0


class State(enum.IntEnum):
    """Numbered as in nsqd's statistics."""

    NEW = 0
    SUBSCRIBED = 3
    CLOSING = 4


@dataclass(eq=False)
class Client:
    stream: Stream
    settings: Settings
    grants: Grants | None = None
    state: State = State.NEW
    connected_at: float = field(default_factory=time.time)
    ready_count: int = 0
    in_flight_count: int = 0
    message_count: int = 0
    finish_count: int = 0
    requeue_count: int = 0
    published: Counter[str] = field(default_factory=Counter)

    def has_room(self) -> bool:
        return self.in_flight_count < self.ready_count and not self.stream.congested

    def send(self, frame_type: int, payload: bytes) -> None:
        self.stream.write(_FRAME_HEAD.pack(len(payload) + 4, frame_type) + payload)

    def send_message(self, message: Message) -> None:
        head = _MESSAGE_HEAD.pack(message.timestamp, message.attempts, message.id.encode())
        self.send(_MESSAGE, head + message.body)
        self.message_count += 1
