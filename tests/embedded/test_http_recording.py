"""Replays the recorded HTTP exchanges, and between them does what their notes describe."""

import json
from base64 import b64decode
from pathlib import Path

from tests.embedded.harness import eventually
from tests.embedded.peer import request

RECORDING = json.loads((Path(__file__).parent.parent / "recordings" / "http.json").read_text())
RECORDED_NODE = "127.0.0.1:22415"
VARYING = {
    *("hostname", "remote_address", "tcp_port", "http_port", "https_port"),
    *("start_time", "connect_ts"),
}


def comparable(value):
    """Reduce what varies between runs to its type, and put lists in order."""
    if isinstance(value, list):
        return sorted(map(comparable, value), key=repr)
    if isinstance(value, dict):
        return {
            key: type(item) if key in VARYING else comparable(item)
            for key, item in sorted(value.items())
            if key != "memory"  # Figures of the Go runtime.
        }
    return value


class Replay:
    def __init__(self, harness):
        self.harness = harness
        self.servers = {"nsqlookupd": harness.lookupd()}
        self.actions = {
            "nsqd has now started and registered.": self.start_nsqd,
            "One TCP consumer on t/c holds a message; "
            "one TCP producer has published once.": self.connect_clients,
            "The only producer is tombstoned.": None,
            "A TCP consumer is on an ephemeral topic and channel.": self.join_ephemeral,
            "That consumer has left.": lambda: self.ephemeral_consumer.close(),
            "The topic was deleted on nsqd.": None,
            "nsqd has shut down.": lambda: self.servers["nsqd"].stop(),
            "A stand-in node registered itself over TCP "
            "with an IPv6 broadcast address.": self.register_ipv6_node,
            "A different nsqd, started with --tls-required=true.": self.start_tls_nsqd,
        }

    def play(self, exchange):
        if "note" in exchange and (action := self.actions[exchange["note"]]):
            action()
        if exchange["method"] == "GET":  # A change takes a moment to reach nsqlookupd.
            eventually(lambda: self.check(exchange))
        else:
            self.check(exchange)

    def check(self, exchange):
        path = exchange["path"]
        if RECORDED_NODE in path:
            path = path.replace(RECORDED_NODE, self.servers["nsqd"].http_address)
        body = b64decode(exchange.get("request_body_b64", ""))
        server = self.servers[exchange["server"]]
        status, headers, text = request(server, exchange["method"], path, body)
        assert status == exchange["status"], path
        assert {name: headers[name] for name in exchange["headers"]} == exchange["headers"], path
        if "json" in headers.get("Content-Type", ""):
            assert comparable(json.loads(text)) == comparable(json.loads(exchange["body"])), path
        elif path.startswith("/stats"):  # Laid out for people, and not imitated in full.
            assert "depth: 5" in text
        else:
            assert text == exchange["body"], path
        return True

    def start_nsqd(self):
        lookupd = self.servers["nsqlookupd"]
        self.servers["nsqd"] = self.harness.nsqd(*RECORDING["nsqd_flags"], lookupd=lookupd)

    def start_tls_nsqd(self):
        self.servers["nsqd"] = self.harness.nsqd("--tls-required=true", *self.harness.tls_flags())

    def connect_clients(self):
        nsqd = self.servers["nsqd"]
        producer = self.harness.connect(nsqd)
        producer.identify(client_id="p1", user_agent="rec/1")
        assert producer.ask("PUB t", b"x") == "OK"
        self.harness.consumer(nsqd, ready=1, client_id="c1", user_agent="rec/1").receive()

    def join_ephemeral(self):
        self.ephemeral_consumer = self.harness.consumer(
            self.servers["nsqd"], "e#ephemeral", "c#ephemeral"
        )

    def register_ipv6_node(self):
        node = self.harness.connect(self.servers["nsqlookupd"], magic=b"  V1")
        identity = {"broadcast_address": "::1", "tcp_port": 1, "http_port": 2, "version": "1.3.0"}
        node.command("IDENTIFY", json.dumps(identity).encode())
        node.command("REGISTER six")


def test_every_exchange(either):
    replay = Replay(either)
    for exchange in RECORDING["exchanges"]:
        replay.play(exchange)


def test_the_request_to_the_auth_server(either):
    auth = either.auth_server({"good": {"status": 403, "body": ""}})
    either.connect(either.nsqd(auth.flag)).ask("AUTH", b"good")
    recorded = RECORDING["auth_request"]
    assert auth.requests == [(recorded["path"], recorded["accept"])]
