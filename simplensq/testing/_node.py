"""The servers of a cluster, as a test sees them. Each method returns once it has taken effect."""

from __future__ import annotations

import re
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from simplensq._net.addresses import Address
from simplensq._runtime.clock import monotonic
from simplensq.admin import LookupdAdmin, NsqdAdmin, Producer, TopicStats
from simplensq.errors import NSQError, ServerError
from simplensq.testing._backends.server import TIMEOUT, Server
from simplensq.testing._errors import ClusterError
from simplensq.testing._ports import HOST
from simplensq.testing._specs import flag_value
from simplensq.testing._waiting import attempts

_Admin = TypeVar("_Admin", NsqdAdmin, LookupdAdmin)
_Node = TypeVar("_Node", "NsqdNode", "LookupdNode")

_RECONNECT_TOPIC = "simplensq.reconnect#ephemeral"
_OWN_POLLING = re.compile(r"INFO: 200 |simplensq\.reconnect")  # It would hide a log's errors.


class Node(ABC, Generic[_Admin]):
    """One nsqd or nsqlookupd of a :class:`Cluster`.

    Each method returns once it has taken effect. It does nothing if the server is already in
    that state.

    :ivar tcp_address: The ``host:port`` of its TCP port.
    :ivar http_address: The ``host:port`` of its HTTP port.
    :ivar admin: An ``NsqdAdmin`` or a ``LookupdAdmin`` for it.
    """

    tcp_address: str
    http_address: str
    admin: _Admin

    def __init__(self, server: Server, admin_type: type[_Admin]) -> None:
        self._server = server
        self._admin_type: type[_Admin] = admin_type
        self._state = "stopped"  # Or "running", "frozen", "closed".
        self._lock = threading.Lock()
        self._set_addresses(f"{HOST}:{server.spec.tcp_port}", f"{HOST}:{server.spec.http_port}")

    def __repr__(self) -> str:
        return f"<{self._name}, {self._state}>"

    def start(self) -> None:
        """Start it again with the same data, and wait until nsqlookupd is up to date.

        It keeps its ports, unless a Compose file lets Docker choose them.
        """
        if self._state == "closed":
            raise ClusterError(f"{self!r} cannot start: its cluster is closed")
        self.thaw()
        if self._launch():
            self._wait_until_ready()
            self._after_restart()

    def stop(self) -> None:
        """End it as SIGTERM does, so that nsqd saves its messages. It may be frozen."""
        self._end(self._server.stop)

    def kill(self) -> None:
        """End it as SIGKILL does: a real nsqd loses what is only in memory. It may be frozen."""
        self._end(self._server.kill)

    def freeze(self) -> None:
        """Suspend it as SIGSTOP does: its sockets stay open, and it answers nothing."""
        if self._state in ("stopped", "closed"):
            raise ClusterError(f"{self!r} cannot be frozen: it is not running")
        self._change(("running",), self._server.freeze, "frozen")

    def thaw(self) -> None:
        """Let it continue after :meth:`freeze`."""
        self._change(("frozen",), self._server.thaw, "running")

    def log(self) -> str:
        """Return what the server has logged. The embedded servers keep no log."""
        return self._server.log()

    @property
    def _name(self) -> str:
        if self._server.service:
            return f"the service {self._server.service}"
        return f"{self._server.spec.program} at {self.tcp_address}"

    @abstractmethod
    def _after_restart(self) -> None: ...

    def _set_addresses(self, tcp: str, http: str) -> None:
        self.tcp_address, self.http_address = tcp, http
        self.admin = self._admin_type(http)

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

    def _wait_until_ready(self) -> None:
        self._wait_until(self._is_ready, "did not answer")

    def _is_ready(self) -> bool:
        addresses = self._server.addresses()
        if addresses != (self.tcp_address, self.http_address):
            self._set_addresses(*addresses)
        self.admin.ping()
        return True

    def _wait_until(self, condition: Callable[[], bool], problem: str) -> None:
        """Wait until ``condition`` is true. Fail at once if the server exits."""
        for _ in attempts(TIMEOUT):
            reason = ""
            try:
                if condition():
                    return
            except NSQError as error:
                reason = f" ({error})"
            if self._state == "running" and self._server.has_exited():
                self._state = "stopped"
                raise self._error("exited")
        raise self._error(f"{problem} within {TIMEOUT} s{reason}")

    def _error(self, problem: str) -> ClusterError:
        lines = [line for line in self.log().splitlines() if not _OWN_POLLING.search(line)]
        # After an error in a flag, Go prints pages of usage text that would hide the error.
        usage = [index for index, line in enumerate(lines) if line.startswith("Usage of ")]
        tail = "\n".join(lines[: usage[-1] if usage else None][-20:])
        return ClusterError(f"{self._name} {problem}" + (tail and f". Its log ends:\n{tail}"))


class NsqdNode(Node[NsqdAdmin]):
    """A :class:`Node` that is an nsqd."""

    _advertised: tuple[Address, Address]  # The TCP and HTTP addresses that nsqlookupd lists for it.

    def __init__(
        self, server: Server, lookupds: list[LookupdNode], tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(server, NsqdAdmin)
        self._lookupds = lookupds
        self._tls = tls

    def _end(self, action: Callable[[], None]) -> None:
        super()._end(action)
        for lookupd in running(self._lookupds):
            lookupd._wait_until_unlisted(self)

    def _after_restart(self) -> None:
        for lookupd in running(self._lookupds):
            lookupd._wait_for_nsqds([self])
            lookupd._wait_for_topics(self)

    def _is_ready(self) -> bool:
        flags = self._server.spec.flags
        try:
            super()._is_ready()
        except ServerError as error:
            if error.code != "TLS_REQUIRED":
                raise
            self.admin = NsqdAdmin(f"https://{flag_value(flags, 'https-address')}", tls=self._tls)
        info = self.admin.info()

        def advertised(kind: str) -> Address:
            port = int(flag_value(flags, f"broadcast-{kind}-port") or 0) or info[f"{kind}_port"]
            return Address(info["broadcast_address"].strip("[]"), port)

        self._advertised = advertised("tcp"), advertised("http")
        return True

    def _topic_stats(self, topic: str) -> TopicStats | None:
        return self.admin.stats(topic).topic(topic)

    def _address_map(self) -> dict[str, str]:
        """Map what a Compose service advertises to the ports that it publishes."""
        if not self._server.service:
            return {}
        tcp, http = map(str, self._advertised)
        result = {tcp: self.tcp_address, http: self.http_address}
        for kind, address in ("tcp", tcp), ("http", http):
            # A port of this machine that the file names in a flag may be that of a proxy.
            has_flag = flag_value(self._server.spec.flags, f"broadcast-{kind}-port")
            if has_flag and address.startswith((f"{HOST}:", "localhost:")):
                result[address] = address
        return result

    def _find_in(self, producers: list[Producer]) -> Producer | None:
        for producer in producers:
            if (producer.tcp_address, producer.http_address) == tuple(map(str, self._advertised)):
                return producer
        return None

    def _reconnect_to_lookupds(self) -> None:
        """Make nsqd connect now, by changing a topic. Otherwise it tries every 15 seconds."""
        with suppress(NSQError):
            self.admin.create_topic(_RECONNECT_TOPIC)
            self.admin.delete_topic(_RECONNECT_TOPIC)


class LookupdNode(Node[LookupdAdmin]):
    """A :class:`Node` that is an nsqlookupd."""

    def __init__(self, server: Server, nsqds: list[NsqdNode]) -> None:
        super().__init__(server, LookupdAdmin)
        self._nsqds = nsqds

    def _after_restart(self) -> None:
        self._wait_for_nsqds(running(self._nsqds), reconnect_after=0)
        for nsqd in running(self._nsqds):
            self._wait_for_topics(nsqd)

    def _wait_for_nsqds(self, nsqds: list[NsqdNode], reconnect_after: float = 0.5) -> None:
        """Wait until they are all listed. Those that are slow are made to connect again."""
        reconnect_at, missing = monotonic() + reconnect_after, list(nsqds)

        def is_listed(nsqd: NsqdNode) -> bool:
            listed = self.admin.nodes()
            missing[:] = [each for each in missing if not each._find_in(listed)]
            if monotonic() >= reconnect_at:
                for each in missing:
                    each._reconnect_to_lookupds()
            return nsqd not in missing

        problem = f"was not listed by {self._name} (see --lookupd-tcp-address)"
        while missing:
            missing[0]._wait_until(partial(is_listed, missing[0]), problem)

    def _wait_for_topics(self, nsqd: NsqdNode) -> None:
        def is_up_to_date() -> bool:
            entry = nsqd._find_in(self.admin.nodes())
            topics = {topic.name for topic in nsqd.admin.stats().topics}
            return entry is not None and set(entry.topics) == topics

        self._wait_until(is_up_to_date, f"did not list the topics of {nsqd!r}")

    def _wait_until_unlisted(self, nsqd: NsqdNode) -> None:
        self._wait_until(lambda: not nsqd._find_in(self.admin.nodes()), f"did not drop {nsqd!r}")


def running(nodes: Iterable[_Node]) -> list[_Node]:
    """Return the nodes that are neither stopped nor frozen."""
    return [node for node in nodes if node._state == "running"]


def topic_stats(nsqds: Iterable[NsqdNode], topic: str) -> dict[str, TopicStats | None]:
    """Return the state of a topic on each running nsqd, by its TCP address."""
    return {nsqd.tcp_address: nsqd._topic_stats(topic) for nsqd in running(nsqds)}


def ignore_not_found(command: Callable[..., None], *names: str) -> None:
    """Call a method of an admin on a topic or channel that may be gone already."""
    try:
        command(*names)
    except ServerError as error:
        if error.code not in ("TOPIC_NOT_FOUND", "CHANNEL_NOT_FOUND"):
            raise
