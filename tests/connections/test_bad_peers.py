"""A peer that is not an nsqd, or that breaks the protocol, causes a quick and clear error."""

import struct
import threading
import tracemalloc
import zlib

import pytest

from simplensq import Client, NSQError, ProtocolError, PublishError, ServerError
from tests.support import direct, in_background
from tests.support.server import Server
from tests.support.stubs import FakeNsqd, frame, hold_open, message


def deflated(*pieces):
    compressor = zlib.compressobj(wbits=-15)
    return b"".join(map(compressor.compress, pieces)) + compressor.flush(zlib.Z_SYNC_FLUSH)


DEFLATE, SNAPPY = frame(b'{"deflate":true}'), frame(b'{"snappy":true}')
GREETINGS = {
    "ssh": (b"SSH-2.0-OpenSSH_9.2\r\n", "no NSQ frame"),
    "huge length": (struct.pack(">ii", 2**31 - 1, 0), "no NSQ frame"),
    "negative length": (struct.pack(">ii", -5, 2), "no NSQ frame"),
    "not json": (frame(b"hello"), "no JSON object"),
    "impossible terms": (frame(b'{"msg_timeout":"soon"}'), "msg_timeout"),
    "corrupt deflate": (DEFLATE + b"\xff" * 20, "corrupt deflate"),
    "corrupt snappy": (SNAPPY + b"\x02\x04\x00\x00junk" * 3, "corrupt snappy"),
    "endless snappy chunk": (SNAPPY + b"\x00\xff\xff\xffjunk", "corrupt snappy"),
    "deflate bomb": (DEFLATE + deflated(*[bytes(2**20)] * 50), "more than was asked"),
}


@pytest.mark.parametrize(("greeting", "match"), GREETINGS.values(), ids=GREETINGS)
def test_a_bad_greeting(greeting, match):
    with Server(lambda sock: (sock.sendall(greeting), hold_open(sock))) as server:
        with Client(server.address, timeout=60) as nsq:
            with pytest.raises(ProtocolError, match=f"{server.address}.*{match}"):
                in_background(nsq.subscribe, "t", "c").result(10)
            with pytest.raises(PublishError, match=match):
                in_background(nsq.publish, "t", b"x").result(10)


@pytest.mark.parametrize(
    ("sent", "match"),
    [
        (struct.pack(">ii", 2**30, 2), "max_message_size"),
        (frame(b"short", 2), "no NSQ frame"),
        (frame(bytes(10) + b"id\nCLS\n123456789" + b"x", 2), "malformed id"),
        (frame(b"surprise"), "answers nothing"),
    ],
)
def test_nonsense_in_mid_stream(sent, match):
    with FakeNsqd(RDY=sent) as server, Client(server.address) as nsq:
        with pytest.raises(ProtocolError, match=match):
            in_background(next, nsq.subscribe("t", "c")).result(10)


def test_an_ok_for_a_message_that_is_still_being_sent_confirms_nothing():
    def serve(sock):
        sock.recv(65536)
        sock.sendall(frame(b"{}"))
        sock.recv(100)
        sock.sendall(frame(b"OK"))
        server.closing.wait(10)

    with Server(serve, buffer_size=4096) as server, Client(server.address) as nsq:
        with pytest.raises(PublishError, match="not been sent yet.*0 confirmed"):
            nsq.publish_many("t", [bytes(32 << 20)])


def test_a_flood_that_expands_a_thousandfold_is_requeued_in_bounded_memory():
    compressor = zlib.compressobj(wbits=-15)
    ok = deflated(frame(b"OK"))
    flood = b"".join(compressor.compress(message(number, bytes(2**20))) for number in range(100))
    flood += compressor.flush(zlib.Z_SYNC_FLUSH)
    subscribed, requeued = threading.Event(), threading.Event()

    def serve(sock):
        stream, commands = sock.recv(65536), b""
        sock.sendall(DEFLATE + ok)
        stream += sock.recv(65536)
        sock.sendall(ok)
        subscribed.wait(10)
        sock.sendall(flood)
        while b"REQ %016x" % 99 not in commands:
            stream += sock.recv(65536)
            length_at = stream.index(b"IDENTIFY\n") + 9
            identify_end = length_at + 4 + int.from_bytes(stream[length_at : length_at + 4], "big")
            commands = zlib.decompressobj(wbits=-15).decompress(stream[identify_end:])
        requeued.set()

    with Server(serve) as server, Client(server.address) as nsq:
        with nsq.subscribe("t", "c", max_in_flight=5):
            tracemalloc.start()
            try:
                subscribed.set()
                assert requeued.wait(20)
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
    assert peak < 30 * 2**20


def test_max_message_size_is_exact(make_cluster, topic):
    nsq = direct(make_cluster(), max_message_size=1000)
    with nsq.subscribe(topic, "c") as messages:
        nsq.publish(topic, b"x" * 1000)
        next(messages).finish()
        nsq.publish(topic, b"x" * 1001)
        with pytest.raises(ProtocolError, match="1001 bytes.*max_message_size is 1000"):
            next(messages)


def test_mixed_up_ports_are_named(make_cluster, topic):
    cluster = make_cluster()
    nsqd, lookupd = cluster.nsqds[0], cluster.lookupds[0]
    for options, match in [
        ({"nsqd": nsqd.http_address}, "HTTP port"),
        ({"nsqd": lookupd.tcp_address}, "nsqlookupd's TCP port"),
        ({"lookupd": lookupd.tcp_address}, "TCP port"),
    ]:
        with pytest.raises(NSQError, match=match):
            cluster.client(timeout=1, **options).subscribe(topic, "c")


def test_an_option_that_nsqd_refuses_is_named(make_cluster, topic):
    with pytest.raises(ServerError, match="lower heartbeat_interval") as caught:
        direct(make_cluster(), heartbeat_interval=3600).subscribe(topic, "c")
    assert caught.value.code == "E_BAD_BODY"
