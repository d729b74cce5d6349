"""The servers of a cluster as a test sees them: each call returns once it has taken effect."""

from __future__ import annotations

import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from simplensq.admin import LookupdAdmin, NsqdAdmin, Producer
from simplensq.errors import NSQError, ServerError
from simplensq.testing.backends.server import PATIENCE, Server
from simplensq.testing.errors import ClusterError
from simplensq.testing.plans import flag_value
from simplensq.testing.ports import HOST

_Admin = TypeVar("_Admin", NsqdAdmin, LookupdAdmin)
_Node = TypeVar("_Node", "NsqdNode", "LookupdNode")


class Node(ABC, Generic[_Admin]):
    """One nsqd or nsqlookupd. Asking for the state that it is already in does nothing."""

    tcp_address: str
    """Its TCP port, as ``host:port``."""
    http_address: str
    """Its HTTP port, as ``host:port``."""
    admin: _Admin
    """An ``NsqdAdmin`` or a ``LookupdAdmin`` for it."""

    def __init__(self, server: Server) -> None:
        self.tcp_address = f"{HOST}:{server.plan.tcp_port}"
        self.http_address = f"{HOST}:{server.plan.http_port}"
        self._server = server
        self._state = "stopped"  # Or "running", "frozen", "closed".
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<{self._server.plan.program} at {self.tcp_address}, {self._state}>"

    def start(self) -> None:
        """Start it again with the same ports and data, and wait until lookups are up to date."""
        if self._state == "closed":
            raise ClusterError(f"{self!r} cannot start: its cluster is closed")
        self.thaw()
        if self._launch():
            self._await_ready()
            self._after_restart()

    def stop(self) -> None:
        """End it as SIGTERM does, so that durable messages survive. It may be frozen."""
        self._end(self._server.stop)

    def kill(self) -> None:
        """End it as SIGKILL does: a real nsqd loses what is only in memory. It may be frozen."""
        self._end(self._server.kill)

    def freeze(self) -> None:
        """Halt it as SIGSTOP does: its sockets stay open, and it answers nothing."""
        if self._state in ("stopped", "closed"):
            raise ClusterError(f"{self!r} cannot be frozen: it is not running")
        self._change(("running",), self._server.freeze, "frozen")

    def thaw(self) -> None:
        """Let it go on from where it was frozen."""
        self._change(("frozen",), self._server.thaw, "running")

    def log(self) -> str:
        """Return what the program has logged. The embedded servers keep no log."""
        return self._server.log()

    @abstractmethod
    def _after_restart(self) -> None: ...

    def _end(self, action: Callable[[], None]) -> None:
        self._change(("running", "frozen"), action, "stopped")

    def _launch(self) -> bool:
        try:
            return self._change(("stopped",), self._server.start, "running")
        except (OSError, ValueError) as error:
            raise ClusterError(f"{self!r} did not start: {error}") from error

    def _close(self) -> None:
        self._change(("stopped", "running", "frozen"), self._server.discard, "closed")

    def _change(self, before: tuple[str, ...], action: Callable[[], None], after: str) -> bool:
        with self._lock:
            if self._state not in before:
                return False
            action()
            self._state = after
            return True

    def _await_ready(self) -> None:
        self._await("did not answer", self._answers)

    def _answers(self) -> bool:
        self.admin.ping()
        return True

    def _await(self, complaint: str, condition: Callable[[], bool]) -> None:
        """Poll, finely at first, until ``condition`` holds; fail early if the server ends."""
        began = time.monotonic()
        while True:
            reason = ""
            try:
                if condition():
                    return
            except NSQError as error:
                reason = f" ({error})"
            waited = time.monotonic() - began
            if self._state == "running" and self._server.has_exited():
                self._state = "stopped"
                raise self._failure("exited")
            if waited > PATIENCE:
                raise self._failure(f"{complaint} within {PATIENCE} s{reason}")
            time.sleep(min(0.002 + waited / 10, 0.1))

    def _failure(self, complaint: str) -> ClusterError:
        lines = self.log().splitlines()
        # Go follows a complaint about a flag with pages of usage, which would bury it.
        usage = [index for index, line in enumerate(lines) if line.startswith("Usage of ")]
        tail = "\n".join(lines[: usage[-1] if usage else None][-20:])
        name = f"{self._server.plan.program} at {self.tcp_address}"
        return ClusterError(f"{name} {complaint}" + (tail and f". Its log ends:\n{tail}"))


class NsqdNode(Node[NsqdAdmin]):
    def __init__(
        self, server: Server, lookupds: list[LookupdNode], tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(server)
        self.admin = NsqdAdmin(self.http_address)
        self._lookupds = lookupds
        self._tls = tls

    def _end(self, action: Callable[[], None]) -> None:
        super()._end(action)
        for lookupd in _running(self._lookupds):
            lookupd._await_absence(self)

    def _after_restart(self) -> None:
        for lookupd in _running(self._lookupds):
            lookupd._await_topics(self)

    def _answers(self) -> bool:
        try:
            return super()._answers()
        except ServerError as error:
            if error.code != "TLS_REQUIRED":
                raise
        address = flag_value(self._server.plan.flags, "https-address")
        self.admin = NsqdAdmin(f"https://{address}", tls=self._tls)
        return True

    def _find_in(self, producers: list[Producer]) -> Producer | None:
        plan = self._server.plan
        for producer in producers:
            # Either port will do, as a test may advertise a proxy's in place of the other.
            if producer.tcp_port == plan.tcp_port or producer.http_port == plan.http_port:
                return producer
        return None

    def _nudge(self) -> None:
        """Give nsqd news for its lookupds. Otherwise it redials one only every 15 seconds."""
        with suppress(NSQError):
            self.admin.create_topic("simplensq.nudge#ephemeral")
            self.admin.delete_topic("simplensq.nudge#ephemeral")


class LookupdNode(Node[LookupdAdmin]):
    def __init__(self, server: Server, nsqds: list[NsqdNode]) -> None:
        super().__init__(server)
        self.admin = LookupdAdmin(self.http_address)
        self._nsqds = nsqds

    def _after_restart(self) -> None:
        self._await_nsqds(grace=0)
        for nsqd in _running(self._nsqds):
            self._await_topics(nsqd)

    def _await_nsqds(self, grace: float) -> None:
        """Wait until every running nsqd is listed, and nudge those that take over ``grace``."""
        nudge_from = time.monotonic() + grace

        def all_listed() -> bool:
            listed = self.admin.nodes()
            absent = [nsqd for nsqd in _running(self._nsqds) if not nsqd._find_in(listed)]
            if time.monotonic() >= nudge_from:
                for nsqd in absent:
                    nsqd._nudge()
            return not absent

        self._await("did not hear from every nsqd", all_listed)

    def _await_topics(self, nsqd: NsqdNode) -> None:
        def up_to_date() -> bool:
            entry = nsqd._find_in(self.admin.nodes())
            topics = {topic.name for topic in nsqd.admin.stats().topics}
            return entry is not None and set(entry.topics) == topics

        self._await(f"did not learn the topics of {nsqd!r}", up_to_date)

    def _await_absence(self, nsqd: NsqdNode) -> None:
        self._await(f"did not drop {nsqd!r}", lambda: not nsqd._find_in(self.admin.nodes()))


def _running(nodes: list[_Node]) -> list[_Node]:
    return [node for node in nodes if node._state == "running"]
