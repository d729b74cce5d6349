"""Scripted stand-ins for nsqd and nsqlookupd, for behaviour that the real ones cannot be given."""

import json
import struct

from tests.support.server import Server


def frame(payload, kind=0):
    return struct.pack(">ii", len(payload) + 4, kind) + payload


def message(number, body, attempts=1):
    return frame(struct.pack(">qH16s", 0, attempts, b"%016x" % number) + body, kind=2)


def hold_open(sock):
    while sock.recv(65536):
        pass


class FakeNsqd(Server):
    """Answers each command from `script`, which maps a verb to bytes or to a function of the line.

    A function may yield its answer in parts. `commands` lists the lines received.
    """

    def __init__(self, **script):
        ok = frame(b"OK")
        self._script = {
            "IDENTIFY": frame(b"{}"),
            "SUB": ok,
            "PUB": ok,
            "MPUB": ok,
            "CLS": frame(b"CLOSE_WAIT"),
            **script,
        }
        self.commands = []
        super().__init__(self._converse)

    def _converse(self, sock):
        with sock.makefile("rb") as stream:
            stream.read(4)
            while line := stream.readline().strip():
                verb = line.split()[0].decode("latin-1")
                if verb in ("IDENTIFY", "AUTH", "PUB", "MPUB", "DPUB"):
                    stream.read(int.from_bytes(stream.read(4), "big"))
                self.commands.append(line)
                reply = self._script.get(verb, b"")
                reply = reply(line) if callable(reply) else reply
                for part in [reply] if isinstance(reply, bytes) else reply:
                    sock.sendall(part)


class FakeLookupd(Server):
    """Gives every request the same answer. `requests` lists them whole."""

    def __init__(self, body, status=200):
        self.body, self.status = body, status
        self.requests = []
        super().__init__(self._answer)

    def _answer(self, sock):
        self.requests.append(sock.recv(65536))
        body = self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()
        sock.sendall(
            b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (self.status, len(body), body)
        )


def listing(*addresses):
    """What lookupd says when these "host:port" have the topic."""
    parts = (address.rpartition(":") for address in addresses)
    common = {"http_port": 1, "hostname": "h", "version": "1.3.0", "topics": [], "tombstones": []}
    producers = [{"broadcast_address": h, "tcp_port": int(p), **common} for h, _, p in parts]
    return {"channels": [], "producers": producers}
