"""TLS and AUTH, alone and with compression."""

import datetime
import logging
import os
import socket
import ssl
import traceback

import pytest
import trustme

from simplensq import AuthError, Client, PublishError, TLSError
from tests.support import consumers, direct, drain, eventually, in_background
from tests.support.relay import Relay
from tests.support.stubs import FakeLookupd, FakeNsqd, frame, listing

SECRET = "open-" + "sesame"


def assert_refused(nsq, topic, kind, match):
    """Both directions fail with `kind`, without waiting for the timeout."""
    with pytest.raises(kind, match=match):
        in_background(nsq.subscribe, topic, "c").result(10)
    with pytest.raises(PublishError, match=match) as caught:
        in_background(nsq.publish, topic, b"x").result(10)
    assert isinstance(caught.value.__cause__, kind)


@pytest.fixture
def remote_name(monkeypatch):
    """Make "nsq.test" stand for another machine, though it leads to loopback."""
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: real("127.0.0.1", *a, **k))
    return "nsq.test"


@pytest.mark.parametrize("auth", [None, SECRET], ids=["open", "auth"])
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_every_codec_through_a_network_that_cuts_the_stream_anywhere(
    make_cluster, topic, tls, auth
):
    cluster = make_cluster(tls=tls, auth=auth)
    bodies = [b"x", os.urandom(2**20), b"y" * 2**20, *(os.urandom(n) for n in range(1, 9000, 300))]
    for seed, compression in enumerate([None, "snappy", "deflate"]):
        with Relay(cluster.nsqds[0].tcp_address, seed=seed, buffer_size=16384) as relay:
            with cluster.client(nsqd=relay.address, compression=compression, timeout=20) as nsq:
                nsq.publish(topic, bodies[0])
                nsq.publish_many(topic, bodies[1:])
                with nsq.subscribe(topic, "c", limit=len(bodies), idle_timeout=10) as messages:
                    assert sorted(m.finish() or m.body for m in messages) == sorted(bodies)
                    (seen,) = consumers(cluster, topic)
        assert (seen.tls, seen.snappy, seen.deflate) == (tls, seed == 1, seed == 2)


def test_a_codec_that_nsqd_declines_is_done_without(make_cluster, topic):
    nsq = make_cluster(nsqd_flags=["--snappy=false"]).client(compression="snappy")
    nsq.publish(topic, b"x")
    assert drain(nsq, topic, limit=1) == [b"x"]


def test_declined_tls_fails_before_anything_else_is_sent(make_cluster, topic):
    cluster = make_cluster(auth=SECRET)
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        assert_refused(
            cluster.client(nsqd=relay.address, tls=True, timeout=60), topic, TLSError, "declined"
        )
    assert not any(word.encode() in relay.sent for word in (SECRET, topic))


@pytest.mark.parametrize(
    ("flaw", "match"),
    [("untrusted", "issuer|self.signed"), ("expired", "expired"), ("other host", "mismatch")],
)
def test_a_bad_certificate_is_refused(make_cluster, backend, topic, tmp_path, flaw, match):
    if backend == "docker":
        pytest.skip("the container cannot read the test's own files")
    ca = trustme.CA()
    expiry = {"not_after": datetime.datetime(2020, 1, 1)} if flaw == "expired" else {}
    pem = tmp_path / "server.pem"
    certificate = ca.issue_cert("other.test" if flaw == "other host" else "127.0.0.1", **expiry)
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    cluster = make_cluster(auth=SECRET, nsqd_flags=[f"--tls-cert={pem}", f"--tls-key={pem}"])
    context = ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())
    nsq = direct(cluster, tls=True if flaw == "untrusted" else context, timeout=60)
    assert_refused(nsq, topic, TLSError, match)
    assert not cluster.auth_server.requests


def test_a_client_certificate_is_presented_and_its_lack_explained(make_cluster, topic):
    cluster = make_cluster(tls=True, nsqd_flags=["--tls-client-auth-policy=require-verify"])
    direct(cluster).publish(topic, b"x")
    assert drain(direct(cluster), topic, limit=1) == [b"x"]
    anonymous = ssl.create_default_context(cafile=cluster.ca_file)
    assert_refused(
        direct(cluster, tls=anonymous, timeout=60), topic, TLSError, "client certificate"
    )


@pytest.mark.parametrize("auth", [None, SECRET], ids=["open", "auth"])
def test_tls_is_used_where_nsqd_demands_it(make_cluster, topic, monkeypatch, auth):
    cluster = make_cluster(tls=True, auth=auth, nsqd_flags=["--tls-required=tcp-https"])
    monkeypatch.setenv("SSL_CERT_FILE", cluster.ca_file)
    direct(cluster, tls=None).publish(topic, b"x")
    direct(cluster, tls=None).publish_many(topic, [b"y" * 2**20] * 3)
    assert len(drain(direct(cluster, tls=None), topic)) == 4
    assert_refused(direct(cluster, tls=False, timeout=60), topic, TLSError, "requires TLS")


def test_a_secret_leaves_the_machine_in_plain_text_only_on_request(
    make_cluster, topic, remote_name
):
    cluster = make_cluster(auth=SECRET)
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        address = f"{remote_name}:{relay.port}"
        assert_refused(cluster.client(nsqd=address, timeout=60), topic, TLSError, "tls=False")
        assert SECRET.encode() not in relay.sent
        cluster.client(nsqd=address, tls=False).publish(topic, b"x")
        assert SECRET.encode() in relay.sent


def test_a_secret_that_is_not_needed_is_not_sent(make_cluster, topic, remote_name):
    cluster = make_cluster()
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        with cluster.client(nsqd=f"{remote_name}:{relay.port}", auth_secret=SECRET) as nsq:
            nsq.publish(topic, b"x")
            assert drain(nsq, topic, limit=1) == [b"x"]
    assert SECRET.encode() not in relay.sent


@pytest.mark.parametrize(
    ("secret", "match"),
    [("wrong", "E_AUTH_FAILED|E_UNAUTH"), (None, "requires a secret"), (SECRET, "grant")],
)
def test_auth_failures_are_raised_at_once(make_cluster, topic, secret, match):
    cluster = make_cluster(nsqds=2, auth={SECRET: ["^granted$"]})
    assert_refused(direct(cluster, auth_secret=secret, timeout=60), topic, AuthError, match)


def test_one_topic_that_is_not_granted_fails_the_subscription(make_cluster, topic):
    with pytest.raises(AuthError):
        direct(make_cluster(auth={SECRET: ["^granted$"]})).subscribe(["granted", topic], "c")


def test_a_refusal_on_a_node_found_later_ends_the_loop(make_cluster, topic):
    cluster = make_cluster(auth=SECRET)
    with cluster.client(auth_secret="wrong").subscribe(topic, "c") as messages:
        cluster.client().publish(topic, b"x")
        with pytest.raises(AuthError):
            in_background(next, messages).result(10)


def test_an_outage_of_the_auth_server_is_ridden_out(make_cluster, topic):
    cluster = make_cluster(auth=SECRET)
    events = []
    with Relay(cluster.nsqds[0].tcp_address) as relay:
        with cluster.client(nsqd=relay.address, on_event=events.append, timeout=20) as nsq:
            arrival = in_background(next, nsq.subscribe(topic, "c"))
            cluster.auth_server.stop()
            relay.cut()
            publishing = in_background(nsq.publish, topic, b"x")
            eventually(lambda: sum("auth server" in str(event.error) for event in events) > 3)
            cluster.auth_server.start()
            publishing.result(10)
            assert arrival.result(10).body == b"x"


def test_the_secret_shows_nowhere(caplog):
    caplog.set_level(logging.DEBUG)
    echo = frame(f"E_INVALID cannot use {SECRET}".encode(), 1)
    with (
        FakeNsqd(IDENTIFY=frame(b'{"auth_required":true}'), AUTH=echo) as nsqd,
        FakeLookupd(listing(nsqd.address)) as lookupd,
        Client(lookupd=f"http://me:password@{lookupd.address}", auth_secret=SECRET) as nsq,
        pytest.raises(PublishError) as caught,
    ):
        nsq.publish("t", b"x")
    shown = caplog.text + repr(nsq) + "".join(traceback.format_exception(caught.value))
    assert SECRET not in shown + str(lookupd.requests)
    assert "password" not in shown
