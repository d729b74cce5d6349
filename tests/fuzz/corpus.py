"""Inputs for each target: seeds, mostly from the real servers, and what the fuzzer has found."""

import json
import struct
from pathlib import Path

from tests.consumer.test_dead_letters import VERSION_1 as DEAD_LETTERS
from tests.embedded.peer import codec
from tests.embedded.test_http_recording import RECORDING
from tests.fuzz.targets import SPOOL
from tests.support.stubs import frame, listing
from tests.wire.recorded import CONNECTIONS

FOUND = Path(__file__).parent / "found"
MAX_LENGTH = 4096

_CONNECTIONS = [connection for each in CONNECTIONS.values() for connection in each]
_PLAIN = [each.received for each in _CONNECTIONS if not each.codec]
_GREETINGS = [each.received for each in _CONNECTIONS if each.opens_with_identify]
_TLS_OFFER = frame(b'{"tls_v1":true}') + b"\x16\x03\x03\x00\x04\x02\x00\x00\x00"
_USED_SPOOL_BYTES = [offset for offset, byte in enumerate(SPOOL) if byte]
_OK = frame(b"OK")
_BODIES = [
    *(exchange["body"].encode() for exchange in RECORDING["exchanges"]),
    json.dumps({"status_code": 200, "status_txt": "OK", "data": listing("::1:4150")}).encode(),
]
_LISTING = json.dumps(listing("127.0.0.1:4150")).encode()


def _streams(streams):
    """Each is read whole, and seven bytes at a time."""
    return [size + stream for stream in streams for size in (b"\0", b"\7")]


def _compressed(name):
    return _streams(codec(name)[0](stream) for stream in _PLAIN)


_SEEDS = {
    "frames": _streams(_PLAIN),
    "snappy": _compressed("snappy"),
    "deflate": _compressed("deflate"),
    "greeting": _streams([*_GREETINGS, _TLS_OFFER]),
    "subscribed": _streams(stream.replace(_OK, b"") for stream in _PLAIN),
    "http_body": _BODIES,
    "http_response": [
        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_LISTING), _LISTING),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
        % (len(_LISTING), _LISTING),
        b'HTTP/1.0 404 X\r\nSet-Cookie: a=b; Max-Age=1\r\n\r\n{"message":"TOPIC_NOT_FOUND"}',
        b"HTTP/1.1 301 Moved\r\nLocation: /a\r\nContent-Type: text/html; charset=x\r\n\r\n<html>",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 503 X\r\nRetry-After: 1\r\n\r\n",
    ],
    "address": [
        b"localhost",
        b" 127.0.0.1:4150 , tcp://nsqd.example:4150/",
        b"[fe80::1%eth0]:4150",
        b"::1",
        b"http://user:p%40ss@[::1]:4161/nsq/lookup",
        b"HTTPS://lookupd.example/",
        "bücher.example:1".encode(),
    ],
    # The first seed leaves the file whole. The others each change one of its bytes that are in use.
    "spool": [b"", *(struct.pack(">HB", at, SPOOL[at] ^ 64) for at in _USED_SPOOL_BYTES[::40])],
    "dead_letter": DEAD_LETTERS,
    "bus_envelope": [
        b'{"version":1,"id":"7","reply_to":"r#ephemeral","expires":1e9,"value":[1]}',
        b'{"version":2,"id":"7","reply_to":"r#ephemeral","expires":1,"value_base64":"WzFd"}',
        b'{"version":1,"id":"7","error":{"type":"KeyError","message":"tea"}}',
    ],
    "pattern": [b"a.*.c\na.b.c", b"a.>\nb\na.b.c", b"*\nt#ephemeral", b"t#ephemeral\n>\na..b"],
}


def seeds(target):
    return list(dict.fromkeys(seed[:MAX_LENGTH] for seed in _SEEDS[target]))


def findings(target):
    return [path.read_bytes() for path in sorted(FOUND.glob(f"{target}-*"))]
