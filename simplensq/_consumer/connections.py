"""The set of connections of one subscription. It belongs to the I/O thread.

Each target has at most one *current* connection, which is the one that fetches messages. A
connection that has been *replaced* stays open for the acknowledgements of its messages, and then
closes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.ioloop import Handler, IOLoop
from simplensq._consumer.rdy import Window
from simplensq._net.dialer import FAILURES
from simplensq._net.transport import Transport


class Connections:
    """It writes to them and closes them, and passes any that fails to ``on_failure``."""

    def __init__(
        self,
        ioloop: IOLoop,
        handler: Handler,
        on_failure: Callable[[Connection, Exception, float], None],
    ) -> None:
        self._ioloop = ioloop
        self._handler = handler
        self._on_failure = on_failure
        self.all: dict[Window, Connection] = {}
        self.current: dict[Target, Connection] = {}
        self.replaced: dict[Connection, None] = {}
        self.unwritten: dict[Connection, None] = {}
        """A connection enters itself here when it has commands to write."""
        self.blocked: set[Connection] = set()
        """Their sockets have not taken all that was written."""

    def add(
        self, target: Target, channel: str, transport: Transport, now: float, timeout: float
    ) -> Connection:
        """Return the new current connection of the target. Call ``replace`` first."""
        earlier = [each for each in self.replaced if each.target == target]
        failure = earlier[-1].write_failure if earlier else None
        connection = Connection(target, channel, transport, self.unwritten, now, timeout, failure)
        self.all[connection.window] = self.current[target] = connection
        self._ioloop.watch(connection.socket, self._handler, connection, write=False)
        return connection

    def replace(self, target: Target) -> Connection | None:
        """Make the target's current connection a replaced one, and return it."""
        if connection := self.current.pop(target, None):
            self.replaced[connection] = None
        return connection

    def remove(self, connection: Connection) -> None:
        self._ioloop.unwatch(connection.socket)
        connection.close()
        del self.all[connection.window]
        if self.current.get(connection.target) is connection:
            del self.current[connection.target]
        self.replaced.pop(connection, None)
        self.unwritten.pop(connection, None)
        self.blocked.discard(connection)

    def write(self, now: float, changed: Iterable[Window], ready: list[Connection]) -> None:
        """Write every command, and the RDY of each window that has changed."""
        unwritten = self.unwritten
        for window in changed:
            if connection := self.all.get(window):
                unwritten[connection] = None
        if self.blocked:
            unwritten.update(dict.fromkeys(self.blocked.intersection(ready)))
        while unwritten:
            connection, _ = unwritten.popitem()
            try:
                connection.write(now)
            except FAILURES as error:
                self._on_failure(connection, error, now)
            else:
                if connection.output or self.blocked:
                    self._watch(connection)

    def check_heartbeats(self, now: float, interval: float) -> None:
        for connection in list(self.all.values()):
            try:
                connection.check_heartbeat(now, interval)
            except FAILURES as error:
                self._on_failure(connection, error, now)

    def close_replaced(self, now: float) -> float:
        """Go on closing those that have nothing in flight, and return when to call this again."""
        for connection in self.replaced:
            if not (connection.window.in_flight or connection.is_closing):
                connection.begin_close(now, [])
        return self.continue_closing(now)

    def begin_closing(
        self, now: float, unacknowledged: Mapping[Connection, list[str]], deadline: float
    ) -> None:
        """Start to close them all, and to requeue these messages."""
        for connection in self.all.values():
            if not connection.is_closing:
                connection.begin_close(now, unacknowledged.get(connection, []))
            connection.close_by(deadline)

    def continue_closing(self, now: float) -> float:
        """Return when to call this again."""
        due = math.inf
        for connection in [each for each in self.all.values() if each.is_closing]:
            try:
                due = min(due, connection.continue_close(now))
            except FAILURES as error:
                self._on_failure(connection, error, now)
            else:
                self._watch(connection)
        return due

    def _watch(self, connection: Connection) -> None:
        """Ask for a turn when the socket can take more, for as long as output is left."""
        if (is_blocked := bool(connection.output)) != (connection in self.blocked):
            self.blocked ^= {connection}
            self._ioloop.watch(connection.socket, self._handler, connection, is_blocked)
