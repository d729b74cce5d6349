"""What one nsqlookupd knows about the cluster, and fetching that.

Subscriptions, publishers and ``ClusterAdmin`` all use this, each on a schedule of its own.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from simplensq._discovery.retirements import Retirements
from simplensq._net import addresses
from simplensq._net.addresses import Address
from simplensq._net.resolver import Resolver
from simplensq._runtime import lazy, tasks
from simplensq._runtime.clock import monotonic
from simplensq._settings import Servers
from simplensq.errors import NSQError

if TYPE_CHECKING:  # It loads ``http`` and ``ssl``, which only a client with lookupd needs.
    from simplensq._http import servers as http
else:
    http = lazy.Module("simplensq._http.servers")

NO_NSQD = "lookupd lists no nsqd; see nsqd's --lookupd-tcp-address"
UNUSABLE_ADDRESS = "lookupd lists a node whose address is unusable ({})"
REQUESTS_AT_ONCE = 8
"""For one lookupd. Each needs a thread, and so many look up a few topics in two round trips."""

_FEW_TOPICS = 16  # Listing a large cluster costs lookupd more than looking up so many topics.


class Listing(NamedTuple):
    """Its addresses are those to connect to. One that two nodes advertise is there twice."""

    at: float
    holders: dict[str, list[Address]]
    """The nodes that have each topic."""
    faults: list[str]
    """What is wrong with each node that is left out, because its address is unusable."""
    nodes: list[Address] | None = None
    """Every node, unless only topics were looked up. The fields below need that too."""
    http_addresses: Collection[Address] = ()
    """In the order of ``nodes``."""
    tombstoned: Collection[tuple[Address, str]] = ()
    retired: Collection[tuple[Address, str]] = ()
    """The tombstoned pairs, and those that have been deleted since an earlier listing."""


class Lookupd(NamedTuple):
    """One server. A URL stands for several if its host name has several addresses."""

    url: str
    ip: str

    def admin(self, servers: Servers, timeout: float) -> http.LookupdAdmin:
        tls, token = servers.lookupd_tls, servers.lookupd_token
        return http.make_admin(http.LookupdAdmin, self.url, self.ip, timeout, tls, token)


def find_lookupds(servers: Servers, resolver: Resolver) -> list[Lookupd]:
    """Return the servers that the URLs stood for when their names were last resolved."""
    return [
        Lookupd(url, member.host)
        for url in servers.lookupds
        for member in resolver.members(addresses.of_url(url))
    ]


def fetch(
    lookupd: http.LookupdAdmin,
    servers: Servers,
    retirements: Retirements,
    topics: Collection[str] | None = None,
    wants_nodes: bool = False,
) -> Listing:
    """List the whole cluster or, if that is cheaper, look up only ``topics``.

    :param wants_nodes: Add the nodes to a lookup of topics, unless lookupd fails to list them.
    """
    lazy.restore_modules()
    holders: dict[str, list[Address]] = {}
    faults: list[str] = []

    def reachable(advertised: str) -> Address:
        address = addresses.tcp(advertised)
        return servers.address_map.get(address, address)

    def look_up(topic: str) -> None:
        found, unusable = lookupd._producers("/lookup", topic=topic)
        holders[topic] = [reachable(each.tcp_address) for each in found]
        faults.extend(unusable)

    if topics is not None and len(topics) <= _FEW_TOPICS:
        tasks.call_for_each(look_up, topics, at_once=REQUESTS_AT_ONCE)
        with suppress(NSQError):
            if wants_nodes:
                return fetch(lookupd, servers, retirements)._replace(holders=holders, faults=faults)
        return Listing(monotonic(), holders, faults)

    producers, faults = lookupd._producers("/nodes")
    nodes = [(reachable(each.tcp_address), each) for each in producers]
    for address, producer in nodes:
        for topic in producer.topics:
            holders.setdefault(topic, []).append(address)
    return Listing(
        monotonic(),
        holders,
        faults,
        [address for address, _ in nodes],
        [reachable(each.http_address) for each in producers],
        {(address, topic) for address, each in nodes for topic in each.tombstoned},
        retirements.update(lookupd.url, nodes),
    )
