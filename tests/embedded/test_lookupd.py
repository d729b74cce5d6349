"""Registration, between any mix of embedded and real servers."""

import json
import time

import pytest

from tests.embedded.harness import eventually, needs_real
from tests.embedded.peer import get, post, sized, topic_stats

IDENTITY = {"broadcast_address": "node", "tcp_port": 1, "http_port": 2, "version": "1.3.0"}
IDENTIFY = b"IDENTIFY\n" + sized(json.dumps(IDENTITY).encode())


def nodes_with(lookupd, topic):
    producers = get(lookupd, f"/lookup?topic={topic}")["producers"]
    return ["{broadcast_address}:{tcp_port}".format_map(each) for each in producers]


@pytest.mark.parametrize(
    ("nsqd_backend", "lookupd_backend"),
    [
        ("embedded", "embedded"),
        pytest.param("embedded", "real", marks=needs_real),
        pytest.param("real", "embedded", marks=needs_real),
    ],
)
def test_a_node_announces_its_topics_and_learns_their_channels(
    harness, nsqd_backend, lookupd_backend
):
    lookupd = harness.lookupd(backend=lookupd_backend)
    post(lookupd, "/channel/create?topic=t&channel=known")
    post(lookupd, "/channel/create?topic=t&channel=fleeting%23ephemeral")
    nsqd = harness.nsqd(lookupd=lookupd, backend=nsqd_backend)
    # The real nsqd registers with a lookupd just before it starts to ask that one for channels.
    # Only the announcement of a later topic shows that it has got that far.
    for topic in ("first", "second"):
        post(nsqd, f"/topic/create?topic={topic}")
        eventually(lambda topic=topic: nodes_with(lookupd, topic) == [nsqd.tcp_address])
    post(nsqd, "/pub?topic=t", b"x")
    assert [each["channel_name"] for each in topic_stats(nsqd)["t"]["channels"]] == ["known"]
    post(nsqd, "/topic/delete?topic=first")
    eventually(lambda: not nodes_with(lookupd, "first"))
    nsqd.stop()
    eventually(lambda: not get(lookupd, "/nodes")["producers"])


def test_a_node_is_registered_when_start_returns(harness):
    lookupd = harness.lookupd()
    nsqd = harness.nsqd("--broadcast-tcp-port=7", lookupd=lookupd)
    post(nsqd, "/topic/create?topic=t")
    nsqd.stop()
    nsqd.start()
    assert nodes_with(lookupd, "t") == ["127.0.0.1:7"]


def test_a_node_registers_with_a_lookupd_that_comes_back(harness):
    lookupd = harness.lookupd()
    post(lookupd, "/topic/create?topic=forgotten")
    lookupd.stop()
    nsqd = harness.nsqd(lookupd=lookupd)
    post(nsqd, "/topic/create?topic=t")
    lookupd.start()
    eventually(lambda: get(lookupd, "/topics") == {"topics": ["t"]})


def test_a_frozen_lookupd_holds_up_a_new_topic_only_until_the_timeout(harness):
    lookupd = harness.lookupd()
    nsqd = harness.nsqd("--http-client-request-timeout=50ms", lookupd=lookupd)
    lookupd.freeze()
    assert harness.connect(nsqd).ask("PUB t", b"x") == "OK"
    lookupd.thaw()
    eventually(lambda: nodes_with(lookupd, "t"))


def test_a_tombstone_expires(harness):
    lookupd = harness.lookupd("--tombstone-lifetime=300ms")
    nsqd = harness.nsqd(lookupd=lookupd)
    post(nsqd, "/topic/create?topic=t")
    eventually(lambda: nodes_with(lookupd, "t"))
    began = time.monotonic()
    post(lookupd, f"/topic/tombstone?topic=t&node={nsqd.http_address}")
    eventually(lambda: nodes_with(lookupd, "t"))
    assert time.monotonic() - began > 0.25  # The node was hidden until then.


def test_a_silent_node_is_hidden(harness):
    lookupd = harness.lookupd("--inactive-producer-timeout=50ms")
    harness.nsqd(lookupd=lookupd)
    eventually(lambda: not get(lookupd, "/nodes")["producers"])


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (b"  V2", b"E_BAD_PROTOCOL"),
        (b"  V1HELLO\n", b"E_INVALID invalid command HELLO"),
        (b"  V1REGISTER t\n", b"E_INVALID client must IDENTIFY"),
        (b"  V1IDENTIFY\n" + sized(b"{"), b"E_BAD_BODY IDENTIFY failed to decode JSON body"),
        (b"  V1IDENTIFY\n" + sized(b"{}"), b"E_BAD_BODY IDENTIFY missing fields"),
        (b"  V1" + IDENTIFY * 2, b"E_INVALID cannot IDENTIFY again"),
        (b"  V1" + IDENTIFY + b"REGISTER !\n", b"E_BAD_TOPIC REGISTER topic name '!' is not valid"),
    ],
    ids=["magic", "verb", "too early", "not JSON", "incomplete", "twice", "name"],
)
def test_errors_close_the_connection(either, sent, error):
    peer = either.connect(either.lookupd(), magic=sent)
    if IDENTIFY in sent:
        assert json.loads(peer.read_sized())["version"] == "1.3.0"
    assert peer.read_sized() == error
    assert peer.is_closed()
