"""The two ends of a connection, with no socket between them."""

import itertools
import json
import ssl
import struct
from functools import cache

import trustme

from simplensq._wire import frames, handshake
from simplensq._wire.stream import Stream
from simplensq._wire.tls import TLS
from tests.embedded.peer import codec
from tests.support.stubs import frame

CODECS = [None, "snappy", "deflate"]
MAX_MESSAGE_SIZE = 1 << 22


def split(data, sizes):
    """Cut `data` into pieces of these sizes, over and over."""
    start, sizes = 0, itertools.cycle(sizes)
    while start < len(data):
        yield data[start : (start := start + next(sizes))]


def message_frame(timestamp, attempts, nsqd_id, body):
    return frame(struct.pack(">qH16s", timestamp, attempts, nsqd_id) + body, frames.MESSAGE)


def parse(stream, pieces):
    """Return the replies, and the messages as `(timestamp, attempts, id, body)`."""
    replies, messages = [], []
    for parsed in itertools.chain.from_iterable(map(stream.frames, pieces)):
        replies += parsed.replies
        for stamp, nsqd_id, body in zip(parsed.stamps, parsed.ids, parsed.bodies, strict=True):
            messages.append((*frames.read_stamp(stamp), nsqd_id, body))
    return replies, messages


def converse(conversation, pieces, write=len):
    """Drive a conversation from an iterator of reads, as a connection does from its socket."""
    try:
        write(next(conversation))
        for piece in pieces:
            write(conversation.send(piece))
    except StopIteration as end:
        return end.value
    raise EOFError


@cache
def tls_contexts(version=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    """Return a client's context and a server's."""
    authority = trustme.CA()
    client, server = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    authority.configure_trust(client)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    server.maximum_version = version
    return client, server


class Pair:
    """The client's `stream`, greeted by a server whose layers share no code with it.

    The client reads the greeting in pieces of `sizes`.
    """

    def __init__(self, tls_version, codec_name, sizes=(65_536,)):
        self.stream = Stream(MAX_MESSAGE_SIZE)
        self._from_client, self._to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._compress = self._decompress = bytes
        self._session = None
        client, server = tls_contexts(tls_version) if tls_version else (None, None)
        greeting = handshake.negotiate(self.stream, {}, client and TLS(client, "127.0.0.1"), bytes)
        reads = (piece for data in self._greet(server, codec_name) for piece in split(data, sizes))
        converse(greeting, reads, self._from_client.write)
        parse(self.stream, reads)  # Deflate's OK is whole before the end of its flush.

    def server_writes(self, data):
        """Return what goes on the wire."""
        data = self._compress(data)
        if self._session and data:
            self._session.write(data)
            return self._to_client.read()
        return data

    def server_reads(self, data):
        if self._session:
            self._from_client.write(data)
            data = b""
            while self._from_client.pending:
                data += self._session.read(65_536)
        return self._decompress(data)

    def _greet(self, context, codec_name):
        """Yield each burst that nsqd sends before it waits for the client."""
        offer = {"tls_v1": bool(context)} | ({codec_name: True} if codec_name else {})
        burst = frame(json.dumps(offer).encode())
        if context:
            self._from_client.read()
            yield burst
            self._session = context.wrap_bio(self._from_client, self._to_client, server_side=True)
            while not self._shake_hands():
                yield self._to_client.read()
            burst = self.server_writes(frame(frames.OK))
        if codec_name:
            self._compress, self._decompress = codec(codec_name)
            burst += self.server_writes(frame(frames.OK))
        yield burst

    def _shake_hands(self):
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True
