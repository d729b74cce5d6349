"""Names for several servers, retired nodes, Unix sockets, and what stands in front of lookupd."""

import json
import socket
import ssl
import tempfile
import threading
import time

import pytest
import trustme

from simplensq import Bus, Client, ConnectError, PublishError, TLSError
from simplensq._wire.tls import explain_certificate
from simplensq.admin import LookupdAdmin
from tests.support import direct, drain, eventually, needs_posix, numbered, stored
from tests.support.relay import Relay
from tests.support.server import Server
from tests.support.stubs import FakeLookupd, FakeNsqd, listing


@pytest.fixture
def dns(monkeypatch):
    """A mapping from names to their IP addresses, all of them loopback."""
    real, names = socket.getaddrinfo, {}

    def getaddrinfo(host, *args, **options):
        return [entry for ip in names.get(host, [host]) for entry in real(ip, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("simplensq._net.resolver._MAX_AGE", 0.05)
    return names


@pytest.fixture
def behind_one_port(request):
    """Put relays to the targets on one port of 127.0.0.1, 127.0.0.2 and so on."""

    def start(*targets):
        relays = []
        for number, target in enumerate(targets, 1):
            place = (f"127.0.0.{number}", relays[0].port if relays else 0)
            try:
                relays.append(Relay(target, place=place))
            except OSError:
                pytest.skip("this system has only one loopback address")
            request.addfinalizer(relays[-1].close)
        return relays

    return start


def test_a_name_stands_for_all_its_addresses(make_cluster, topic, dns, behind_one_port):
    cluster = make_cluster(nsqds=3, lookupds=0)
    relays = behind_one_port(*(node.tcp_address for node in cluster.nsqds))
    dns["nsqd.test"] = ["127.0.0.1", "127.0.0.2"]
    address = f"nsqd.test:{relays[0].port}"
    with (
        Client(address, lookupd_poll_interval=0.1) as nsq,
        Client(address, lookupd_poll_interval=0.1) as reader,
    ):
        for body in numbered(10):
            nsq.publish(topic, body)
        assert [stored(node, topic) for node in cluster.nsqds] == [5, 5, 0]
        messages = reader.subscribe(topic, "c", idle_timeout=10)
        assert (
            len(
                {
                    message.finish() or message.id
                    for _, message in zip(range(10), messages, strict=False)
                }
            )
            == 10
        )
        dns["nsqd.test"].append("127.0.0.3")
        eventually(lambda: nsq.publish(topic, b"x") or stored(cluster.nsqds[2], topic))
        assert any(message.finish() or "@127.0.0.3:" in message.id for message in messages)


def test_tls_verifies_the_name_and_a_frozen_address_is_passed_over(
    make_cluster, backend, topic, tmp_path, dns, behind_one_port
):
    if backend == "docker":
        pytest.skip("the container cannot read the test's own files")
    ca, pem = trustme.CA(), tmp_path / "server.pem"
    ca.issue_cert("nsqd.test").private_key_and_cert_chain_pem.write_to_path(pem)
    node = make_cluster(lookupds=0, nsqd_flags=[f"--tls-cert={pem}", f"--tls-key={pem}"]).nsqds[0]
    frozen, _ = behind_one_port(node.tcp_address, node.tcp_address)
    frozen.stall()
    dns["nsqd.test"] = ["127.0.0.1", "127.0.0.2"]
    context = ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())
    with Client(f"nsqd.test:{frozen.port}", tls=context, timeout=1.5) as nsq:
        nsq.publish(topic, b"x")
    assert stored(node, topic) == 1


def test_a_lookupd_name_stands_for_all_its_addresses(make_cluster, topic, dns, behind_one_port):
    clusters = [make_cluster(), make_cluster()]
    for cluster in clusters:
        cluster.client().publish(topic, b"x")
        eventually(lambda cluster=cluster: cluster.lookupds[0].admin.lookup(topic))
    relays = behind_one_port(*(cluster.lookupds[0].http_address for cluster in clusters))
    dns["lookupd.test"] = ["127.0.0.1", "127.0.0.2"]
    with Client(lookupd=f"lookupd.test:{relays[0].port}") as nsq:
        assert nsq.admin.stats(topic).topics[0].message_count == 2
        assert drain(nsq, topic) == [b"x", b"x"]


@needs_posix("Unix sockets")
def test_a_unix_socket(make_cluster, topic):
    node = make_cluster(lookupds=0, auth="secret").nsqds[0]
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for a socket.
        with Relay(node.tcp_address, place=f"{folder}/nsqd") as relay:
            with Client(relay.address, auth_secret="secret") as nsq:
                nsq.publish(topic, b"x")
                message_id, body = next(nsq.subscribe(topic, "c"))
                nsq.touch(message_id)
                assert (body, relay.address in message_id) == (b"x", True)
    with pytest.raises(ValueError, match="unix:///path"):
        Client("unix://relative")


def retire(cluster, node, topic):
    cluster.lookupds[0].admin.tombstone(topic, node.http_address)


def topic_on_every_node(cluster, topic):
    for node in cluster.nsqds:
        node.admin.create_topic(topic)
    eventually(lambda: len(cluster.lookupds[0].admin.lookup(topic)) == len(cluster.nsqds))


def test_a_retired_topic_is_not_published_to_or_created_again(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    kept, retired = cluster.nsqds
    topic_on_every_node(cluster, topic)
    retire(cluster, retired, topic)
    nsq = cluster.client(lookupd_poll_interval=0.02)
    nsq.publish_many(topic, numbered(10))
    retired.admin.delete_topic(topic)
    for body in numbered(20):
        nsq.publish(topic, body)
        time.sleep(0.01)
    assert (stored(kept, topic), retired.admin.stats(topic).topics) == (30, ())
    nsq.publish_many(f"{topic}.other", numbered(10))
    assert stored(retired, f"{topic}.other") == 5

    retire(cluster, kept, topic)
    retired.stop()
    with pytest.raises(PublishError, match="tombstoned on every nsqd"):
        eventually(lambda: cluster.client(timeout=0.2).publish(topic, b"x"))


def test_a_topic_that_was_deleted_everywhere_is_spread_again(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    topic_on_every_node(cluster, topic)
    nsq = cluster.client(lookupd_poll_interval=0.02)

    def keep_polling():
        for _ in range(20):
            nsq.publish(f"{topic}.other", b"x")
            time.sleep(0.01)

    keep_polling()
    nsq.admin.delete_topic(topic)
    keep_polling()
    nsq.publish(topic, b"x")
    keep_polling()
    nsq.publish_many(topic, numbered(10))
    assert sorted(stored(node, topic) for node in cluster.nsqds) == [5, 6]


def test_a_bus_does_not_create_a_retired_topic_again(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    topic_on_every_node(cluster, topic)
    retired = cluster.nsqds[1]
    with Bus(cluster.client()) as bus:
        bus.process(topic, lambda value, subject: None)
        retire(cluster, retired, topic)
        retired.admin.delete_topic(topic)
        time.sleep(0.6)
        assert retired.admin.stats(topic).topics == ()


def test_a_node_that_has_left_lookupd_is_dropped():
    with FakeNsqd() as kept, FakeNsqd() as gone:
        with FakeLookupd(listing(kept.address, gone.address)) as lookupd:
            with Client(lookupd=lookupd.address, lookupd_poll_interval=0.02) as nsq:

                def share_of_gone():
                    before = len(gone.commands)
                    nsq.publish_many("t", [b"x", b"y"])
                    return len(gone.commands) - before

                assert share_of_gone()
                lookupd.body, asked = listing(), len(lookupd.requests)
                eventually(lambda: share_of_gone() and len(lookupd.requests) > asked + 4)
                lookupd.body = listing(kept.address)
                eventually(lambda: not share_of_gone())


def test_a_node_that_comes_back_without_its_topics_is_still_used():
    with FakeNsqd() as steady, FakeNsqd() as restarted:
        body = listing(steady.address, restarted.address)
        for node in body["producers"]:
            node.update(topics=["t"], remote_address="127.0.0.1:1")
        with FakeLookupd(body) as lookupd:
            with Client(lookupd=lookupd.address, lookupd_poll_interval=0.02) as nsq:
                nsq.publish("t", b"x")
                body["producers"][1].update(topics=[], remote_address="127.0.0.1:2")
                asked = len(lookupd.requests)
                eventually(lambda: nsq.publish("t", b"x") or len(lookupd.requests) > asked + 2)
                before = len(restarted.commands)
                nsq.publish_many("t", [b"x", b"y"])
                assert len(restarted.commands) > before


def test_a_channel_is_registered_again_after_lookupd_restarts(make_cluster, topic):
    cluster = make_cluster()
    lookupd = cluster.lookupds[0]
    with cluster.client(lookupd_poll_interval=0.1).subscribe(topic, "c"):
        lookupd.stop()
        lookupd.start()
        eventually(lambda: lookupd.admin.channels(topic) == ["c"])


def test_a_refused_registration_is_warned_of_once(caplog):
    with FakeLookupd(listing()) as lookupd:  # A listing is no confirmation of a command.
        with Client(lookupd=lookupd.address, lookupd_poll_interval=0.02) as nsq:
            with nsq.subscribe("t", "c"):
                eventually(lambda: sum(b"POST" in each for each in lookupd.requests) > 2)
    assert caplog.text.count("could not register") == 1


def test_a_503_is_retried_and_the_token_goes_only_to_lookupd():
    with FakeNsqd() as nsqd, FakeLookupd(listing(nsqd.address), status=503) as lookupd:
        with Relay(nsqd.address, record=True) as relay:
            threading.Timer(0.2, setattr, [lookupd, "status", 200]).start()
            with Client(
                lookupd=lookupd.address,
                lookupd_token="t0ken",
                topology_zone="z1",
                address_map={nsqd.address: relay.address},
            ) as nsq:
                nsq.publish("t", b"x")
    assert all(b"Authorization: Bearer t0ken\r\n" in request for request in lookupd.requests)
    assert b"t0ken" not in relay.sent
    assert b'"topology_zone": "z1"' in relay.sent
    with pytest.raises(ValueError, match="printable ASCII") as caught:
        Client(lookupd="127.0.0.1", lookupd_token="t0ken\r\nX: y")
    assert "t0ken" not in str(caught.value)


def test_a_new_topic_that_hangs_points_to_lookupd():
    with FakeNsqd(PUB=b"", SUB=b"") as nsqd, Client(nsqd.address, timeout=0.3) as nsq:
        with pytest.raises(PublishError, match="check every nsqlookupd"):
            nsq.publish("t", b"x")
        with pytest.raises(ConnectError, match="check every nsqlookupd"):
            nsq.subscribe("t", "c")


def test_an_https_lookupd_with_its_own_ca():
    ca, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(server)
    context = ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())

    def answer(sock):
        with server.wrap_socket(sock, server_side=True) as secure:
            secure.recv(65536)
            secure.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps(listing(nsqd.address)).encode())

    with FakeNsqd() as nsqd, Server(answer) as lookupd:
        with Client(lookupd=f"https://{lookupd.address}", lookupd_tls=context) as nsq:
            nsq.publish("t", b"x")
        with pytest.raises(TLSError, match="mismatch"):
            LookupdAdmin(f"https://other.test:{lookupd.port}", tls=context, ip="127.0.0.1").nodes()
    assert nsqd.commands[-1] == b"PUB t"
    assert len(context.get_ca_certs()) == 1


def test_a_certificate_that_strict_checking_rejects_is_explained():
    error = ssl.SSLCertVerificationError()
    error.verify_code, error.verify_message = 92, "CA cert does not include key usage extension"
    assert "lacks 'keyUsage=critical,keyCertSign'" in str(explain_certificate(error))


@pytest.mark.parametrize("many", [False, True])
def test_a_connection_that_died_in_silence_is_replaced_within_the_call(make_cluster, topic, many):
    cluster = make_cluster(lookupds=0)
    with Relay(cluster.nsqds[0].tcp_address) as relay, Client(relay.address, timeout=1.5) as nsq:
        nsq.publish(topic, b"before")
        relay.forget()
        nsq.publish_many(topic, [b"after"]) if many else nsq.publish(topic, b"after")
    assert drain(direct(cluster), topic) == [b"before", b"after"]


@pytest.mark.parametrize("auth", [None, "sesame"], ids=["open", "auth"])
def test_nothing_is_sent_in_plain_text_to_a_node_that_requires_tls(
    make_cluster, topic, monkeypatch, auth
):
    cluster = make_cluster(lookupds=0, tls=True, auth=auth, nsqd_flags=["--tls-required=tcp-https"])
    monkeypatch.setenv("SSL_CERT_FILE", cluster.ca_file)
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        cluster.client(nsqd=relay.address, tls=None).publish(topic, b"card number")
        cluster.client(nsqd=relay.address, tls=None).publish_many(topic, [b"card number"] * 99)
    assert stored(cluster.nsqds[0], topic) == 100
    assert b"card number" not in relay.sent
    assert b"sesame" not in relay.sent
