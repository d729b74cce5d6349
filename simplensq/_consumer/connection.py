"""One subscribed connection, which the I/O loop reads and writes without blocking."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from simplensq._consumer.rdy import Window
from simplensq._consumer.window_size import WindowSize
from simplensq._net.addresses import Address
from simplensq._net.transport import Transport
from simplensq._wire import commands, frames, refusals
from simplensq.errors import NSQError, ProtocolError, ServerError

_STRAGGLER_WAIT = 0.03  # Seconds after CLOSE_WAIT by which nsqd has flushed a last message.
_LONGEST_STRAGGLER_WAIT = 0.5  # A slow reply to CLS makes that wait longer, up to this.
_WRITE_FAILURE_MEMORY = 600.0  # Seconds after which a node's disk is given another chance.
_NOP_AFTER = 1.25  # Heartbeat intervals. nsqd drops a client that has been silent for two.
_DEAD_AFTER = 1.75  # Heartbeat intervals of silence. The checks add up to an eighth of one.


class Target(NamedTuple):
    """A topic on one nsqd."""

    address: Address
    topic: str


class Connection:
    """Its methods raise one of ``dialer.FAILURES`` when the connection has failed.

    :param unwritten: The connection enters itself here when it has commands to write.
    :param timeout: Seconds for which a ping or CLS may go unanswered while no data is moving.
    :param write_failure: That of the connection that this one replaces.
    """

    def __init__(
        self,
        target: Target,
        channel: str,
        transport: Transport,
        unwritten: dict[Connection, None],
        now: float,
        timeout: float,
        write_failure: tuple[float, NSQError] | None = None,
    ) -> None:
        transport.socket.setblocking(False)
        self.target = target
        self.socket = transport.socket
        self.terms = transport.terms
        self.id_suffix = f"@{target.address}/{target.topic}/{channel}"
        size = WindowSize(transport.round_trip, longest_wait=self.terms.msg_timeout / 3)
        self.window = Window(self.terms.max_rdy, size)
        self.is_open = True
        """It can still carry acknowledgements."""
        self.is_receiving = False
        """The last read ended in the middle of a frame."""
        self.is_closing = False
        self.close_confirmed = False
        self.write_failure = write_failure
        """When and why nsqd could not store a requeued message, if that has happened lately."""
        self.pong_at = -math.inf
        """When every ping had its reply. It is infinity while one has none."""
        self._timeout = timeout
        self._transport = transport
        self._unwritten = unwritten
        self._commands: list[bytes] = []
        self.output = bytearray()
        """What was written, and the socket has yet to take."""
        self._sent_rdy = 0
        self._heard_at = self._spoke_at = self._moved_at = now
        self._pings = 0
        self._requeued_at = -math.inf
        self._awaits_reply_since = self._close_deadline = math.inf
        self._requeue_on_close: list[str] = []

    @property
    def write_error(self) -> NSQError | None:
        return self.write_failure[1] if self.write_failure else None

    def read(self, now: float, buffer: memoryview) -> Iterator[frames.Frames]:
        """Read once. Each reply that is yielded must be passed to ``take_reply``."""
        try:
            data = self._transport.receive_through(buffer)
        except BlockingIOError:
            return
        self._heard_at, stream, has_only_replies = now, self._transport.stream, False
        for read in stream.frames(data):
            self.is_receiving = stream.is_in_frame
            if read.replies:
                has_only_replies = not read.ids
            yield read
        if not has_only_replies:  # Heartbeats do not bring a reply any nearer.
            self._moved_at = now

    def take_reply(self, reply: frames.Reply, now: float) -> refusals.FailedAck | None:
        """Deal with a reply. Return it if it refuses a FIN, REQ or TOUCH, or ends the last ping."""
        if reply.is_error:
            if (failed := refusals.failed_ack(reply.text)) is None:
                raise refusals.explain(reply.text)
            if failed.is_lost:
                reason = f"nsqd {self.target.address} cannot store messages ({failed.reason})"
                self.write_failure = now, ServerError(reason, "E_REQ_FAILED")
            return failed if not failed.is_pong or self._take_pong(now) else None
        if reply.text == frames.HEARTBEAT:
            self.send(commands.NOP)
        elif reply.text == frames.CLOSE_WAIT:
            self.close_confirmed, self._requeued_at = True, -math.inf  # Each REQ came before CLS.
        else:
            raise ProtocolError(f"it said {reply.text[:40]!r}, which answers nothing")
        return None

    def message_ids(self, read: frames.Frames) -> list[str]:
        """Add the origin to nsqd's ids. One join and one split cost far less than a loop."""
        suffix = self.id_suffix
        return (f"{suffix} ".encode().join(read.ids).decode() + suffix).split(" ")

    def send(self, command: bytes) -> None:
        self._commands.append(command)
        self._unwritten[self] = None

    def requeue(self, message_ids: list[str], delays: Iterable[float], now: float) -> None:
        self.send(b"".join(map(commands.req, message_ids, delays)))
        self._requeued_at = now

    def may_have_lost_requeue(self, seconds: float, now: float, went_silent: bool) -> bool:
        """Tell whether a REQ was sent within ``seconds`` of when the connection last worked."""
        return self._requeued_at > (self._heard_at if went_silent else now) - seconds

    def write(self, now: float) -> None:
        """Write as much as the socket takes."""
        pending, rdy = self._commands, self.window.rdy
        if rdy != self._sent_rdy:
            # In this order, nsqd never has more free slots in between than it has afterwards.
            pending.insert(0 if rdy < self._sent_rdy else len(pending), commands.rdy(rdy))
            self._sent_rdy = rdy
        if pending and self.is_open:
            self.output += self._transport.stream.encode(b"".join(pending))
            self._spoke_at = now
        pending.clear()
        if self.output:
            try:
                del self.output[: self._transport.send(self.output)]
            except BlockingIOError:
                return

    def ping(self, now: float, must_reply: bool) -> None:
        """Make nsqd reply. With ``must_reply``, the connection fails if it does not."""
        self.send(commands.PING)
        self._pings += 1
        self.pong_at = math.inf
        if must_reply:
            self._awaits_reply_since = min(self._awaits_reply_since, now)

    def check_heartbeat(self, now: float, interval: float) -> None:
        if now > self._heard_at + _DEAD_AFTER * interval or now > self._reply_deadline(now):
            raise TimeoutError
        # Heartbeats can be stuck behind a backlog, so replying to them is not enough.
        if now > self._spoke_at + _NOP_AFTER * interval:
            self.send(commands.NOP)
        if self.write_failure and now > self.write_failure[0] + _WRITE_FAILURE_MEMORY:
            self.write_failure = None

    def begin_close(self, now: float, message_ids: list[str]) -> None:
        """Start to close, so that no acknowledgement is lost and no message is left to time out.

        1. Send RDY 0, the acknowledgements, a REQ for one of ``message_ids``, and CLS.
        2. Once nsqd confirms, and unless that REQ failed, requeue the others.
        3. A busy nsqd can send one more message even then. So if any was asked for, wait for it,
           and wait longer if nsqd has been slow.
        4. Half-close, and read to the end. Closing with data unread would reset the connection,
           and nsqd would lose the commands that it has not yet read.
        """
        self.is_closing = True
        self._close_began_at = self._awaits_reply_since = now
        self._half_close_at: float | None = None
        self._requeue_now(message_ids[:1])
        self._requeue_on_close += message_ids[1:]
        self.send(commands.CLS)

    def close_by(self, deadline: float) -> None:
        """Give up closing at this time, even if data is still moving."""
        self._close_deadline = deadline

    def requeue_on_close(self, message_ids: list[str]) -> None:
        """Requeue messages that have arrived since ``begin_close``."""
        self._requeue_on_close += message_ids

    def continue_close(self, now: float) -> float:
        """Take the next step in closing, and return when to call this again."""
        deadline = min(self._close_deadline, self._reply_deadline(now))
        is_overdue = now >= deadline
        if self.close_confirmed or is_overdue:
            self._requeue_now(self._requeue_on_close)
            self._requeue_on_close.clear()
        self.write(now)
        if is_overdue:
            raise TimeoutError
        if self.close_confirmed and not self.output and self.is_open:
            if self._half_close_at is None:
                took = now - self._close_began_at
                wait = min(_STRAGGLER_WAIT + 2 * took, _LONGEST_STRAGGLER_WAIT)
                self._half_close_at = now + wait * self.window.may_still_deliver
            if now < self._half_close_at:
                return min(self._half_close_at, deadline)
            self.is_open = False
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
        return deadline

    def close(self) -> None:
        self.is_open = False
        self._transport.close()

    def _take_pong(self, now: float) -> bool:
        """Tell whether this was the reply to the last ping."""
        if self._pings != 1:
            self._pings = max(self._pings - 1, 0)
            return False
        self._pings, self.pong_at = 0, now
        if not self.is_closing:
            self._awaits_reply_since = math.inf
        return True

    def _reply_deadline(self, now: float) -> float:
        """A reply can be behind much data in either direction, so only a standstill counts."""
        if self._awaits_reply_since == math.inf:
            return math.inf
        # A NOP that is taken at once was not in the way.
        if self._transport.has_sent_more() and self._transport.is_sending:
            self._moved_at = now
        return max(self._awaits_reply_since, self._moved_at) + self._timeout

    def _requeue_now(self, message_ids: list[str]) -> None:
        if not self.write_error:  # Otherwise they are safer in flight, until they time out.
            for message_id in message_ids:
                self.send(commands.req(message_id, 0))
