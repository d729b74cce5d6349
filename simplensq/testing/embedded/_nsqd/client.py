"""A connected client: its counts, and the output buffer that its frames go through."""

from __future__ import annotations

import asyncio
import enum
import struct
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from simplensq.testing.embedded._nsqd.auth import AuthState
from simplensq.testing.embedded._nsqd.settings import Settings
from simplensq.testing.embedded._stream import Stream

RESPONSE, ERROR, _MESSAGE = range(3)

_DEFLATE_BUFFER_SIZE = 64 * 1024
_FRAME_HEAD = struct.Struct(">ii")
_MESSAGE_HEAD = struct.Struct(">qH16s")


class Message(NamedTuple):
    id: str
    timestamp: int
    body: bytes
    attempts: int = 0


class State(enum.IntEnum):
    """The numbers are those in nsqd's statistics."""

    NEW = 0
    SUBSCRIBED = 3
    CLOSING = 4


@dataclass(eq=False)
class Client:
    """As in nsqd, messages wait in an output buffer, which is flushed at four moments.

    They are: when the buffer is full, when any other frame is sent, when the client stops being
    ready (which ``Channel`` checks), and at a tick of a periodic timer. An empty queue does not
    flush it. A tick that had nothing to flush is saved, so a single message is sent at once.
    """

    stream: Stream
    settings: Settings
    auth: AuthState | None = None
    state: State = State.NEW
    connected_at: float = field(default_factory=time.time)
    ready_count: int = 0
    in_flight_count: int = 0
    message_count: int = 0
    finish_count: int = 0
    requeue_count: int = 0
    published: Counter[str] = field(default_factory=Counter)
    _buffer: bytearray = field(default_factory=bytearray)
    _next_tick: float = 0.0  # While this is in the past, a tick is saved.
    _flush_timer: asyncio.TimerHandle | None = None
    _heartbeat_timer: asyncio.TimerHandle | None = None

    def is_ready(self) -> bool:
        return self.in_flight_count < self.ready_count

    def can_receive(self) -> bool:
        return self.is_ready() and not self.stream.congested

    def send(self, frame_type: int, payload: bytes) -> None:
        self._buffer += _FRAME_HEAD.pack(len(payload) + 4, frame_type) + payload
        if frame_type != _MESSAGE:
            self.flush()

    def send_message(self, message: Message) -> None:
        head = _MESSAGE_HEAD.pack(message.timestamp, message.attempts, message.id.encode())
        self.send(_MESSAGE, head + message.body)
        self.message_count += 1
        # nsqd's deflate compressor holds data back too, even if the output buffer is turned off.
        size = _DEFLATE_BUFFER_SIZE if self.settings.deflate else self.settings.output_buffer_size
        if len(self._buffer) > 2 * size:
            self.flush()
        elif len(self._buffer) > size:  # The end of the frame fits in the next buffer, and waits.
            self.stream.write(self._buffer[:size])
            del self._buffer[:size]
        if self.settings.output_buffer_timeout and not self._flush_timer:
            self._flush_timer = asyncio.get_running_loop().call_at(self._next_tick, self._tick)

    def flush(self) -> None:
        if self._buffer:
            self.stream.write(self._buffer)
            self._buffer.clear()

    def start_timers(self) -> None:
        """Start the heartbeats and the flush timer, with the intervals in the settings."""
        now = asyncio.get_running_loop().time()
        self._next_tick = now + self.settings.output_buffer_timeout / 1000
        self._schedule_heartbeat()

    def stop_timers(self) -> None:
        for timer in filter(None, (self._flush_timer, self._heartbeat_timer)):
            timer.cancel()

    def _tick(self) -> None:
        self._flush_timer = None
        if self._buffer:
            self.flush()
            period = self.settings.output_buffer_timeout / 1000
            late_by = max(asyncio.get_running_loop().time() - self._next_tick, 0)
            self._next_tick += (late_by // period + 1) * period

    def _schedule_heartbeat(self) -> None:
        if interval := self.settings.heartbeat_interval / 1000:
            self._heartbeat_timer = asyncio.get_running_loop().call_later(interval, self._heartbeat)

    def _heartbeat(self) -> None:
        self.send(RESPONSE, b"_heartbeat_")
        self._schedule_heartbeat()
