"""The client reads what the real nsqd wrote, and writes what the real nsqd accepted."""

import json
import random
from itertools import chain

import pytest

from simplensq import AuthError, ServerError, TLSError
from simplensq._wire import commands, handshake, refusals
from simplensq._wire.frames import OK
from simplensq._wire.stream import Stream
from simplensq._wire.tls import TLS
from tests.embedded.peer import codec
from tests.wire.ends import MAX_MESSAGE_SIZE, converse, parse, split, tls_contexts
from tests.wire.recorded import CONNECTIONS

ID = "18d630254b269000"
SUFFIX = "@127.0.0.1:4150/t/c"


def splits(data):
    """Yield iterators over `data`: whole, byte by byte at first, and at random."""
    yield iter([data])
    yield split(data, [1] * 2000 + [1 if len(data) < 10_000 else 9973])
    rng = random.Random(len(data))
    for most in (3, 10, 40, 400, 70_000):
        yield split(data, [rng.randint(1, most) for _ in range(50)] + [len(data) // 20 + 1])


def negotiate(stream, pieces):
    """One read may hold replies to commands not yet sent, so an empty read is added at the end."""
    return converse(handshake.negotiate(stream, {}, None, lambda: b"good"), chain(pieces, [b""]))


@pytest.mark.parametrize("name", CONNECTIONS)
def test_the_server_bytes_parse_to_the_recorded_frames(name):
    for connection in CONNECTIONS[name]:
        for pieces in splits(connection.received):
            stream, replies = Stream(MAX_MESSAGE_SIZE), connection.replies
            if connection.codec:  # Only the handshake can get past the start of compression.
                negotiate(stream, pieces)
                replies = replies[2:]
            assert parse(stream, [b"", *pieces]) == (replies, connection.messages)


@pytest.mark.parametrize(
    "name", [name for name, each in CONNECTIONS.items() if each[0].opens_with_identify]
)
def test_the_handshake_ends_as_recorded_and_takes_no_frame_too_many(name):
    for connection in filter(lambda each: each.opens_with_identify, CONNECTIONS[name]):
        first = connection.replies[0]
        offer = {} if first.is_error or first.text == OK else json.loads(first.text)
        count = 1 + bool(connection.codec) + offer.get("auth_required", False)
        last = connection.replies[count - 1]
        for pieces in splits(connection.received):
            stream = Stream(MAX_MESSAGE_SIZE)
            if last.is_error:
                with pytest.raises((ServerError, AuthError), match=last.text.split()[0].decode()):
                    negotiate(stream, pieces)
                continue
            assert negotiate(stream, pieces) == (
                offer.get("max_rdy_count", 2500),
                offer.get("msg_timeout", 60_000) / 1000,
                offer.get("max_msg_timeout", 900_000) / 1000,
            )
            rest = parse(stream, [b"", *pieces])
            assert rest == (connection.replies[count:], connection.messages)


def test_nothing_follows_identify_once_tls_is_declined():
    [connection] = CONNECTIONS["identify_features_declined"]
    tls, writes = TLS(tls_contexts()[0], "127.0.0.1"), []
    greeting = handshake.negotiate(Stream(100), {}, tls, lambda: b"secret")
    with pytest.raises(TLSError, match="declined"):
        converse(greeting, split(connection.received, [1]), writes.append)
    assert len(list(filter(None, writes))) == 1


def recorded_errors(name):
    return [reply for each in CONNECTIONS[name] for reply in each.replies if reply.is_error]


@pytest.mark.parametrize("name", [name for name in CONNECTIONS if recorded_errors(name)])
def test_each_recorded_error_becomes_the_right_exception(name):
    for reply in recorded_errors(name):
        error, code = refusals.explain(reply.text), reply.text.split()[0].decode()
        if name == "tls_required":
            assert isinstance(error, TLSError)
        elif code in ("E_AUTH_FAILED", "E_UNAUTHORIZED", "E_AUTH_FIRST"):
            assert isinstance(error, AuthError)
        else:
            assert (isinstance(error, ServerError), error.code) == (True, code)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("pub", commands.MAGIC),
        ("pub", commands.NOP),
        ("pub", commands.pub("t", b"\x00\xff\nhello")),
        ("pub", commands.pub("t#ephemeral", b"x")),
        ("dpub", commands.pub("t", b"later", delay=1)),
        ("dpub", commands.pub("t", b"much later", delay=3600.0)),
        ("mpub", commands.mpub("t", [b"one", b"two", b"three"])),
        ("auth_ok", commands.auth(b"good")),
        ("heartbeat", commands.identify({"feature_negotiation": True, "heartbeat_interval": 1000})),
        ("consume_fin", commands.sub("t", "c")),
        ("consume_fin", commands.rdy(1)),
        ("consume_fin", commands.touch(ID + SUFFIX)),
        ("consume_fin", commands.fin([ID + SUFFIX])),
        ("consume_fin", commands.CLS),
        ("rdy_ceiling", commands.rdy(0)),
        ("rdy_ceiling", commands.fin([f"18d6302551e6900{n}{SUFFIX}" for n in (2, 3)])),
        ("req", commands.req("18d6302677e69000" + SUFFIX, 0)),
        ("req", commands.req("18d6302677e69000" + SUFFIX, 99_999.999)),
        ("ack_not_in_flight", commands.PING),
    ],
)
def test_a_command_is_byte_for_byte_what_was_recorded(name, command):
    assert command in CONNECTIONS[name][0].sends


@pytest.mark.parametrize("name", ["snappy_stream", "deflate_stream"])
def test_compressed_commands_decode_to_what_was_recorded(name):
    """Compressors may differ in their output, so both sides are decompressed to be compared."""
    [connection] = CONNECTIONS[name]
    stream = Stream(MAX_MESSAGE_SIZE)
    negotiate(stream, [connection.received[:4096]])
    bodies = [body for *_, body in connection.messages]
    ids = [nsqd_id.decode() + SUFFIX for _, _, nsqd_id, _ in connection.messages]
    ours = [
        *(commands.pub("t", body) for body in bodies),
        commands.sub("t", "c"),
        commands.rdy(1),
        *(commands.fin([message_id]) for message_id in ids),
        commands.CLS,
    ]
    (_, read_ours), (_, read_recorded) = codec(connection.codec), codec(connection.codec)
    recorded = [read_recorded(data) for data in connection.sends[2:-1]]
    assert [read_ours(stream.encode(command)) for command in ours] == recorded
