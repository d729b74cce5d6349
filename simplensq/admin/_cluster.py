"""The HTTP interfaces of every server in a cluster, used as one."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from simplensq._hints import Hint, Text
from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._net.resolver import Resolver
from simplensq._runtime import checks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._wire import names
from simplensq.admin._answers import HTTPSRequired
from simplensq.admin._records import ClusterStats, NodeStatus, add_up
from simplensq.admin._servers import LookupdAdmin, NsqdAdmin, make_admin
from simplensq.errors import ConnectError, NSQError, ProtocolError, ServerError

_S = TypeVar("_S")
_T = TypeVar("_T")

_IDENTITY = ("hostname", "broadcast_address", "tcp_port", "http_port", "start_time")
_REQUESTS_AT_ONCE = 64


class IncompleteError(NSQError):
    """A command for the whole cluster failed on some server. It was still sent to the others.

    :ivar errors: One error for each server that failed.
    :ivar done: On how many nsqd the command was carried out.
    """

    errors: list[NSQError]
    done: int

    def __init__(self, message: str, errors: Sequence[NSQError] = (), done: int = 0) -> None:
        super().__init__(message)
        self.errors = list(errors)
        self.done = done


class _Candidate(NamedTuple):
    """The addresses of a node, as they were given, listed or guessed."""

    tcp: Address | None
    http: str
    is_guess: bool = False
    ip: str | None = None


class _Node(NamedTuple):
    tcp_address: str
    admin: NsqdAdmin
    identity: str


class _Servers(NamedTuple):
    lookupds: list[LookupdAdmin]
    nodes: list[_Node]
    unreachable: list[NodeStatus]
    lookupd_errors: list[NSQError]

    @property
    def errors(self) -> list[NSQError]:
        return self.lookupd_errors + [node.error for node in self.unreachable if node.error]


class ClusterAdmin:
    """The nodes that are given, and those that any lookupd lists. Threads may share it.

    :attr:`simplensq.Client.admin` is one with the client's options. Each command returns on how
    many nodes it was carried out, and raises :class:`IncompleteError` if any server failed.

    :param nsqd: TCP addresses. Without ``nsqd_http``, the port after each is tried for HTTP, and
        is used only if the nsqd there reports the same TCP port.
    :param lookupd: HTTP addresses or URLs of nsqlookupd.
    :param nsqd_http: The HTTP address or URL of each ``nsqd``, in the same order, or on their own.
    :param address_map: From a ``host:port`` that lookupd advertises to one that can be reached.
    :param timeout: Seconds allowed for each request.
    :param tls: For nsqd's HTTPS, a context to use in place of the system's roots.
    :param lookupd_tls: The same for an ``https://`` lookupd.
    :param lookupd_token: Sent to lookupd as a Bearer token.
    """

    def __init__(
        self,
        nsqd: str | Iterable[str] | None = None,
        *,
        lookupd: str | Iterable[str] | None = None,
        nsqd_http: str | Iterable[str] | None = None,
        address_map: Mapping[str, str] | None = None,
        timeout: float = 5,
        tls: ssl.SSLContext | None = None,
        lookupd_tls: ssl.SSLContext | None = None,
        lookupd_token: str | None = None,
    ) -> None:
        self.timeout = checks.timeout("timeout", timeout)
        self._tls = tls
        self._lookupd_tls = lookupd_tls
        self._resolver = Resolver()
        self._map = addresses.mapping(address_map)
        if not (nsqd or lookupd or nsqd_http):
            nsqd = "127.0.0.1"
        tcps = addresses.several("nsqd", nsqd, addresses.nsqd) if nsqd else ()
        urls = addresses.nsqd_urls(nsqd_http, tcps)
        guesses = (
            _Candidate(tcp, f"http://{tcp._replace(port=tcp.port + 1)}", True) for tcp in tcps
        )
        self._given = [*map(_Candidate, tcps or [None] * len(urls), urls)] or [*guesses]
        self._listed: list[_Candidate] = []
        self._lookupd_urls = addresses.lookupd_urls(lookupd)
        self._token = addresses.check_token(Hint.LOOKUPD_TOKEN, lookupd_token, self._lookupd_urls)

    def stats(self, topic: str | None = None) -> ClusterStats:
        """Return the counts of every topic, or of one, added up, and each node's own.

        A server that fails is in ``errors``, and the counts then leave it out.
        """
        if topic is not None:
            names.check("topic", topic)
        servers = self._find_servers()
        outcomes = _ask_all(servers.nodes, lambda node: node.admin.stats(topic))
        nodes = [
            NodeStatus(node.tcp_address, None, outcome, node.identity)
            if isinstance(outcome, NSQError)
            else NodeStatus(node.tcp_address, outcome, None, node.identity)
            for node, outcome in outcomes.items()
        ] + servers.unreachable
        errors = servers.lookupd_errors + [node.error for node in nodes if node.error]
        topics = add_up(node.stats for node in nodes if node.stats)
        return ClusterStats(topics, tuple(nodes), tuple(errors))

    def create_topic(self, topic: str) -> int:
        """Create the topic on every node, and register it with every lookupd."""
        return self._command("create_topic", topic)

    def delete_topic(self, topic: str) -> int:
        """Delete the topic and its channels from every lookupd and every node."""
        return self._command("delete_topic", topic)

    def empty_topic(self, topic: str) -> int:
        """Discard the messages that the topic has not yet copied to its channels."""
        return self._command("empty_topic", topic)

    def pause_topic(self, topic: str) -> int:
        """Hold new messages in the topic, away from its channels."""
        return self._command("pause_topic", topic)

    def unpause_topic(self, topic: str) -> int:
        """Let messages flow to the channels again."""
        return self._command("unpause_topic", topic)

    def create_channel(self, topic: str, channel: str) -> int:
        """Create the channel and its topic on every node, and register them with every lookupd."""
        return self._command("create_channel", topic, channel)

    def delete_channel(self, topic: str, channel: str) -> int:
        """Delete the channel from every lookupd and every node."""
        return self._command("delete_channel", topic, channel)

    def empty_channel(self, topic: str, channel: str) -> int:
        """Discard the channel's messages, in-flight and deferred ones included."""
        return self._command("empty_channel", topic, channel)

    def pause_channel(self, topic: str, channel: str) -> int:
        """Hold messages in the channel, away from its consumers."""
        return self._command("pause_channel", topic, channel)

    def unpause_channel(self, topic: str, channel: str) -> int:
        """Let messages flow to the consumers again."""
        return self._command("unpause_channel", topic, channel)

    def _command(self, method: str, *subject: str) -> int:
        for kind, name in zip(("topic", "channel"), subject, strict=False):
            names.check(kind, name)

        def carry_out(admin: NsqdAdmin | LookupdAdmin) -> bool:
            """Tell whether this server has the topic or channel. Not every node needs to."""
            try:
                if method == "create_channel":
                    admin.create_topic(subject[0])
                getattr(admin, method)(*subject)
            except ServerError as error:
                if error.code in ("TOPIC_NOT_FOUND", "CHANNEL_NOT_FOUND"):
                    return False
                raise
            return True

        servers = self._find_servers()
        errors, done = servers.errors, 0
        if servers.nodes:
            # The registry goes first, or nodes and consumers would bring back what it still lists.
            registries = servers.lookupds if method.startswith(("create", "delete")) else []
            outcomes = [*_ask_all(registries, carry_out).values()]
            on_nodes = [*_ask_all([node.admin for node in servers.nodes], carry_out).values()]
            errors += [each for each in outcomes + on_nodes if isinstance(each, NSQError)]
            done = on_nodes.count(True)
        if errors:
            reasons = Text(Text.joined(" | ", errors), f" (done on {done} nsqd)")
            raise IncompleteError(reasons, errors, done)
        if not done:
            kind = method.partition("_")[2]
            code = f"{kind.upper()}_NOT_FOUND"
            raise ServerError(f"no nsqd has {kind} {'/'.join(subject)!r}", code)
        return done

    def _find_servers(self) -> _Servers:
        """Ask every lookupd, and then every node. If no lookupd answers, use the last listing."""
        found = _Servers([], [], [], [])
        listed = []
        named = [candidate.tcp for candidate in self._given if candidate.tcp]
        named += map(addresses.of_url, self._lookupd_urls)
        self._resolver.refresh(named, monotonic() + self.timeout)
        given = [member for candidate in self._given for member in self._members(candidate)]
        for lookupd, listing in _ask_all(self._lookupds(), LookupdAdmin.nodes).items():
            if isinstance(listing, NSQError):
                found.lookupd_errors.append(listing)
                continue
            found.lookupds.append(lookupd)
            for producer in listing:
                http = str(self._reachable(producer.http_address))
                listed.append(_Candidate(self._reachable(producer.tcp_address), http))
        if found.lookupds:
            self._listed = listed
            if not listed and not self._given:
                reason = "lookupd lists no nsqd; see nsqd's --lookupd-tcp-address"
                found.lookupd_errors.append(ConnectError(reason))

        distinct: dict[str, _Node] = {}  # One node can go by several names.
        for candidate, outcome in _ask_all(given + self._listed, self._identify).items():
            if isinstance(outcome, NSQError):
                found.unreachable.append(NodeStatus(str(candidate.tcp or ""), None, outcome))
            else:
                distinct.setdefault(outcome.identity, outcome)
        return found._replace(nodes=[*distinct.values()])

    def _lookupds(self) -> list[LookupdAdmin]:
        return [
            make_admin(LookupdAdmin, url, member.host, self.timeout, self._lookupd_tls, self._token)
            for url in self._lookupd_urls
            for member in self._resolver.members(addresses.of_url(url))
        ]

    def _members(self, candidate: _Candidate) -> list[_Candidate]:
        """Return a candidate for each node, if one name for TCP and HTTP stands for several."""
        tcp = candidate.tcp
        if tcp is None or tcp.is_unix or urlsplit(candidate.http).hostname != tcp.host:
            return [candidate]
        return [candidate._replace(tcp=each, ip=each.host) for each in self._resolver.members(tcp)]

    def _identify(self, candidate: _Candidate) -> _Node:
        try:
            if candidate.is_guess and candidate.tcp and candidate.tcp.is_unix:
                raise ConnectError("a Unix socket does not show where nsqd's HTTP port is")
            admin = make_admin(NsqdAdmin, candidate.http, candidate.ip, self.timeout, self._tls)
            host = urlsplit(addresses.http(candidate.http, 0)).hostname or ""
            try:
                info = admin.info()
            except HTTPSRequired as refusal:
                url = f"https://{Address(host, refusal.https_port)}"
                admin = make_admin(NsqdAdmin, url, candidate.ip, self.timeout, self._tls)
                info = admin.info()
            if type(port := info.get("tcp_port")) is not int:
                raise ProtocolError(
                    Text(f"{admin.url} is not an nsqd; give nsqlookupd ", Hint.AS_LOOKUPD)
                )
            tcp = candidate.tcp or Address(host, port)
            if candidate.is_guess and port != tcp.port:
                raise ProtocolError(f"{admin.url} belongs to another nsqd")
        except NSQError as error:
            if candidate.is_guess:
                error._advice = Text(
                    f"give the HTTP address of nsqd {candidate.tcp} ", Hint.AS_NSQD_HTTP
                )
            raise
        return _Node(str(tcp), admin, repr([info.get(key) for key in _IDENTITY]))

    def _reachable(self, advertised: str) -> Address:
        address = addresses.tcp(advertised)
        return self._map.get(address, address)


def _ask_all(servers: Sequence[_S], question: Callable[[_S], _T]) -> dict[_S, _T | NSQError]:
    """Ask all the servers at once, and return the answer or the error of each, in order."""
    outcomes: dict[_S, _T | NSQError] = {}

    def ask(server: _S) -> None:
        try:
            outcomes[server] = question(server)
        except NSQError as error:
            outcomes[server] = error

    tasks.call_for_each(ask, dict.fromkeys(servers), at_once=_REQUESTS_AT_ONCE)
    return {server: outcomes[server] for server in servers}
