"""Bad arguments are refused before any I/O, with the cause; good ones may be typed loosely."""

import pytest

import simplensq
from simplensq import Backoff, Client, DeadLetterTopic
from simplensq.admin import LookupdAdmin
from tests.support import output_of, python
from tests.support.stubs import FakeNsqd

NAN = float("nan")


@pytest.fixture
def nsq():
    """A client that must not have connected by the end of the test, and that must still work."""
    with FakeNsqd() as server, Client(server.address) as client:
        yield client
        assert server.accepted == 0
        client.publish("t", b"x")


async def coroutine(message):
    pass


@pytest.mark.parametrize(
    "name", ["", "a b", "a\n", "a\nPUB b", "a" * 65, "é", "a#x", "a" * 55 + "#ephemeral"]
)
def test_bad_names(nsq, name):
    for call, kind in [
        (lambda: nsq.publish(name, b"x"), "topic"),
        (lambda: nsq.publish_many(name, [b"x"]), "topic"),
        (lambda: nsq.pipeline().publish(name, b"x"), "topic"),
        (lambda: nsq.subscribe(["fine", name], "c"), "topic"),
        (lambda: nsq.subscribe("t", name), "channel"),
    ]:
        with pytest.raises(ValueError, match=kind):
            call()


@pytest.mark.parametrize(
    ("call", "kind", "match"),
    [
        (lambda nsq: nsq.publish(b"t", b"x"), TypeError, "topic must be a str"),
        (lambda nsq: nsq.publish(["t"], b"x"), TypeError, "topic must be a str"),
        (lambda nsq: nsq.publish("t", b""), ValueError, "empty"),
        (lambda nsq: nsq.publish("t", {"a": 1}), TypeError, "not dict"),
        (lambda nsq: nsq.publish("t", 5), TypeError, "not int"),
        (lambda nsq: nsq.publish("t", "\ud800"), ValueError, "surrogate"),
        (lambda nsq: nsq.publish("t", b"x", delay=NAN), ValueError, "delay"),
        (lambda nsq: nsq.publish("t", b"x", delay=-1), ValueError, "delay"),
        (lambda nsq: nsq.publish("t", b"x", delay="1"), TypeError, "delay"),
        (lambda nsq: nsq.publish_many("t", b"abc"), TypeError, "use publish"),
        (lambda nsq: nsq.publish_many("t", "abc"), TypeError, "use publish"),
        (lambda nsq: nsq.publish_many("t", {"a": "b"}), TypeError, "not dict"),
        (lambda nsq: nsq.publish_many("t", [b"x", b""]), ValueError, r"bodies\[1\] is empty"),
        (lambda nsq: nsq.publish_many("t", iter([None])), TypeError, "NoneType"),
        (lambda nsq: nsq.subscribe([], "c"), ValueError, "empty"),
        (lambda nsq: nsq.subscribe("orders.*", "c"), ValueError, "needs lookupd"),
        (lambda nsq: nsq.subscribe("orders*", "c"), ValueError, "whole part"),
        (lambda nsq: nsq.subscribe(">.paid", "c"), ValueError, "last '>'"),
    ],
)
def test_bad_calls(nsq, call, kind, match):
    with pytest.raises(kind, match=match):
        call(nsq)


@pytest.mark.parametrize(
    "options",
    [
        {"limit": -1},
        {"limit": 1.5},
        {"idle_timeout": NAN},
        {"max_in_flight": 0},
        {"max_in_flight": True},
        {"sample_rate": 100},
        {"auto_touch": "no"},
        {"backoff": 3},
        {"dedupe": "id"},
        {"max_attempts": 3},
        {"dead_letter": "t", "max_attempts": 3},
        {"dead_letter": "d#ephemeral", "max_attempts": 3},
        {"dead_letter": coroutine, "max_attempts": 3},
        {"dead_letter": DeadLetterTopic("t")},
        {"dead_letter": DeadLetterTopic},
        {"dead_letter": DeadLetterTopic("d#ephemeral")},
        {"retry_delay": "5"},
        {"retry_delay": -1},
        {"duration": -1},
        {"connect_timeout": 0},
        {"rate": 0},
        {"rate": NAN},
        {"rate": "10/s"},
        {"retry_delay": Backoff(attempts=3)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_subscription_options(nsq, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        nsq.subscribe("t", "c", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"nsqd": ""},
        {"nsqd": ("host", 4150)},
        {"lookupd": []},
        {"tls": "yes"},
        {"compression": "gzip"},
        {"deflate_level": 10},
        {"auth_secret": ""},
        {"timeout": 0},
        {"timeout": None},
        {"heartbeat_interval": 0.5},
        {"msg_timeout": float("inf")},
        {"reconnect": 1},
        {"strategy": "nearest"},
        {"address_map": ["a"]},
        {"on_event": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_client_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Client(**options)


def test_a_backoff_cannot_shrink():
    with pytest.raises(ValueError, match="maximum"):
        Backoff(initial=2, maximum=1)


def test_a_handler_that_would_never_run_is_refused():
    with FakeNsqd() as server, Client(server.address) as nsq:
        with pytest.raises(TypeError, match="plain function"):
            nsq.subscribe("t", "c").run(coroutine)


def test_checks_hold_in_optimised_python():
    source = """
        import simplensq
        try:
            simplensq.Client("127.0.0.1:1").publish("a b", b"x")
        except ValueError:
            print("refused")
    """
    assert output_of(python(source, options=["-O"])) == "refused\n"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, "nsqd=[127.0.0.1:4150] lookupd=[]"),
        ({"nsqd": " A , tcp://b:1/,a:4150,\n"}, "nsqd=[a:4150, b:1]"),
        ({"nsqd": ["[::1]:9", "::1", "[::1]"]}, "nsqd=[[::1]:9, [::1]:4150]"),
        ({"lookupd": "a, b:1"}, "nsqd=[] lookupd=[http://a:4161, http://b:1]"),
        ({"lookupd": "HTTPS://u:p@a/nsq/lookup"}, "lookupd=[https://a:443/nsq]"),
    ],
)
def test_addresses_as_people_type_them(options, shown):
    assert shown in repr(Client(**options))


@pytest.mark.parametrize(
    ("address", "match"),
    [
        ("http://a:4151", "not a URL"),
        ("4150", "no host"),
        ("a:99999", "port"),
        ("a:1 b:2", "commas"),
        ("::1:4150", "brackets"),
        ("a\r\nb", "not a host name"),
    ],
)
def test_an_unusable_address_names_its_fault(address, match):
    with pytest.raises(ValueError, match=match):
        Client(address)


@pytest.mark.parametrize(
    "url",
    [
        "http://proxy/nsq@other",
        "http://user:12/s3cret@lookupd:4161",
        "http://user:s3cret/x@lookupd:4161",
        "http://user:s3cret\0@lookupd:4161",
        "http://lookupd/\udca8",
    ],
    ids=ascii,
)
def test_a_url_whose_host_or_path_is_unclear_is_refused(url):
    for make in (lambda: Client(lookupd=url), lambda: LookupdAdmin(url)):
        with pytest.raises(ValueError, match="percent-encode") as caught:
            make()
        assert "s3cret" not in str(caught.value)


def test_from_env(monkeypatch):
    monkeypatch.setenv("NSQD_TCP_ADDRESSES", "a:1, b:2")
    monkeypatch.setenv("NSQLOOKUPD_HTTP_ADDRESSES", "")
    assert "nsqd=[a:1, b:2] lookupd=[]" in repr(Client.from_env())
    assert "nsqd=[] lookupd=[http://c:4161]" in repr(Client.from_env(lookupd="c"))


def test_from_env_reads_the_secret(make_cluster, topic, monkeypatch):
    cluster = make_cluster(auth="s3cret")
    monkeypatch.setenv("NSQLOOKUPD_HTTP_ADDRESSES", cluster.lookupds[0].http_address)
    monkeypatch.setenv("NSQ_AUTH_SECRET", "s3cret\n")
    with Client.from_env() as nsq:
        nsq.publish(topic, b"x")
    assert [request.secret for request in cluster.auth_server.requests] == ["s3cret"]


def test_the_public_names():
    assert sorted(simplensq.__all__) == [
        *("AuthError", "BacklogError", "Backoff", "Batch", "Bus", "Client", "ConnectError"),
        *("DeadLetterTopic", "Event", "Message", "NSQError", "NodeStats", "Pipeline"),
        *("ProtocolError", "PublishError", "Reject", "RemoteError", "RequestTimeout"),
        *("ServerError", "Spool", "SpoolError", "SpoolStatus"),
        *("Stats", "Subscription", "TLSError", "__version__"),
    ]
    assert all(hasattr(simplensq, name) for name in simplensq.__all__)
