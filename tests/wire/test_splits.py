"""However the bytes are cut, the same frames come out, and none waits for the bytes after it."""

import random
import ssl
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simplensq import ProtocolError, TLSError
from simplensq._wire.frames import MESSAGE, Reply
from simplensq._wire.stream import Stream
from tests.support.stubs import frame
from tests.wire.ends import CODECS, Pair, message_frame, parse, split

TLS_VERSIONS = {"plain": None, "tls1.2": ssl.TLSVersion.TLSv1_2, "tls1.3": ssl.TLSVersion.TLSv1_3}

each_tls = pytest.mark.parametrize("tls", TLS_VERSIONS.values(), ids=TLS_VERSIONS)
each_codec = pytest.mark.parametrize("codec", CODECS)
few = settings(max_examples=20)

replies = st.builds(Reply, st.booleans(), st.just(b"OK") | st.binary(max_size=60))
messages = st.tuples(
    st.integers(0, 2**63 - 1),
    st.integers(0, 65_535),
    st.integers(0, 2**64 - 1).map(lambda number: b"%016x" % number),
    st.binary(max_size=300) | st.just(frame(b"OK")),
)
sizes = st.lists(st.integers(1, 12) | st.integers(1, 700), min_size=1, max_size=8)


def encode(item):
    return frame(item.text, item.is_error) if isinstance(item, Reply) else message_frame(*item)


def sort_out(items):
    return (
        [item for item in items if isinstance(item, Reply)],
        [item for item in items if not isinstance(item, Reply)],
    )


@each_tls
@each_codec
@few
@given(flushes=st.lists(st.lists(replies | messages, max_size=5), max_size=4), sizes=sizes)
def test_each_flush_yields_all_its_frames(tls, codec, flushes, sizes):
    pair = Pair(tls, codec, sizes)
    for items in flushes:
        wire = pair.server_writes(b"".join(map(encode, items)))
        assert parse(pair.stream, split(wire, sizes)) == sort_out(items)


@each_tls
@each_codec
@few
@given(items=st.lists(replies | messages, max_size=8), writes=sizes, reads=sizes)
def test_frames_chunks_records_and_reads_need_not_line_up(tls, codec, items, writes, reads):
    pair = Pair(tls, codec)
    wire = b"".join(map(pair.server_writes, split(b"".join(map(encode, items)), writes)))
    assert parse(pair.stream, split(wire, reads)) == sort_out(items)


@each_tls
@each_codec
@few
@given(items=st.lists(replies, max_size=8), sizes=sizes)
def test_a_publisher_gets_each_reply_once_and_in_order(tls, codec, items, sizes):
    pair, received = Pair(tls, codec), []
    for piece in split(b"".join(pair.server_writes(encode(item)) for item in items), sizes):
        while reply := pair.stream.reply(piece):
            received.append(reply)
            piece = b""
    assert received == items


@each_tls
@each_codec
@pytest.mark.parametrize("read_size", [4093, 1 << 20])
def test_large_bodies_cross_in_both_directions(tls, codec, read_size):
    pair, rng = Pair(tls, codec), random.Random(1)
    # Around a TLS record, a snappy chunk and the most that deflate yields at once.
    for size in (16_384 - 34, 16_384, 65_536 - 34, 65_537, 2**20 - 34, 2**20 - 33, 2**21):
        for body in (bytes(size), rng.randbytes(min(size, 200_000))):
            message = (1, 1, b"0" * 16, body)
            wire = pair.server_writes(encode(message))
            assert parse(pair.stream, split(wire, [read_size])) == ([], [message])
            assert pair.server_reads(pair.stream.encode(body)) == body


@each_tls
@each_codec
@few
@given(writes=st.lists(st.binary(min_size=1), max_size=6))
def test_the_server_can_read_all_of_each_write_at_once(tls, codec, writes):
    pair = Pair(tls, codec)
    assert [pair.server_reads(pair.stream.encode(data)) for data in writes] == writes


@given(message=messages, sizes=sizes)
def test_a_message_in_pieces_is_known_to_be_coming_and_counts_in_full(message, sizes):
    """The first keeps a slow connection from looking idle, and the second bounds the buffer."""
    stream, wire = Stream(1000), encode(message)
    *earlier, last = split(wire, sizes)
    for piece in earlier:
        assert not any(read.ids for read in stream.frames(piece))
        assert stream.is_in_frame
    [read] = stream.frames(last)
    assert not stream.is_in_frame
    assert read.bodies == [message[3]]
    assert read.size >= len(message[3])


@given(limit=st.integers(1, 100), excess=st.integers(1, 2**30), sizes=sizes)
def test_the_size_limit_is_exact_and_enforced_at_the_header(limit, excess, sizes):
    stream, message = Stream(limit), (0, 1, b"0" * 16, bytes(limit))
    assert parse(stream, split(encode(message), sizes)) == ([], [message])
    header = (30 + limit + excess).to_bytes(4, "big") + MESSAGE.to_bytes(4, "big")
    with pytest.raises(ProtocolError, match="max_message_size"):
        parse(stream, split(header, sizes))


@pytest.mark.parametrize(("tls", "codec"), [(None, "snappy"), (ssl.TLSVersion.TLSv1_3, None)])
@few
@given(message=messages, place=st.integers(min_value=0), bit=st.integers(0, 7), sizes=sizes)
def test_a_flipped_bit_never_yields_a_changed_message(tls, codec, message, place, bit, sizes):
    """Raw deflate has no checksum, so it cannot promise this."""
    pair = Pair(tls, codec)
    wire = bytearray(pair.server_writes(encode(message)))
    wire[place % len(wire)] ^= 1 << bit
    try:
        outcome = parse(pair.stream, split(bytes(wire), sizes))
    except (ProtocolError, TLSError):
        return
    assert outcome in [([], []), ([], [message])]


def test_a_deflate_bomb_is_refused_in_bounded_memory():
    pair = Pair(None, "deflate")
    bomb = b"".join(pair.server_writes(bytes(2**20)) for _ in range(64))
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            parse(pair.stream, [bomb])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20
