"""The HTTP interfaces of every server in a cluster, used as one."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from simplensq._discovery.listing import NO_NSQD, UNUSABLE_ADDRESS, fetch, find_lookupds
from simplensq._discovery.retirements import Retirements
from simplensq._hints import Hint, Text
from simplensq._http.answers import HTTPSRequired
from simplensq._http.records import ClusterStats, NodeStatus, add_up
from simplensq._http.servers import LookupdAdmin, NsqdAdmin, make_admin
from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._net.resolver import Resolver
from simplensq._runtime import checks, tasks
from simplensq._runtime.clock import monotonic
from simplensq._settings import Servers, Settings
from simplensq._wire import names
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


class _Nsqd(NamedTuple):
    tcp_address: str
    admin: NsqdAdmin
    identity: str


class _Found(NamedTuple):
    lookupds: list[LookupdAdmin]
    nodes: list[_Nsqd]
    unreachable: list[NodeStatus]
    unusable: list[NSQError]
    """One error for each node that lookupd lists with an address that cannot be used."""
    lookupd_errors: list[NSQError]

    @property
    def errors(self) -> list[NSQError]:
        of_nodes = (node.error for node in self.unreachable if node.error)
        return [*self.lookupd_errors, *self.unusable, *of_nodes]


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
        if not (nsqd or lookupd or nsqd_http):
            nsqd = "127.0.0.1"
        servers = Servers(nsqd or None, lookupd, nsqd_http, address_map, lookupd_tls, lookupd_token)
        self._set_up(servers, checks.timeout("timeout", timeout), tls, Resolver())

    def _set_up(
        self, servers: Servers, timeout: float, tls: ssl.SSLContext | None, resolver: Resolver
    ) -> None:
        self.timeout = timeout
        self._servers, self._tls, self._resolver = servers, tls, resolver
        tcps, urls = servers.nsqds, servers.nsqd_urls
        guesses = (
            _Candidate(tcp, f"http://{tcp._replace(port=tcp.port + 1)}", True) for tcp in tcps
        )
        self._given = [*map(_Candidate, tcps or [None] * len(urls), urls)] or [*guesses]
        self._listed: list[_Candidate] = []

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
        errors = (
            servers.lookupd_errors + servers.unusable + [node.error for node in nodes if node.error]
        )
        topics = add_up(node.stats for node in nodes if node.stats)
        return ClusterStats(topics, tuple(nodes), tuple(errors))

    def create_topic(self, topic: str) -> int:
        """Create the topic on every node, and register it with every lookupd."""
        return self._command("create_topic", topic)

    def delete_topic(self, topic: str) -> int:
        """Delete the topic and its channels from every node and, if none fails, every lookupd."""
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
        errors, nodes, note = servers.errors, [node.admin for node in servers.nodes], ""

        def send_to(admins: Sequence[NsqdAdmin | LookupdAdmin]) -> int:
            outcomes = [*_ask_all(admins, carry_out).values()]
            errors.extend(each for each in outcomes if isinstance(each, NSQError))
            return outcomes.count(True)

        if method == "delete_topic":
            # A node that kept the topic would be hidden from consumers if the registry lost it.
            done = send_to(nodes)
            if len(errors) > len(servers.lookupd_errors):
                note = "; nsqlookupd still lists the topic, so that what is left can be read"
            elif nodes:
                send_to(servers.lookupds)
                done = max(send_to(nodes), done)  # A client may have created it again meanwhile.
        else:
            # The registry goes first, or nodes and consumers would bring back what it still lists.
            if nodes and method.startswith(("create", "delete")):
                send_to(servers.lookupds)
            done = send_to(nodes)
        if errors:
            reasons = Text(Text.joined(" | ", errors), f" (done on {done} nsqd{note})")
            raise IncompleteError(reasons, errors, done)
        if not done:
            kind = method.partition("_")[2]
            code = f"{kind.upper()}_NOT_FOUND"
            raise ServerError(f"no nsqd has {kind} {'/'.join(subject)!r}", code)
        return done

    def _find_servers(self) -> _Found:
        """Ask every lookupd, and then every node. If no lookupd answers, use the last listing."""
        found = _Found([], [], [], [], [])
        listed: list[_Candidate] = []
        named = [*self._servers.nsqds, *map(addresses.of_url, self._servers.lookupds)]
        self._resolver.refresh(named, monotonic() + self.timeout)
        given = [member for candidate in self._given for member in self._members(candidate)]
        lookupds = find_lookupds(self._servers, self._resolver)
        admins = [each.admin(self._servers, self.timeout) for each in lookupds]
        listings = _ask_all(
            admins, partial(fetch, servers=self._servers, retirements=Retirements())
        )
        faults: dict[str, None] = {}
        for lookupd, listing in listings.items():
            if isinstance(listing, NSQError):
                found.lookupd_errors.append(listing)
                continue
            found.lookupds.append(lookupd)
            listed += map(_Candidate, listing.nodes or (), map(str, listing.http_addresses))
            faults |= dict.fromkeys(map(UNUSABLE_ADDRESS.format, listing.faults))
        found.unusable.extend(map(ConnectError, faults))
        if found.lookupds:
            self._listed = listed
            if not (listed or faults or self._given):
                found.lookupd_errors.append(ConnectError(NO_NSQD))

        distinct: dict[str, _Nsqd] = {}  # One node can go by several names.
        for candidate, outcome in _ask_all(given + self._listed, self._identify).items():
            if isinstance(outcome, NSQError):
                found.unreachable.append(NodeStatus(str(candidate.tcp or ""), None, outcome))
            else:
                distinct.setdefault(outcome.identity, outcome)
        return found._replace(nodes=[*distinct.values()])

    def _members(self, candidate: _Candidate) -> list[_Candidate]:
        """Return a candidate for each node, if one name for TCP and HTTP stands for several."""
        tcp = candidate.tcp
        if tcp is None or tcp.is_unix or urlsplit(candidate.http).hostname != tcp.host:
            return [candidate]
        return [candidate._replace(tcp=each, ip=each.host) for each in self._resolver.members(tcp)]

    def _identify(self, candidate: _Candidate) -> _Nsqd:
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
        return _Nsqd(str(tcp), admin, repr([info.get(key) for key in _IDENTITY]))


def admin_of(settings: Settings, resolver: Resolver) -> ClusterAdmin:
    """Return a client's admin. With one resolver, both call each node by the same address."""
    admin, tls = object.__new__(ClusterAdmin), settings.tls
    admin._set_up(
        settings.servers, settings.timeout, None if isinstance(tls, bool) else tls, resolver
    )
    return admin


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
