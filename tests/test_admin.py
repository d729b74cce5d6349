"""simplensq.admin, against NSQ servers and against servers that misbehave."""

import base64
import contextlib
import json
import logging
import socket
import ssl
import threading
import time
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simplensq._http import answers
from simplensq._net import http
from simplensq.admin import LookupdAdmin, NsqdAdmin
from simplensq.errors import ConnectError, NSQError, ProtocolError, ServerError, TLSError
from tests.support import eventually

PRODUCER = {"broadcast_address": "nsqd.example", "tcp_port": 4150, "http_port": 4151}


def reply(body, status=200, headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Scripted:
    """Answers one request with ``pieces``, and then waits for the client to hang up."""

    def __init__(self, pieces, pause):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(10)
        self.port = self.listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.request = b""
        self.sent_all = False
        self.hung_up = threading.Event()
        self.thread = threading.Thread(target=self.run, args=(pieces, pause))
        self.thread.start()

    def run(self, pieces, pause):
        with self.listener, self.listener.accept()[0] as peer:
            peer.settimeout(10)
            self.request = peer.recv(65536)
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    if piece is None:
                        return
                    peer.sendall(piece)
                    time.sleep(pause)
                self.sent_all = True
                peer.recv(1)
            self.hung_up.set()


@pytest.fixture
def scripted():
    servers = []

    def start(*pieces, pause=0):
        servers.append(Scripted(pieces, pause))
        return servers[-1]

    yield start
    for server in servers:
        server.thread.join()


@pytest.fixture
def dead_address():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


# NSQ servers


def test_both_servers_answer_ping_and_info(make_cluster):
    cluster = make_cluster()
    for node in (*cluster.nsqds, *cluster.lookupds):
        node.admin.ping()
        assert node.admin.info()["version"]
        assert node.admin.url == f"http://{node.http_address}"


def test_topics_and_channels_are_created_paused_and_deleted(make_cluster, nsq_topic):
    admin = make_cluster().nsqds[0].admin
    admin.create_topic(nsq_topic)
    admin.create_channel(nsq_topic, "c#ephemeral")

    def paused():
        topic = admin.stats(nsq_topic).topic(nsq_topic)
        return topic.paused, topic.channel("c#ephemeral").paused

    admin.pause_topic(nsq_topic)
    assert paused() == (True, False)
    admin.pause_channel(nsq_topic, "c#ephemeral")
    admin.unpause_topic(nsq_topic)
    assert paused() == (False, True)
    admin.unpause_channel(nsq_topic, "c#ephemeral")
    assert paused() == (False, False)

    admin.delete_channel(nsq_topic, "c#ephemeral")
    assert admin.stats().topic(nsq_topic).channel("c#ephemeral") is None
    admin.delete_topic(nsq_topic)
    assert admin.stats(nsq_topic).topic(nsq_topic) is None


def test_emptying_discards_messages(make_cluster, nsq_topic):
    cluster = make_cluster()
    admin = cluster.nsqds[0].admin
    nsq = cluster.client(nsqd=cluster.nsqds[0].tcp_address)

    def topic():
        return admin.stats(nsq_topic).topic(nsq_topic)

    nsq.publish_many(nsq_topic, [b"a", b"bc"])
    assert (topic().depth, topic().message_count, topic().message_bytes) == (2, 2, 3)
    admin.empty_topic(nsq_topic)
    assert topic().depth == 0

    admin.create_channel(nsq_topic, "c")
    nsq.publish(nsq_topic, b"d")
    eventually(lambda: topic().channel("c").depth == 1)
    admin.empty_channel(nsq_topic, "c")
    assert topic().channel("c").depth == 0


def test_stats_describe_a_consumer(make_cluster, nsq_topic):
    cluster = make_cluster()
    node = cluster.nsqds[0]
    nsq = cluster.client(nsqd=node.tcp_address, client_id="me", compression="snappy")
    with nsq.subscribe(nsq_topic, "c") as messages:
        nsq.publish(nsq_topic, b"a")
        next(messages)
        channel = node.admin.stats(nsq_topic, "c").topic(nsq_topic).channel("c")
    (client,) = channel.clients
    assert (channel.in_flight, client.in_flight, client.finish_count) == (1, 1, 0)
    assert (client.client_id, client.snappy, client.tls) == ("me", True, False)
    assert client.user_agent.startswith("simplensq/")


def test_config_gives_numbers_and_strings(make_cluster):
    admin = make_cluster(nsqd_flags=["--max-msg-size=100"]).nsqds[0].admin
    assert admin.config("max_msg_size") == 100
    assert admin.config("broadcast_address") == "127.0.0.1"


def test_a_refusal_has_its_code_and_names_the_server(make_cluster, nsq_topic):
    node = make_cluster().nsqds[0]
    with pytest.raises(ServerError, match=f"{node.http_address}.*{nsq_topic}.*create") as caught:
        node.admin.create_channel(nsq_topic, "c")
    assert caught.value.code == "TOPIC_NOT_FOUND"


def test_lookupd_finds_a_topic_until_it_is_tombstoned(make_cluster, nsq_topic):
    cluster = make_cluster()
    nsqd, lookupd = cluster.nsqds[0], cluster.lookupds[0].admin
    assert lookupd.lookup(nsq_topic) == []
    nsqd.admin.create_topic(nsq_topic)
    (producer,) = eventually(lambda: lookupd.lookup(nsq_topic))
    assert (producer.tcp_address, producer.http_address) == (nsqd.tcp_address, nsqd.http_address)
    assert any(nsq_topic in node.topics for node in lookupd.nodes())

    lookupd.tombstone(nsq_topic, producer)
    assert lookupd.lookup(nsq_topic) == []
    assert not any(nsq_topic in node.topics for node in lookupd.nodes())


def test_lookupd_keeps_a_registry_of_its_own(make_cluster, nsq_topic):
    lookupd = make_cluster().lookupds[0].admin
    lookupd.create_topic(nsq_topic)
    lookupd.create_channel(nsq_topic, "c")
    assert nsq_topic in lookupd.topics()
    assert lookupd.channels(nsq_topic) == ["c"]
    lookupd.delete_channel(nsq_topic, "c")
    assert lookupd.channels(nsq_topic) == []
    lookupd.delete_topic(nsq_topic)
    assert nsq_topic not in lookupd.topics()


def test_a_wrong_port_is_explained(make_cluster):
    cluster = make_cluster()
    with pytest.raises(NSQError, match="a TCP port, (so )?give the HTTP one"):
        NsqdAdmin(cluster.nsqds[0].tcp_address).ping()
    with pytest.raises(ServerError, match="mixed up"):
        LookupdAdmin(cluster.nsqds[0].http_address).nodes()


def test_https_is_verified_and_leaves_the_context_alone(make_cluster):
    cluster = make_cluster(tls=True, nsqd_flags=["--tls-required=true"])
    node = cluster.nsqds[0]
    context = cluster.tls_context()
    NsqdAdmin(node.admin.url, tls=context).ping()
    assert len(context.get_ca_certs()) == 1
    with pytest.raises(TLSError, match="certificate was not accepted"):
        NsqdAdmin(node.admin.url).ping()
    with pytest.raises(ServerError, match="TLS_REQUIRED; use an https"):
        NsqdAdmin(node.http_address).ping()


# Arguments


@pytest.mark.parametrize(
    "call",
    [
        lambda address: NsqdAdmin(address).create_topic("a b"),
        lambda address: NsqdAdmin(address).pause_channel("t", ""),
        lambda address: NsqdAdmin(address).stats("t&channel=c"),
        lambda address: NsqdAdmin(address).config("../ping"),
        lambda address: NsqdAdmin(address, timeout=0),
        lambda address: NsqdAdmin(address, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)),
        lambda address: LookupdAdmin(address).lookup("t" * 65),
        lambda address: LookupdAdmin(address).tombstone("t", "no node"),
    ],
)
def test_bad_arguments_are_refused_before_any_io(call, dead_address):
    with pytest.raises(ValueError):  # noqa: PT011
        call(dead_address)


def test_default_ports():
    assert NsqdAdmin("nsq.example").url == "http://nsq.example:4151"
    assert LookupdAdmin("[::1]").url == "http://[::1]:4161"


# Other servers


def test_an_unreachable_server(dead_address):
    with pytest.raises(ConnectError, match=f"{dead_address}.*check that it is running"):
        LookupdAdmin(dead_address).nodes()


def test_a_name_that_does_not_resolve(monkeypatch):
    def fail(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(ConnectError, match=r"lookupd\.example.*does not resolve"):
        LookupdAdmin("lookupd.example").nodes()


BAD_ANSWERS = {
    "web page": (reply(b"<html>Welcome</html>"), ProtocolError),
    "empty": (reply(b""), ProtocolError),
    "not UTF-8": (reply(b'{"\xff"'), ProtocolError),
    "list": (reply([]), ProtocolError),
    "other JSON": (reply({"hello": 1}), ProtocolError),
    "producers not a list": (reply({"producers": 3}), ProtocolError),
    "port not a number": (reply({"producers": [PRODUCER | {"tcp_port": "1"}]}), ProtocolError),
    "deep": (reply(b"[" * 200_000), ProtocolError),
    "false gzip": (reply(b"\x1f\x8b\0", headers="Content-Encoding: gzip\r\n"), ProtocolError),
    "bad status line": (b"HTTP/1.1 fine\r\n\r\n", ProtocolError),
    "endless header": (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 70_000, ProtocolError),
    "cut short": (reply({"producers": []})[:-3], ConnectError),
    "nothing": (b"", ConnectError),
    "bad chunk": (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-5\r\n", NSQError),
}


@pytest.mark.parametrize(("answer", "error"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_bad_answer_is_an_nsq_error(scripted, answer, error):
    server = scripted(answer, None)
    with pytest.raises(error, match=server.address):
        LookupdAdmin(server.address).lookup("t")


@pytest.mark.parametrize("call", [NsqdAdmin.ping, lambda admin: admin.create_topic("t")])
def test_a_web_page_is_no_confirmation(scripted, call):
    with pytest.raises(ProtocolError):
        call(NsqdAdmin(scripted(reply(b"<html>Sign in</html>")).address))


@pytest.mark.parametrize("status", [302, 404, 502])
def test_another_status_is_a_server_error(scripted, dead_address, status):
    server = scripted(reply(b"<html>", status, f"Location: http://{dead_address}/\r\n"))
    with pytest.raises(ServerError) as caught:
        LookupdAdmin(server.address).lookup("t")
    assert caught.value.code == f"HTTP_{status}"


def test_an_oversize_answer_is_cut_off(scripted):
    megabytes = [bytes(2**20)] * (http.MAX_ANSWER // 2**20 + 1)
    server = scripted(b"HTTP/1.1 200 OK\r\n\r\n", *megabytes)
    with pytest.raises(ProtocolError, match="over 64 MiB"):
        LookupdAdmin(server.address, timeout=30).nodes()


@pytest.mark.parametrize(
    ("scheme", "opening"),
    [
        ("http", b"HTTP/1.1 200 OK\r\nX: "),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n"),
        ("https", b"\x16\x03\x03\x10\x00"),
    ],
    ids=["headers", "body", "handshake"],
)
def test_dripping_does_not_extend_the_timeout(scripted, scheme, opening):
    server = scripted(opening, *[b" "] * 100, None, pause=0.02)
    with pytest.raises(ConnectError, match=r"no full answer within 0\.2 s"):
        LookupdAdmin(f"{scheme}://{server.address}", timeout=0.2).nodes()
    if not opening.endswith(b"X: "):  # requests offers no way to stop reading headers.
        assert server.hung_up.wait(10)
    assert not server.sent_all


def test_no_connection_outlives_its_call(scripted):
    server = scripted(reply(b"OK", headers="Connection: keep-alive\r\n"))
    admin = NsqdAdmin(server.address)
    admin.ping()
    assert server.hung_up.wait(5)


def test_answers_from_before_version_1_are_unwrapped(scripted):
    found = {"status_code": 200, "status_txt": "OK", "data": {"producers": [PRODUCER]}}
    (producer,) = LookupdAdmin(scripted(reply(found)).address).lookup("t")
    assert producer.tcp_address == "nsqd.example:4150"
    unknown = {"status_code": 500, "status_txt": "TOPIC_NOT_FOUND", "data": None}
    assert LookupdAdmin(scripted(reply(unknown, 500)).address).lookup("t") == []


def test_a_producer_with_an_unusable_address_spoils_no_other(scripted, caplog):
    hosts = ["", "no such/name", "a" * 300, "::1", "nsqd.example"]
    listed = [PRODUCER | {"broadcast_address": host} for host in hosts]
    server = scripted(reply({"producers": [*listed, PRODUCER | {"tcp_port": 0}]}))
    producers = LookupdAdmin(server.address).nodes()
    assert [producer.tcp_address for producer in producers] == ["[::1]:4150", "nsqd.example:4150"]
    assert "--broadcast-address" in caplog.text


@pytest.mark.parametrize(
    ("node", "sent"), [("[::1]:4151", b"%3A%3A1%3A4151"), ("Big-Host", b"Big-Host%3A4151")]
)
def test_a_tombstone_names_the_node_as_it_was_advertised(scripted, node, sent):
    server = scripted(reply(b""))
    LookupdAdmin(server.address).tombstone("t", node)
    assert b"node=" + sent in server.request


def test_proxy_variables_are_ignored(scripted, dead_address, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{dead_address}")
    monkeypatch.setenv("no_proxy", "")
    NsqdAdmin(scripted(reply(b"OK")).address).ping()


def test_a_request_to_one_ip_address_still_names_the_host(scripted):
    server = scripted(reply({"channels": ["c"]}))
    admin = LookupdAdmin(f"http://lookupd.example:{server.port}/café", ip="127.0.0.1")
    assert admin.channels("t#ephemeral") == ["c"]
    assert server.request.startswith(b"GET /caf%C3%A9/channels?topic=t%23ephemeral ")
    assert b"\r\nHost: lookupd.example:%d\r\n" % server.port in server.request


@pytest.mark.parametrize("answer", [reply(b"", 401), reply(b"<p>"), b"HTTP/9", b""])
def test_a_password_is_sent_and_never_shown(scripted, caplog, answer):
    caplog.set_level(logging.DEBUG)
    server = scripted(answer, None)
    admin = LookupdAdmin(f"http://me:hunter%402@{server.address}/nsq/")
    with pytest.raises(NSQError) as caught:
        admin.topics()
    assert server.request.startswith(b"GET /nsq/topics ")
    assert base64.b64encode(b"me:hunter@2") in server.request
    story = "".join(traceback.format_exception(caught.value))
    assert "hunter" not in story + caplog.text + repr(admin) + admin.url


KEYS = st.sampled_from(
    [
        *("producers", "broadcast_address", "tcp_port", "http_port", "tombstones"),
        *("topics", "channels", "clients", "topic_name", "channel_name", "depth"),
        *("version", "status_code", "status_txt", "data", "message"),
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
    max_leaves=12,
)


@settings(deadline=None)
@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_decoding_raises_nothing_but_nsq_errors(body):
    for decode in (
        answers.pong,
        answers.done,
        answers.info,
        answers.option,
        answers.producers,
        answers.stats,
        lambda body: answers.name_list(body, "topics"),
        lambda body: answers.check(500, body),
    ):
        with contextlib.suppress(NSQError):
            decode(body)
