"""The recordings of nsqd 1.3.0, one connection at a time."""

from base64 import b64decode
from dataclasses import dataclass, field

from simplensq._wire import frames
from tests.embedded.test_tcp_recordings import RECORDINGS


@dataclass
class Connection:
    sends: list = field(default_factory=list)
    received: bytes = b""
    frames: list = field(default_factory=list)

    @property
    def opens_with_identify(self):
        return b"".join(self.sends).startswith(b"  V2IDENTIFY\n")

    @property
    def codec(self):
        offer = self.frames[0].get("text", "")
        return next((name for name in ("snappy", "deflate") if f'"{name}":true' in offer), None)

    @property
    def replies(self):
        texts = (frame for frame in self.frames if "text" in frame)
        return [frames.Reply(f["type"] == frames.ERROR, f["text"].encode()) for f in texts]

    @property
    def messages(self):
        return [
            (f["timestamp"], f["attempts"], f["id"].encode(), b64decode(f["body_b64"]))
            for f in self.frames
            if f["type"] == frames.MESSAGE
        ]


def _connections(steps):
    connections = [Connection()]
    for step in steps:
        if "send" in step:
            connections[-1].sends.append(b64decode(step["send"]))
        elif "recv" in step:
            connections[-1].received += b64decode(step["recv"])
            connections[-1].frames += step["frames"]
        elif "closed" in step:
            connections.append(Connection())
    return [connection for connection in connections if connection.sends]


CONNECTIONS = {name: _connections(recording["steps"]) for name, recording in RECORDINGS.items()}
