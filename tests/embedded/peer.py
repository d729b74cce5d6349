"""A bare NSQ client for these tests. It shares no code with the package."""

import contextlib
import http.client
import json
import socket
import struct
import zlib
from typing import NamedTuple

import snappy

TIMEOUT = 8


class Message(NamedTuple):
    timestamp: int
    attempts: int
    id: str
    body: bytes


def sized(data):
    return struct.pack(">i", len(data)) + data


def codec(name):
    """Return a function that compresses a stream, and one that decompresses another."""
    if name == "snappy":
        return snappy.StreamCompressor().add_chunk, snappy.StreamDecompressor().decompress
    deflater = zlib.compressobj(wbits=-15)
    return (
        lambda data: deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH),
        zlib.decompressobj(wbits=-15).decompress,
    )


class Peer:
    def __init__(self, address):
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._compress = self._decompress = bytes
        self._buffer = bytearray()

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(self._compress(data))

    def command(self, line, body=None):
        self.send(f"{line}\n".encode() + (b"" if body is None else sized(body)))

    def ask(self, line, body=None):
        self.command(line, body)
        return self.receive()

    def publish(self, topic, bodies):
        batch = struct.pack(">i", len(bodies)) + b"".join(map(sized, bodies))
        assert self.ask(f"MPUB {topic}", batch) == "OK"

    def identify(self, tls=None, **fields):
        fields |= {"feature_negotiation": True, "tls_v1": tls is not None}
        terms = json.loads(self.ask("IDENTIFY", json.dumps(fields).encode()))
        if terms["tls_v1"]:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
            assert self.receive() == "OK"
        for name in filter(terms.get, ["snappy", "deflate"]):
            self.start_codec(name)
            assert self.receive() == "OK"

    def start_codec(self, name):
        self._compress, self._decompress = codec(name)
        self._buffer = bytearray(self._decompress(bytes(self._buffer)))

    def read_sized(self):
        return self.read(*struct.unpack(">i", self.read(4)))

    def frame(self):
        """Return the next frame's type, and its text or ``Message``."""
        frame = self.read_sized()
        if (frame_type := int.from_bytes(frame[:4], "big")) != 2:
            return frame_type, frame[4:].decode()
        timestamp, attempts, message_id = struct.unpack_from(">qH16s", frame, 4)
        return frame_type, Message(timestamp, attempts, message_id.decode(), frame[30:])

    def receive(self):
        return self.frame()[1]

    def is_silent(self, seconds):
        self.socket.settimeout(seconds)
        try:
            while not self._buffer:
                self._fill()
        except TimeoutError:
            return True
        finally:
            self.socket.settimeout(TIMEOUT)
        return False

    def is_closed(self):
        """Wait for the end of the connection, and tell whether it came with no more data."""
        with contextlib.suppress(EOFError, ConnectionResetError):
            while not self._buffer:
                self._fill()
        return not self._buffer

    def read(self, size):
        while len(self._buffer) < size:
            self._fill()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _fill(self):
        if not (data := self.socket.recv(65536)):
            raise EOFError
        self._buffer += self._decompress(data)


def request(server, method, path, body=None):
    """Return the status, headers and text of the answer."""
    connection = http.client.HTTPConnection(server.http_address, timeout=TIMEOUT)
    with contextlib.closing(connection):
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def get(server, path):
    status, _, text = request(server, "GET", path)
    assert status == 200, text
    return json.loads(text)


def post(server, path, body=None):
    status, _, text = request(server, "POST", path, body)
    assert status == 200, text


def topic_stats(nsqd):
    return {topic["topic_name"]: topic for topic in get(nsqd, "/stats?format=json")["topics"]}


def channel_stats(nsqd, name="c"):
    channels = [channel for topic in topic_stats(nsqd).values() for channel in topic["channels"]]
    [found] = [channel for channel in channels if channel["channel_name"] == name]
    return found
