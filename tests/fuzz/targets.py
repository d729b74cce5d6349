"""Each target takes any bytes, and raises only if the client has misbehaved."""

import json
import socket
import struct
import tempfile
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from simplensq import Client, NSQError, SpoolError
from simplensq._consumer.acks import Acks, Held, Policies, check_id
from simplensq._consumer.attempts import MaxAttempts
from simplensq._consumer.buffer import Buffer
from simplensq._consumer.connection import Connection, Target
from simplensq._consumer.in_flight import InFlight
from simplensq._consumer.ioloop import IOLoop
from simplensq._consumer.rdy import Allocator
from simplensq._consumer.retries import REQUEUE_DELAY, Retries
from simplensq._http import answers
from simplensq._net import addresses
from simplensq._net.transport import Transport
from simplensq._producer.spool_file import Outcome, SpoolFile
from simplensq._wire import codecs, commands, handshake, names
from simplensq._wire.stream import Stream
from simplensq._wire.tls import TLS
from simplensq.admin import LookupdAdmin, NsqdAdmin
from simplensq.bus import _envelope as envelope
from simplensq.dead_letters import FORMAT, unwrap
from tests.embedded.peer import codec
from tests.wire.ends import converse, parse, split, tls_contexts

MAX_MESSAGE_SIZE = 1 << 16
SPOOL = (Path(__file__).parents[1] / "producer" / "spool-format-1.db").read_bytes()
LAYERS = {"snappy": codecs.Snappy, "deflate": partial(codecs.Deflate, 6)}


def _reads(data):
    """The first byte says how many of the rest come in each read."""
    return split(data[1:], [data[0] or len(data)]) if data else iter(())


def _parse(codec_name, reads):
    """Return the frames, or None if the stream is refused."""
    stream = Stream(MAX_MESSAGE_SIZE)
    if codec_name:
        stream.upgrade(LAYERS[codec_name]())
    with suppress(NSQError):
        return parse(stream, reads)
    return None


def frames(data):
    """The outcome is also the same whole or split, and with either codec or none."""
    outcome = _parse(None, [data[1:]])
    assert _parse(None, _reads(data)) == outcome
    for name in LAYERS:
        compress, _ = codec(name)
        assert _parse(name, [compress(data[1:])]) == outcome


def snappy(data):
    _parse("snappy", _reads(data))


def deflate(data):
    _parse("deflate", _reads(data))


def greeting(data):
    """IDENTIFY, the upgrades, AUTH and SUB; with TLS wanted, and without."""
    for tls in (None, TLS(tls_contexts()[0], "127.0.0.1")):
        stream, reads = Stream(MAX_MESSAGE_SIZE), _reads(data)
        with suppress(NSQError, EOFError):
            terms = converse(handshake.negotiate(stream, {}, tls, lambda: b"secret"), reads)
            assert min(terms) > 0
            converse(handshake.subscribe(stream, "t", "c"), reads)


def subscribed(data):
    """Messages and error frames on a subscribed connection, whose user acknowledges each one."""
    target, (ours, theirs) = Target(addresses.tcp("127.0.0.1"), "t"), socket.socketpair()
    transport = Transport(target.address, ours, MAX_MESSAGE_SIZE)
    transport.round_trip = 0.001
    connection, in_flight, held = Connection(target, "c", transport, {}, 0, 5), *_in_flight()
    in_flight._allocator.add(connection.window)
    with theirs, closing(connection), suppress(NSQError):
        for now, piece in enumerate(_reads(data)):
            theirs.sendall(piece)
            for read in connection.read(now, memoryview(bytearray(len(piece) + 1))):
                for reply in read.replies:
                    if failed := connection.take_reply(reply, now):
                        in_flight.refused(connection, failed)
                entries = in_flight.admit(connection, read, now)[0] if read.ids else ()
                for message, arrival in entries:
                    message._arrival = arrival
                    held.messages[check_id(message.id)] = message
                    assert message.timestamp.tzinfo
                    (message.finish, message.requeue, message.touch)[message.attempts % 3]()
            in_flight.collect(now)
            assert connection.window.in_flight == len(in_flight.table)
        connection.begin_close(0, in_flight.release_all(0).get(connection, []))
        for line in b"".join(connection._commands).splitlines():
            verb, *arguments = line.split(b" ")
            assert len(arguments) == {b"NOP": 0, b"CLS": 0, b"FIN": 1, b"TOUCH": 1, b"REQ": 2}[verb]


def _in_flight():
    ioloop, retries = IOLoop(), Retries(REQUEUE_DELAY)
    acks = Acks(Held(ioloop), ioloop, lambda: None, Policies())
    return InFlight(acks, Buffer(), Allocator(), retries, MaxAttempts(3, retries)), acks.held


def http_body(data):
    """Every decoder of nsqd's and nsqlookupd's answers. A listed node has a valid address."""
    decoders = [answers.pong, answers.done, answers.info, answers.option, answers.stats]
    for decode in [
        *decoders,
        partial(answers.check, 404),
        partial(answers.name_list, key="topics"),
    ]:
        with suppress(NSQError):
            decode(data)
    with suppress(NSQError):
        for producer in answers.producers(data)[0]:
            assert addresses.tcp(producer.tcp_address).port == producer.tcp_port
            assert all(map(names.is_valid, producer.topics))


def http_response(data):
    """A lookup, down to the status line and the headers. It reads from a socket pair."""
    ours, theirs = socket.socketpair()
    with ours, theirs, mock.patch("simplensq._net.sockets.connect", return_value=ours):
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        with suppress(NSQError):
            LookupdAdmin("127.0.0.1").lookup("t")


def address(data):
    """What is accepted prints in a form that means the same. No connection is made."""
    text = data.decode(errors="surrogateescape")
    for parse_address in (addresses.tcp, partial(addresses.http, default_port=4161)):
        try:
            parsed = parse_address(text)
        except ValueError:
            continue
        if isinstance(parsed, addresses.Address):
            assert parse_address(str(parsed)) == parsed
        elif parsed.startswith("http:"):  # For https, each would load the system's roots.
            assert urlsplit(NsqdAdmin(parsed).url).netloc == urlsplit(parsed).netloc.split("@")[-1]
    with suppress(ValueError):
        Client(text, lookupd=text, address_map={text: text}).close()


def pattern(data):
    """Topics or patterns, a line each, and then a name to try them on."""
    *given, name = data.decode(errors="surrogateescape").split("\n")
    try:
        topics = names.Topics(given)
    except ValueError:
        return
    assert all(map(names.is_valid, topics.names))
    durable = names.is_valid(name) and names.EPHEMERAL not in name
    expected = durable and any(_fits(each.split("."), name) for each in topics.patterns)
    assert topics.matches(name) == expected


def _fits(parts, name):
    first, *others = parts
    if first == ">":
        return bool(name)
    head, dot, tail = name.partition(".")
    if not (head if first == "*" else head == first):
        return False
    return bool(dot) and _fits(others, tail) if others else not dot


def spool(data):
    """Each three bytes of the input change one byte of a spool file. No wrong body comes out."""
    content = bytearray(SPOOL)
    for offset, value in struct.iter_unpack(">HB", data[len(data) % 3 :]):
        content[offset % len(content)] = value
    assert _read_spool(content) <= _spooled_messages()


@cache
def _spooled_messages():
    return _read_spool(SPOOL)


def _read_spool(content):
    found = set()
    with tempfile.TemporaryDirectory() as folder, suppress(SpoolError):
        (path := Path(folder, "spool.db")).write_bytes(content)
        file = SpoolFile(str(path), limit=1 << 20, timeout=0)
        try:
            file.check()
        except SpoolError:
            assert path.read_bytes() == content
            raise
        for _ in range(10):
            rows = file.oldest()
            for _, row, _ in rows:
                for body in row.bodies() or ():
                    assert commands.pub(row.topic, body, max(row.due, 0)).endswith(body)
                    found.add((row.topic, body))
            file.settle(Outcome(stored, None, ()) for stored in rows)
            file.salvage()
            if not file.has_work():
                break
        assert all(type(count) is int for count in file.status()[:3])
    return found


def dead_letter(data):
    """Only a record is unwrapped, and its body can be published."""
    if (original := unwrap(data)) is not None:
        assert json.loads(data)["format"] == FORMAT
        assert type(original.body) is bytes
        assert original.body
        assert not set(original.topic) & set(" \n")


def bus_envelope(data):
    serializer = envelope.Serializer(None, None)
    with suppress(envelope.Malformed):
        serializer.unpack(envelope.load_request(data).value)
    with suppress(envelope.Malformed, NSQError):
        serializer.result(envelope.load_reply(data))


TARGETS = {
    target.__name__: target
    for target in (
        *(frames, snappy, deflate, greeting, subscribed),
        *(http_body, http_response, address, pattern),
        *(spool, dead_letter, bus_envelope),
    )
}
