"""The limit: a raw socket with no heartbeats, timeouts, reconnection or bookkeeping."""

import json
import mmap
import selectors
import socket
import ssl
import struct
import tempfile
import zlib
from collections.abc import Callable, Sequence

from benchmarks.contenders.job import CHANNEL, DELAY, MAX_IN_FLIGHT, Job, host_and_port
from benchmarks.contenders.meter import Handler, Meter

OK = b"\0\0\0\x06\0\0\0\0OK"
READ_SIZE = 128 * 1024
BUFFER_SIZE = 4 * 1024 * 1024
MESSAGE_FRAME = 2
ID_OFFSET, BODY_OFFSET = 18, 34

pack_size = struct.Struct(">I").pack
unpack_header = struct.Struct(">II").unpack_from

Transform = Callable[[bytes], bytes]


def connect(address: str) -> socket.socket:
    sock = socket.create_connection(host_and_port(address))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    sock.sendall(b"  V2")
    return sock


def pub(topic: bytes, body: bytes) -> bytes:
    return b"PUB %b\n%b%b" % (topic, pack_size(len(body)), body)


def mpub(topic: bytes, bodies: Sequence[bytes]) -> bytes:
    sizes = list(map(len, bodies))
    total = 4 + 4 * len(sizes) + sum(sizes)
    parts = [b"MPUB %b\n%b%b" % (topic, pack_size(total), pack_size(len(sizes)))]
    parts *= 1 + 2 * len(sizes)
    parts[1::2], parts[2::2] = map(pack_size, sizes), bodies
    return b"".join(parts)


def confirm(sock: socket.socket, count: int = 1) -> None:
    replies = sock.recv(len(OK) * count, socket.MSG_WAITALL)
    if replies != OK * count:
        raise ConnectionError(f"nsqd answered {replies[:80]!r}")


def publish(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic.encode(), job.bodies()
    meter.start()
    sock = connect(job.addresses[0])
    for body in bodies:
        sock.sendall(pub(topic, body))
        sock.recv(len(OK))
    meter.stop()


def publish_lists(job: Job, meter: Meter) -> None:
    topic, lists = job.topic.encode(), job.lists()
    meter.start()
    sock = connect(job.addresses[0])
    for bodies in lists:
        sock.sendall(mpub(topic, bodies))
        sock.recv(len(OK))
    meter.stop()


def delayed_lists(job: Job, meter: Meter) -> None:
    line, lists = f"DPUB {job.topic} {DELAY * 1000}\n".encode(), job.lists()
    meter.start()
    sock = connect(job.addresses[0])
    for bodies in lists:
        sock.sendall(b"".join([line + pack_size(len(body)) + body for body in bodies]))
        confirm(sock, len(bodies))
    meter.stop()


def one_into_spool(job: Job, meter: Meter) -> None:
    """The quickest insert that SQLite can sync. The messages are published afterwards."""
    import sqlite3

    with tempfile.TemporaryDirectory() as folder:
        database = sqlite3.connect(f"{folder}/plain.db", isolation_level=None)
        database.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t(b)"
        )
        meter.start()
        for body in job.bodies():
            database.execute("INSERT INTO t VALUES (?)", (body,))
        meter.pause()
    sock = connect(job.addresses[0])
    sock.sendall(mpub(job.topic.encode(), list(job.bodies())))
    confirm(sock)
    meter.report()


def request(job: Job, meter: Meter) -> None:
    """The least that a request and its reply need: two confirmed publishes."""
    topics, bodies = (job.topic.encode(), b"replies"), job.bodies()
    meter.start()
    sock = connect(job.addresses[0])
    for body in bodies:
        for topic in topics:
            sock.sendall(pub(topic, body))
            sock.recv(len(OK))
    meter.stop()


def consume(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    readers = [Reader(job, address) for address in job.addresses]
    while len(readers) == 1:
        readers[0].read(handle)
    selector = selectors.DefaultSelector()
    for reader in readers:
        selector.register(reader.sock, selectors.EVENT_READ, reader)
    while True:
        for key, _ in selector.select():
            key.data.read(handle)


class Reader:
    """One subscribed connection."""

    def __init__(self, job: Job, address: str) -> None:
        features, ready = job.features, MAX_IN_FLIGHT
        if job.live and job.overlapping:  # RDY 1 would fall behind, at a round trip per message.
            features["output_buffer_size"] = -1
        elif job.live:
            ready = 1
        self.sock = connect(address)
        self._identify(features)
        if job.transport == "tls":
            context = ssl.create_default_context(cafile=job.ca_file)
            self.sock = context.wrap_socket(self.sock, server_hostname=host_and_port(address)[0])
        self._encode, self._decode = _codec(job.transport)
        self._buffer = mmap.mmap(-1, BUFFER_SIZE)  # Unlike a bytearray's, its slices are bytes.
        self._length = 0
        self.sock.sendall(self._encode(f"SUB {job.topic} {CHANNEL}\nRDY {ready}\n".encode()))

    def _identify(self, features: dict[str, int]) -> None:
        fields = json.dumps({"feature_negotiation": True, **features}).encode()
        self.sock.sendall(b"IDENTIFY\n" + pack_size(len(fields)) + fields)
        size = int.from_bytes(self.sock.recv(4, socket.MSG_WAITALL), "big")
        self.sock.recv(size, socket.MSG_WAITALL)

    def read(self, handle: Handler) -> None:
        """Read once, handle every whole message, and finish them all in one write."""
        buffer, ids = self._buffer, []
        start, length = 0, self._length + self._receive()
        while start + 8 <= length:
            size, kind = unpack_header(buffer, start)
            end = start + 4 + size
            if end > length:
                break
            if kind == MESSAGE_FRAME:
                ids.append(buffer[start + ID_OFFSET : start + BODY_OFFSET])
                handle(buffer[start + BODY_OFFSET : end])
            start = end
        self._length = length - start
        if start:
            buffer.move(0, start, self._length)
        if ids:
            self.sock.sendall(self._encode(b"FIN %b\n" % b"\nFIN ".join(ids)))

    def _receive(self) -> int:
        """Add one read to the buffer, and return by how much that has grown."""
        free = memoryview(self._buffer)[self._length :]
        received = self.sock.recv_into(free, READ_SIZE)
        if not received:
            raise ConnectionError("nsqd closed the connection")
        if self._decode is None:
            return received
        data = self._decode(bytes(free[:received]))
        free[: len(data)] = data
        return len(data)


def _codec(transport: str) -> tuple[Transform, Transform | None]:
    if transport == "snappy":
        import snappy  # The harness imports this module too, and may not have it.

        return snappy.StreamCompressor().compress, snappy.StreamDecompressor().decompress
    if transport == "deflate":
        deflater = zlib.compressobj(1, wbits=-15)
        return (
            lambda data: deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH),
            zlib.decompressobj(wbits=-15).decompress,
        )
    return bytes, None
