"""Pointing the clients that ``from_env`` made before a test at the test's cluster.

A module keeps its reference to such a client, so the object must stay. For the length of a test it
gets the attributes of a *stand-in*, which has the same options and the cluster's addresses. The
client's own connections and spool are left as they are.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import pytest

from simplensq import Client
from simplensq._settings import TEST_FOLDER, TEST_SPOOLS, spool_for_tests
from simplensq.client import _made_from_env
from simplensq.testing._cluster import Cluster
from simplensq.testing._errors import ClusterError

# A stand-in lasts as long as its cluster, because a program may keep what it has made with it.
_stand_ins: WeakKeyDictionary[Client, Client] = WeakKeyDictionary()


def redirect_clients(cluster: Cluster, folder: Path, afterwards: ExitStack) -> None:
    """Redirect each client, and keep all spools in ``folder``, until ``afterwards`` is closed."""
    patch = afterwards.enter_context(pytest.MonkeyPatch.context())
    patch.setenv(TEST_FOLDER, str(folder))
    (folder / TEST_SPOOLS).mkdir(exist_ok=True)
    afterwards.callback(_empty, folder / TEST_SPOOLS)
    for client in _made_from_env:
        if client._closed or _is_of(cluster, client):
            continue
        if not all(consumer.is_stopped for consumer in client._consumers):
            raise ClusterError(
                f"{client!r} has a subscription from before this test, which would go on "
                "reading that cluster; subscribe in the test, or in a fixture that has nsq_env"
            )
        _flush(client)
        stand_in = _stand_in(cluster, client, str(folder))
        _borrow(client.admin, stand_in.admin, patch)
        _borrow(client, stand_in, patch, except_for="_pipelines")
        for pipeline in client._pipelines:
            patch.setattr(pipeline, "_make_batcher", client._batchers(None))
            patch.setattr(pipeline, "_batcher", pipeline._make_batcher())
        afterwards.callback(_flush, client)


def _stand_in(cluster: Cluster, client: Client, folder: str) -> Client:
    known = _stand_ins.get(client)
    if known and not known._pool.is_closed and _is_of(cluster, known):
        return known
    settings, on_event = copy.copy(client._dialer.settings), client._dialer.events.callback
    theirs = cluster._new_client()._dialer.settings
    settings.servers, settings.tls, settings.secret = theirs.servers, theirs.tls, theirs.secret
    settings.spool = settings.spool and spool_for_tests(settings.spool, folder)
    stand_in = _stand_ins[client] = object.__new__(Client)
    stand_in.__setstate__((settings, on_event))
    cluster._cleanup.callback(stand_in.close)
    return stand_in


def _is_of(cluster: Cluster, client: Client) -> bool:
    """Tell whether every address that the client was given belongs to the cluster."""
    settings, lookupds = client._dialer.settings, cluster._lookupd_addresses()
    lookupds += (node.http_address for node in cluster.lookupds)
    own = {*(node.tcp_address for node in cluster.nsqds), *(f"http://{it}" for it in lookupds)}
    return own.issuperset(map(str, (*settings.nsqds, *settings.lookupds)))


def _borrow(
    target: object, source: object, patch: pytest.MonkeyPatch, except_for: str = ""
) -> None:
    for name, value in vars(source).items():
        if name != except_for:
            patch.setitem(vars(target), name, value)


def _flush(client: Client) -> None:
    for pipeline in client._pipelines:
        pipeline.flush()


def _empty(spools: Path) -> None:
    """Do not let the next test get this one's messages."""
    for file in spools.iterdir():
        with suppress(OSError):
            file.unlink()
