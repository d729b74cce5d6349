"""One socket to one nsqd, and what is known about it."""

from __future__ import annotations

import math
import os
import socket
from typing import TypeVar, cast

from simplensq._net import sockets
from simplensq._net.addresses import Address
from simplensq._runtime import hooks
from simplensq._runtime.clock import monotonic
from simplensq._wire.handshake import Conversation, Terms
from simplensq._wire.stream import Stream

_T = TypeVar("_T")


class Transport:
    """It has one owner at a time, and so needs no lock."""

    def __init__(self, address: Address, sock: socket.socket, max_message_size: int) -> None:
        self.address = address
        self.socket = sock
        self.stream = Stream(max_message_size)
        self.terms = Terms()
        self.round_trip = math.inf
        """The shortest time from a command to its reply so far, in seconds."""
        self._written = self._taken = 0
        self._is_file = os.name == "posix" and isinstance(sock, socket.socket)
        hooks.reset_after_fork(self)

    def run_handshake(
        self, conversation: Conversation[_T], deadline: float, patience: float = math.inf
    ) -> _T:
        """Do the writing and the reading for a step of the handshake, and return its result.

        :param patience: The most seconds to wait for any one reply.
        """
        try:
            output = next(conversation)
            while True:
                self.socket.settimeout(min(sockets.remaining(deadline), patience))
                asked_at = monotonic()
                if output:
                    self.socket.sendall(output)
                answer = self.receive(4096)
                if output:
                    self.round_trip = min(self.round_trip, monotonic() - asked_at)
                output = conversation.send(answer)
        except StopIteration as end:
            return cast(_T, end.value)

    def send(self, data: bytes | bytearray | memoryview) -> int:
        """Write once, and return how many bytes the socket took."""
        count = self.socket.send(data)
        self._written += count
        return count

    def send_or_wait(self, data: bytes | memoryview) -> int:
        """Do the same on a socket with a timeout, without first asking whether there is room."""
        try:
            count = (
                os.write(self.socket.fileno(), data) if self._is_file else self.socket.send(data)
            )
        except BlockingIOError:
            count = self.socket.send(data)
        self._written += count
        return count

    def has_sent_more(self) -> bool:
        """Tell whether the other side has taken bytes since the last call.

        The socket's own buffer can hold minutes of a slow link, so writes alone do not show that.
        """
        before, self._taken = self._taken, self._written - sockets.unacknowledged(self.socket)
        return self._taken > before

    @property
    def is_sending(self) -> bool:
        """Tell whether the other side had more to take at the last ``has_sent_more``."""
        return self._taken < self._written

    def receive(self, most: int) -> bytes:
        """Read once. The end of the stream raises ``EOFError``."""
        if data := self.socket.recv(most):
            return data
        raise EOFError

    def receive_through(self, scratch: memoryview) -> memoryview:
        """Do the same for a large read, and return the part of ``scratch`` that it has filled."""
        if count := self.socket.recv_into(scratch):
            return scratch[:count]
        raise EOFError

    def close(self) -> None:
        """Close the descriptor without sending anything, so that a forked child may call this."""
        self.socket.close()

    after_fork = close

    def __del__(self) -> None:
        if sock := vars(self).get("socket"):  # An interrupt can cut __init__ short.
            sock.close()
