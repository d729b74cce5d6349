"""TLS, compression inside it, and AUTH."""

import contextlib
import http.client
import json
import ssl
import time

import pytest

from simplensq import AuthError, PublishError
from simplensq.testing import Grant
from tests.embedded.peer import channel_stats, request
from tests.support import direct

EVERYTHING = {"topic": "", "channels": [""], "permissions": ["publish", "subscribe"]}


def answer(*rules, ttl=3600):
    return {"status": 200, "body": json.dumps({"ttl": ttl, "authorizations": rules})}


@pytest.mark.parametrize("codec", [None, "snappy", "deflate"])
def test_a_large_message_over_tls(either, codec):
    nsqd = either.nsqd("--tls-required=tcp-https", *either.tls_flags())
    peer = either.connect(nsqd)
    peer.identify(either.tls_context(), **({codec: True} if codec else {}))
    peer.publish("t", [body := bytes(range(256)) * 4000])
    assert peer.ask("SUB t c") == "OK"
    assert peer.ask("RDY 1").body == body
    [client] = channel_stats(nsqd)["clients"]
    assert (client["tls"], client["tls_version"]) == (True, "TLS1.3")
    assert (client["snappy"], client["deflate"]) == (codec == "snappy", codec == "deflate")


def test_a_client_certificate_is_demanded_and_named_to_the_auth_server(either):
    auth = either.auth_server({"s": answer(EVERYTHING)})
    nsqd = either.nsqd("--tls-client-auth-policy=require-verify", auth.flag, *either.tls_flags())
    with pytest.raises(ssl.SSLError, match="CERTIFICATE"):
        either.connect(nsqd).identify(either.tls_context())
    assert either.connect(nsqd).ask("NOP").endswith("(TLS required)")
    peer = either.connect(nsqd)
    peer.identify(either.tls_context("billing"))
    peer.ask("AUTH", b"s")
    assert auth.requests[0][0] == "/auth?common_name=billing&remote_ip=127.0.0.1&secret=s&tls=true"


def test_plain_http_is_sent_on_to_https(harness):
    nsqd = harness.nsqd("--tls-required", *harness.tls_flags())
    port = json.loads(request(nsqd, "GET", "/ping")[2])["https_port"]
    assert nsqd.https_address == f"127.0.0.1:{port}"
    connection = http.client.HTTPSConnection(nsqd.https_address, context=harness.tls_context())
    with contextlib.closing(connection):
        connection.request("GET", "/ping")
        assert connection.getresponse().read() == b"OK"


@pytest.mark.parametrize(
    "reply",
    [
        {"status": 200, "body": "<html>"},
        {"status": 200, "body": "[]"},
        answer(EVERYTHING, ttl=0),
        answer(EVERYTHING | {"topic": "("}),
        answer(EVERYTHING | {"permissions": ["rule"]}),
    ],
    ids=["not JSON", "no object", "no ttl", "bad pattern", "bad permission"],
)
def test_a_malformed_answer_grants_nothing(either, reply):
    nsqd = either.nsqd(either.auth_server({"s": reply}).flag)
    assert either.connect(nsqd).ask("AUTH", b"s") == "E_AUTH_FAILED AUTH failed"


def test_one_working_auth_server_is_enough(harness):
    broken = harness.auth_server({"s": {"status": 500, "body": ""}})
    nsqd = harness.nsqd(broken.flag, harness.auth_server({"s": answer(EVERYTHING)}).flag)
    for _ in range(8):
        assert json.loads(harness.connect(nsqd).ask("AUTH", b"s"))["permission_count"] == 1


def test_expired_grants_are_fetched_again(harness):
    auth = harness.auth_server({"s": answer(EVERYTHING, ttl=1)})
    peer = harness.connect(harness.nsqd(auth.flag))
    peer.ask("AUTH", b"s")
    auth.answers["s"] = answer(EVERYTHING | {"topic": "other"})
    time.sleep(1.01)
    assert peer.ask("PUB t", b"x").startswith("E_UNAUTHORIZED")


def test_the_auth_server_grants_by_channel_and_by_permission(make_cluster):
    grants = {
        "reader": Grant("^orders$", channels=["^billing$"]),
        "writer": [Grant("^orders$", permissions=["publish"]), "^other$"],
    }
    cluster = make_cluster(lookupds=0, auth=grants)
    reader, writer = (direct(cluster, auth_secret=secret) for secret in grants)
    writer.publish("orders", b"x")
    writer.subscribe("other", "any").close()
    with reader.subscribe("orders", "billing") as messages:
        assert next(messages).body == b"x"
    for client, channel in (reader, "shipping"), (writer, "billing"):
        with pytest.raises(AuthError, match="E_UNAUTHORIZED"):
            client.subscribe("orders", channel)
    with pytest.raises(PublishError, match="E_UNAUTHORIZED"):
        reader.publish("orders", b"x")


def test_a_bad_grant_is_refused():
    with pytest.raises(TypeError, match="channels must be a list of str"):
        Grant("t", channels="billing")
    with pytest.raises(ValueError, match="permissions"):
        Grant("t", permissions=["read"])
