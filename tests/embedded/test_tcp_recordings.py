"""Replays the client's side of each recording, and expects the server's side in return."""

import json
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.embedded.harness import BACKENDS, Harness
from tests.embedded.peer import codec

FOLDER = Path(__file__).parent.parent / "recordings"
RECORDINGS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(FOLDER.glob("*.json"))
    if path.stem != "http"
}
# The real nsqd takes up to 5 s to notice the timers of a new channel.
SLOW_ON_REAL = {"dpub", "req", "timeout_and_touch"}


class Replay:
    def __init__(self, harness, recording):
        flags = list(recording["nsqd_flags"])
        if recording.get("needs") == "tls":
            flags += harness.tls_flags()
        if recording.get("needs") == "auth":
            flags.append(harness.auth_server(recording["auth_server"]).flag)
        self.harness = harness
        self.nsqd = harness.nsqd(*flags)
        self.peer = None
        self.live = {}  # The live id and timestamp for each recorded id.

    def run(self, steps):
        for number, step in enumerate(steps):
            if "send" in step:
                self.send(b64decode(step["send"]))
            elif "recv" in step:
                for frame in step["frames"]:
                    self.expect(frame)
            elif "wait_ms" in step:
                assert self.peer.is_silent(step["wait_ms"] / 1000), f"step {number}"
            else:
                assert self.peer.is_closed(), f"step {number}"
                self.peer = None

    def send(self, recorded):
        """Send the very bytes recorded, up to the first that name a message."""
        if self.peer is None:
            self.peer = self.harness.connect(self.nsqd, magic=b"")
            self.decompress, self.diverged = bytes, False
        try:
            plain = self.decompress(recorded).decode("latin-1")
        except OSError:  # Damaged on purpose.
            self.peer.socket.sendall(recorded)
            return
        self.diverged |= self.with_live_ids(plain) != plain
        if self.diverged:
            self.peer.send(self.with_live_ids(plain).encode("latin-1"))
        else:
            self.peer.socket.sendall(recorded)

    def expect(self, frame):
        frame_type, content = self.peer.frame()
        assert frame_type == frame["type"], content
        if "text" in frame:
            assert content == self.with_live_ids(frame["text"])
            for name in ("snappy", "deflate"):
                if f'"{name}":true' in content:
                    self.peer.start_codec(name)
                    _, self.decompress = codec(name)
        else:
            assert content.body == b64decode(frame["body_b64"])
            assert content.attempts == frame["attempts"]
            identity = content.id, content.timestamp
            assert self.live.setdefault(frame["id"], identity) == identity

    def with_live_ids(self, text):
        for recorded_id, (live_id, _) in self.live.items():
            text = text.replace(recorded_id, live_id)
        return text


def replay(backend, recording):
    with Harness(backend) as harness:
        Replay(harness, recording).run(recording["steps"])


def waiting(name):
    return sum(step.get("wait_ms", 0) for step in RECORDINGS[name]["steps"])


@pytest.mark.parametrize("server", BACKENDS)
def test_every_recording(server):
    """They mostly wait, so they run side by side, the longest first."""
    names = sorted(RECORDINGS, key=waiting, reverse=True)
    with ThreadPoolExecutor(6) as pool:
        outcomes = {
            name: pool.submit(replay, server, RECORDINGS[name])
            for name in names
            if server == "embedded" or name not in SLOW_ON_REAL
        }
    assert outcomes
    assert {name: each.exception() for name, each in outcomes.items() if each.exception()} == {}


def test_the_replay_notices_a_server_that_behaves_differently():
    with pytest.raises(AssertionError):
        replay("embedded", RECORDINGS["pub_errors"] | {"nsqd_flags": []})
