"""Choosing a node for each command, and moving on to the next when it fails."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from operator import itemgetter

from simplensq._hints import Text
from simplensq._net.addresses import Address
from simplensq._net.dialer import FAILURES, Dialer, NoReply, combine, is_outage
from simplensq._producer.connection import PubConnection
from simplensq._producer.nodes import Node, Nodes
from simplensq._runtime import hooks
from simplensq._runtime.clock import monotonic, sleep
from simplensq.backoff import chance
from simplensq.errors import AuthError, ConnectError, NSQError, ServerError

_MAX_IDLE = 60  # Seconds. A firewall may forget a silent connection and tell neither end.
_NODE_FAULTS = ("E_PUB_FAILED", "E_MPUB_FAILED", "E_DPUB_FAILED")  # Shutting down, or a bad disk.
_CLOSED_BY_PEER = (EOFError, ConnectionResetError, ConnectionAbortedError)
_TOMBSTONED = "TOPIC_TOMBSTONED"
_NO_CONNECTIONS: Mapping[Address, PubConnection] = {}


def is_tombstone(error: NSQError) -> bool:
    return isinstance(error, ServerError) and error.code == _TOMBSTONED


class Call:
    """One effort to get something confirmed: its deadline, and what has failed so far."""

    patience = 0.0
    """Seconds for which the connection that was last leased may make no progress."""
    rounds = 0
    is_refused = False
    """nsqd has refused the message or its topic. Any other error says nothing about them."""

    def __init__(self, timeout: float, topic: str = "") -> None:
        self.timeout = timeout
        self.topic = topic
        self.leased_at = now = monotonic()
        self.deadline = now + timeout
        self.failed: dict[Address, NSQError] = {}  # In this round.


class Pool:
    """Lends connections to callers. Each has one caller at a time, so none waits for another."""

    def __init__(self, dialer: Dialer) -> None:
        self._settings = settings = dialer.settings
        self._dialer = dialer
        self._events = dialer.events
        self.timeout = settings.timeout
        self.max_batch_size = 1 << 17
        """Bytes in one MPUB. Lowered if a node refuses that many."""
        self._pick = _strategy(settings.strategy)
        self._nodes = Nodes(dialer)
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        closed = self._nodes.closed
        self._nodes = Nodes(self._dialer)
        self._nodes.closed = closed

    def close(self) -> None:
        self._nodes.close()

    @property
    def is_closed(self) -> bool:
        return self._nodes.closed

    @property
    def node_count(self) -> int:
        """How many nodes share the load."""
        return 1 if self._settings.strategy == "failover" else len(self._nodes.healthy) or 1

    def patience(self, connection: PubConnection, timeout: float) -> float:
        """Return how long it may make no progress, if that is to leave time for another."""
        return timeout / 2 if connection.is_reused or len(self._nodes.all) > 1 else timeout

    def deliver(self, command: bytes, call: Call) -> Address:
        """Return the node that has confirmed ``command``. The call must be new."""
        now = call.leased_at
        while True:
            connection = self.lease(call, now)
            try:
                connection.exchange(command, call.leased_at, call.patience, call.deadline)
            except FAILURES as error:
                self.discard(connection, error, call, command)
                now = monotonic()
            except BaseException:
                connection.close()
                raise
            else:
                self.release(connection)
                return connection.address

    def lease(
        self, call: Call, now: float, held: Mapping[Address, PubConnection] = _NO_CONNECTIONS
    ) -> PubConnection:
        """Return a connection to the node whose turn it is: from ``held``, idle, or new."""
        nodes = self._nodes
        while True:
            if now >= nodes.review_at:
                nodes.start_due_work(now)
            candidates: Sequence[Node] = nodes.healthy
            if call.topic in nodes.retired:
                candidates = nodes.prefer_unretired(candidates, call.topic)
            if call.failed or not candidates or nodes.closed or now >= call.deadline:
                candidates = self._fallbacks(call)
                now = monotonic()
            node = self._pick(candidates)
            # A connection may be silent for half of the time that is left, so that a frozen node,
            # or a flow that a firewall has forgotten, cannot use it all.
            call.leased_at, call.patience = now, (call.deadline - now) / 2
            if held and node.address in held:
                return held[node.address]
            try:
                while now - (connection := node.idle.pop()).progress_at > _MAX_IDLE:
                    connection.close()
                return connection
            except IndexError:
                pass
            if len(call.failed) + 1 >= len(nodes.all):  # There is nothing else to try.
                call.patience = call.deadline - now
            try:
                if nodes.resolve(node, now + call.patience):
                    connection = nodes.connect(node, call.deadline, call.patience)
                    call.leased_at = monotonic()
                    return connection
            except NSQError as error:
                error.__cause__ = error.__context__ = None  # Their frames lead back here.
                call.failed[node.address] = error.with_traceback(None)
            now = monotonic()

    def release(self, connection: PubConnection) -> None:
        """Take back a connection on which no reply is due."""
        nodes = self._nodes
        if node := nodes.all.get(connection.address):
            node.failures = 0
            node.idle.append(connection)
        if node is None or nodes.closed:
            connection.close()

    def discard(
        self, connection: PubConnection, cause: Exception, call: Call, command: bytes = b""
    ) -> None:
        """Close a connection that failed. Raise if the message is at fault and not the node."""
        connection.close()
        if command and not connection.is_reused and isinstance(cause, _CLOSED_BY_PEER):
            deadline = min(monotonic() + call.patience, call.deadline)
            cause = self._find_refusal(connection.address, command, deadline) or cause
        if self._dialer.adapt(connection.address, cause):
            return
        is_silent = isinstance(cause, TimeoutError)
        if is_silent and not connection.is_reused:
            cause = NoReply()
        error = self._dialer.diagnose(connection.address, cause)
        if isinstance(error, ServerError) and error.code in _NODE_FAULTS:
            error = ConnectError(Text(error))
        if isinstance(error, ServerError | AuthError):
            call.is_refused = True
            raise error from None
        self._events.emit("disconnected", connection.address, error)
        if (node := self._nodes.all.get(connection.address)) is None:
            return
        node.was_lost = True
        if connection.is_reused and isinstance(cause, _CLOSED_BY_PEER):
            node.close_idle()  # It may have restarted since: a new connection will tell.
            return
        if connection.is_reused and is_silent:  # Whatever forgot this flow may have forgotten all.
            for other in self._nodes.all.values():
                other.close_idle()
        call.failed[node.address] = error
        self._nodes.leave_out(node, error, hung=is_silent)

    def _find_refusal(self, address: Address, command: bytes, deadline: float) -> NSQError | None:
        """Ask a node that has closed a new connection whether it refuses ``command``, and why.

        nsqd refuses an oversize body without reading it, and closing with unread data causes a
        reset. Windows then discards the error frame, so we ask again without the body.
        """
        with suppress(*FAILURES):
            transport = self._dialer.publisher(address, deadline)
            with closing(PubConnection(transport)) as connection:
                return connection.ask_for_refusal(command, deadline)
        return None

    def _fallbacks(self, call: Call) -> list[Node]:
        """Return the best nodes not yet tried in this round, after a pause if it is a new one."""
        nodes, backoff = self._nodes, self._settings.reconnect
        while not nodes.closed:
            if untried := self._untried(call):
                healthy = [node for node in untried if node.error is None]
                return nodes.prefer_unretired(healthy, call.topic) or healthy or untried
            errors = nodes.discover(call.deadline)
            if self._untried(call):
                continue
            if nodes.all and not nodes.allowed(call.topic):
                reason = f"topic {call.topic!r} is tombstoned on every nsqd that lookupd lists"
                raise ServerError(reason, _TOMBSTONED)
            errors = [node.error for node in nodes.all.values() if node.error] or errors
            call.rounds += 1
            if not errors or any(map(is_outage, errors)):
                sleep(max(0, min(backoff.delay(call.rounds), call.deadline - monotonic())))
                if monotonic() < call.deadline and not backoff.exhausted(call.rounds):
                    call.failed.clear()
                    continue
            # The original would be in a cycle with these frames, and keep their bodies alive.
            raise copy.copy(combine(errors or [self._nobody_error(call.timeout)]))
        raise NSQError("the client is closed")

    def _untried(self, call: Call) -> list[Node]:
        allowed = self._nodes.allowed(call.topic) if monotonic() < call.deadline else []
        return [node for node in allowed if node.address not in call.failed]

    def _nobody_error(self, timeout: float) -> ConnectError:
        if self._nodes.all:
            return ConnectError(f"no nsqd confirmed within the timeout of {timeout:g} s")
        return ConnectError(
            f"lookupd {self._settings.describe_lookupds()} listed no nsqd within "
            f"{timeout:g} s; check that it answers, and nsqd's --lookupd-tcp-address"
        )


def _strategy(name: str) -> Callable[[Sequence[Node]], Node]:
    if name == "failover":
        return itemgetter(0)
    if name == "random":
        return lambda nodes: nodes[int(chance() * len(nodes))]
    turns = itertools.count()
    return lambda nodes: nodes[next(turns) % len(nodes)]
