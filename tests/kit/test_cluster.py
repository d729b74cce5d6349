"""A cluster behaves the same on every backend."""

import socket
import ssl

import pytest

import simplensq
from simplensq.admin import NsqdAdmin
from simplensq.errors import AuthError, ConnectError
from simplensq.testing import Cluster, ClusterError
from simplensq.testing import _ports as ports


def listed(lookupd):
    return {producer.tcp_address for producer in lookupd.admin.nodes()}


def first_body(nsq, topic):
    with nsq.subscribe(topic, "c", idle_timeout=10) as messages, next(messages) as message:
        return message.body


@pytest.mark.parametrize(("nsqds", "lookupds"), [(2, 1), (50, 2)])
def test_every_nsqd_is_registered_with_every_lookupd(make_cluster, backend, nsqds, lookupds):
    cluster = make_cluster(nsqds=nsqds, lookupds=lookupds)
    assert cluster.backend == backend
    addresses = {node.tcp_address for node in cluster.nsqds}
    assert len(addresses) == nsqds
    assert [listed(lookupd) for lookupd in cluster.lookupds] == [addresses] * lookupds


@pytest.mark.parametrize("lookupds", [0, 1])
def test_its_client_needs_no_options(make_cluster, nsq_topic, lookupds):
    nsq = make_cluster(lookupds=lookupds).client()
    nsq.publish(nsq_topic, b"hello")
    assert first_body(nsq, nsq_topic) == b"hello"


def test_a_restarted_nsqd_has_its_ports_messages_and_registration(make_cluster, nsq_topic):
    cluster = make_cluster()
    (node,), (lookupd,) = cluster.nsqds, cluster.lookupds
    cluster.client(nsqd=node.tcp_address).publish(nsq_topic, b"kept")
    node.freeze()
    node.stop()
    node.stop()
    assert node.tcp_address not in listed(lookupd)
    with pytest.raises(ConnectError):
        node.admin.ping()
    with pytest.raises(ClusterError, match="not running"):
        node.freeze()

    node.start()
    node.start()
    assert [found.tcp_address for found in lookupd.admin.lookup(nsq_topic)] == [node.tcp_address]
    assert first_body(cluster.client(), nsq_topic) == b"kept"


def test_a_restarted_lookupd_knows_the_nodes_and_topics_again(make_cluster, nsq_topic):
    cluster = make_cluster(nsqds=2)
    (lookupd,) = cluster.lookupds
    cluster.nsqds[1].admin.create_topic(nsq_topic)
    lookupd.stop()
    lookupd.start()
    assert listed(lookupd) == {node.tcp_address for node in cluster.nsqds}
    assert len(lookupd.admin.lookup(nsq_topic)) == 1
    assert not any("nudge" in topic for topic in lookupd.admin.topics())


def test_a_frozen_node_accepts_connections_and_answers_nothing(make_cluster):
    (node,) = make_cluster().nsqds
    node.freeze()
    with pytest.raises(ConnectError, match="no full answer"):
        NsqdAdmin(node.http_address, timeout=0.1).ping()
    node.thaw()
    node.admin.ping()


@pytest.mark.parametrize("address", ["", "127.0.0.1:4150"])
def test_an_address_that_lookupd_cannot_list_is_blamed(make_cluster, address):
    with pytest.raises(ClusterError, match=f"--broadcast-address={address}, which no client"):
        make_cluster(nsqd_flags=[f"--broadcast-address={address}"])


def test_flags_override_those_of_the_cluster(make_cluster):
    cluster = make_cluster(nsqd_flags=["--broadcast-address=nsqd.example"])
    assert cluster.lookupds[0].admin.nodes()[0].broadcast_address == "nsqd.example"


def test_a_failed_start_says_why(backend):
    with pytest.raises(ClusterError, match=r"no-such-flag|cannot add"):
        Cluster(backend=backend, nsqd_flags=["--no-such-flag=1"])


def test_a_port_that_is_lost_to_a_race_is_replaced(make_cluster, monkeypatch):
    make_cluster(lookupd_flags=["--tombstone-lifetime=1s"])  # Skips where ports are fixed.
    reserve = ports.reserve
    with socket.create_server(("127.0.0.1", 0)) as rival:

        def lose_once(count, cleanup):
            monkeypatch.undo()
            return [rival.getsockname()[1], *reserve(count - 1, cleanup)]

        monkeypatch.setattr(ports, "reserve", lose_once)
        cluster = make_cluster()
        assert cluster.lookupds[0].tcp_address != f"127.0.0.1:{rival.getsockname()[1]}"
        assert listed(cluster.lookupds[0]) == {cluster.nsqds[0].tcp_address}


def test_tls_with_client_certificates(make_cluster, nsq_topic):
    flags = ["--tls-required=true", "--tls-client-auth-policy=require-verify"]
    cluster = make_cluster(tls=True, nsqd_flags=flags)
    context = ssl.create_default_context(cafile=cluster.ca_file)
    context.load_cert_chain(cluster.client_cert_file, cluster.client_key_file)
    cluster.client(tls=context).publish(nsq_topic, b"secret")
    assert cluster.nsqds[0].admin.stats().topic(nsq_topic).depth == 1
    assert first_body(cluster.client(), nsq_topic) == b"secret"
    assert cluster.tls_context() is not cluster.tls_context()


def test_auth_grants_each_secret_its_topics(make_cluster):
    cluster = make_cluster(tls=True, auth={"all": ".*", "some": ["^a$", "^b$"]})
    cluster.client().subscribe("c", "c").close()
    limited = cluster.client(auth_secret="some", nsqd=cluster.nsqds[0].tcp_address)
    limited.subscribe("b", "c").close()
    with pytest.raises(AuthError):
        limited.subscribe("c", "c")
    request = cluster.auth_server.requests[-1]
    assert (request.secret, request.remote_ip, request.tls) == ("some", "127.0.0.1", True)


def test_the_auth_server_can_be_stopped_and_started(make_cluster):
    cluster = make_cluster(lookupds=0, auth="secret")
    cluster.auth_server.stop()
    with pytest.raises(AuthError):
        cluster.client().subscribe("t", "c")
    cluster.auth_server.start()
    cluster.client().subscribe("t", "c").close()


def test_a_closed_cluster_refuses_to_come_back(make_cluster):
    cluster = make_cluster()
    assert isinstance(cluster.client(), simplensq.Client)
    cluster.close()
    cluster.close()
    for call in (cluster.client, cluster.nsqds[0].start, cluster.tls_context):
        with pytest.raises(ClusterError):
            call()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"nsqds": 0}, ValueError),
        ({"lookupds": "1"}, TypeError),
        ({"backend": "podman"}, ValueError),
        ({"tls": "yes"}, TypeError),
        ({"auth": ""}, ValueError),
        ({"auth": {"secret": [1]}}, TypeError),
        ({"nsqd_flags": "--max-msg-size=1"}, TypeError),
        ({"nsqd_flags": ["--max-msg-size", "1"]}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        Cluster(**options)


def test_an_nsqd_that_is_never_listed_is_named_with_a_useful_log(make_cluster, monkeypatch):
    cluster = make_cluster()
    with monkeypatch.context() as patch:
        patch.setattr("simplensq.testing._node.TIMEOUT", 0.7)
        patch.setattr(cluster.nsqds[0], "_find_in", lambda listed: None)
        with pytest.raises(
            ClusterError, match="^[^.]*nsqd.* was not listed by .*lookupd"
        ) as raised:
            cluster.lookupds[0]._wait_for_nsqds(cluster.nsqds, reconnect_after=0)
    assert "INFO: 200 " not in str(raised.value)
    assert cluster.backend != "binary" or "LOOKUP" in str(raised.value)
