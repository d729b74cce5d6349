"""Finding the HTTP port of every node, and asking them all at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from simplensq import NSQError, ProtocolError
from simplensq.admin import LookupdAdmin, NsqdAdmin
from simplensq.cli.failures import Exit, Failure, explain
from simplensq.cli.servers import Servers
from simplensq.net import addresses

_S = TypeVar("_S")
_T = TypeVar("_T")
_Admin = TypeVar("_Admin", NsqdAdmin, LookupdAdmin)

_IDENTITY = ("hostname", "broadcast_address", "tcp_port", "http_port", "start_time")


class Node(NamedTuple):
    tcp_address: str
    admin: NsqdAdmin


class _Lead(NamedTuple):
    """Where a node is said, or guessed, to be."""

    tcp: addresses.Address | None
    http: str
    guessed: bool = False


def ask_all(
    servers: Iterable[_S], question: Callable[[_S], _T], failures: list[Failure]
) -> dict[_S, _T]:
    """Return the answer of each server that gives one, and add the others to ``failures``."""

    def ask(server: _S, future: Future[_T]) -> None:
        try:
            future.set_result(question(server))
        except Exception as error:
            future.set_exception(error)

    futures: dict[_S, Future[_T]] = {server: Future() for server in servers}
    for pair in futures.items():  # An executor would keep Ctrl-C waiting for a frozen node.
        threading.Thread(target=ask, args=pair, daemon=True).start()
    answers = {}
    for server, future in futures.items():
        try:
            answers[server] = future.result()
        except (NSQError, Failure) as error:
            failures.append(explain(error))
    return answers


class Fleet:
    """The nodes that were given, and those that any lookupd lists."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._given = _given(servers)
        self._listed: list[_Lead] = []
        self._map = {addresses.tcp(k): addresses.tcp(v) for k, v in servers.address_map.items()}
        urls = _urls("--lookupd", servers.lookupd, addresses.LOOKUPD_HTTP_PORT)
        self._lookupds = [self._admin(LookupdAdmin, url) for url in urls]

    def look_up(self, failures: list[Failure]) -> list[LookupdAdmin]:
        """Return the lookupds that answer. If none does, the nodes stay as they were."""
        listings = ask_all(self._lookupds, LookupdAdmin.nodes, failures)
        if listings:
            self._listed = [
                _Lead(self._reachable(node.tcp_address), str(self._reachable(node.http_address)))
                for listing in listings.values()
                for node in listing
            ]
            if not self._listed and not self._given:
                mend = "see nsqd's --lookupd-tcp-address"
                failures.append(Failure(Exit.UNREACHABLE, f"lookupd lists no nsqd; {mend}"))
        return list(listings)

    def nodes(self, failures: list[Failure]) -> list[Node]:
        """Return the nodes that answer, each once, however many names it goes by."""
        distinct: dict[str, Node] = {}
        for identity, node in ask_all(self._given + self._listed, self._meet, failures).values():
            distinct.setdefault(identity, node)
        return list(distinct.values())

    def _meet(self, lead: _Lead) -> tuple[str, Node]:
        admin = self._admin(NsqdAdmin, lead.http)
        try:
            info = admin.info()
            if type(port := info.get("tcp_port")) is not int:
                raise ProtocolError(f"{admin.url} is not an nsqd; for nsqlookupd, use --lookupd")
            tcp = lead.tcp or addresses.Address(urlsplit(admin.url).hostname or "", port)
            if lead.guessed and port != tcp.port:
                raise ProtocolError(f"{admin.url} belongs to another nsqd")
        except NSQError as error:
            if lead.guessed:
                mend = f"give the HTTP address of nsqd {lead.tcp} with --nsqd-http"
                raise explain(error).adding(mend) from None
            raise
        return repr([info.get(key) for key in _IDENTITY]), Node(str(tcp), admin)

    def _admin(self, kind: type[_Admin], url: str) -> _Admin:
        tls = self._servers.tls if url.startswith("https://") else None
        return kind(url, timeout=self._servers.timeout, tls=tls)

    def _reachable(self, advertised: str) -> addresses.Address:
        address = addresses.tcp(advertised)
        return self._map.get(address, address)


def _given(servers: Servers) -> list[_Lead]:
    tcps = addresses.several("--nsqd", servers.nsqd, addresses.tcp) if servers.nsqd else ()
    urls = _urls("--nsqd-http", servers.nsqd_http, addresses.NSQD_HTTP_PORT)
    if not urls:
        return [_Lead(tcp, str(tcp._replace(port=tcp.port + 1)), guessed=True) for tcp in tcps]
    if not tcps:
        return [_Lead(None, url) for url in urls]
    if len(tcps) != len(urls):
        raise Failure(Exit.USAGE, "give one --nsqd-http for each --nsqd, in the same order")
    return list(map(_Lead, tcps, urls))


def _urls(option: str, given: list[str] | None, port: int) -> tuple[str, ...]:
    parse = partial(addresses.http, default_port=port)
    return addresses.several(option, given, parse) if given else ()
