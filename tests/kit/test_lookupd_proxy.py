"""The proxy that gives programs on the host the published ports of containers."""

from contextlib import closing

import pytest

from simplensq import ConnectError
from simplensq.admin import LookupdAdmin
from simplensq.testing import Cluster
from simplensq.testing._lookupd_proxy import LookupdProxy
from tests.support import eventually


def test_it_translates_addresses_both_ways_and_fails_with_its_lookupd():
    with Cluster(backend="embedded", nsqd_flags=["--broadcast-address=nsqd.test"]) as cluster:
        (nsqd,), (lookupd,) = cluster.nsqds, cluster.lookupds
        nsqd.admin.create_topic("t")
        (listed,) = eventually(lambda: lookupd.admin.lookup("t"))
        mapping = {listed.tcp_address: "127.0.0.1:1", listed.http_address: "127.0.0.1:2"}
        with closing(LookupdProxy(lookupd, lambda: mapping)) as proxy:
            admin = LookupdAdmin(proxy.address)
            for (node,) in (admin.lookup("t"), admin.nodes()):
                assert (node.tcp_address, node.http_address) == ("127.0.0.1:1", "127.0.0.1:2")
            assert (admin.topics(), admin.lookup("unknown")) == (["t"], [])

            admin.tombstone("t", node)
            assert lookupd.admin.lookup("t") == []

            lookupd.stop()
            with pytest.raises(ConnectError):
                admin.nodes()
