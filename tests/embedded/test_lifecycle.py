"""Flags, and start, stop, freeze and thaw."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from simplensq.testing.embedded import Nsqd, Nsqlookupd
from tests.embedded.harness import FREE_PORTS, Harness
from tests.embedded.peer import channel_stats, get, post, topic_stats
from tests.support import needs_posix


@pytest.mark.parametrize(
    "flag",
    [
        "--no-such-flag=1",
        "--max-msg=1",
        "--help",
        "--msg-timeout=5",
        "--max-msg-size=big",
        "--snappy=maybe",
        "--tls-required=maybe",
        "--tcp-address=127.0.0.1",
        "--node-id=1024",
    ],
)
def test_a_bad_flag_is_named(flag):
    with pytest.raises(ValueError, match=flag.partition("=")[0]):
        Nsqd([flag])


def test_tls_cannot_be_required_without_a_certificate():
    with pytest.raises(ValueError, match="--tls-cert"):
        Nsqd(["--tls-required=true"])


def test_flags_are_applied_or_knowingly_ignored(harness):
    nsqd = harness.nsqd(
        "--msg-timeout=1m30.5s", "--snappy=false", "--data-path=absent", "--verbose"
    )
    assert get(nsqd, "/config/msg_timeout") == 90_500_000_000
    assert get(nsqd, "/config/snappy") is False


def test_the_default_addresses_are_the_standard_ports_on_loopback():
    assert (Nsqd().tcp_address, Nsqd().http_address) == ("127.0.0.1:4150", "127.0.0.1:4151")
    assert Nsqlookupd().http_address == "127.0.0.1:4161"


def test_a_taken_port(harness):
    nsqd = Nsqd([*FREE_PORTS, f"--http-address={harness.nsqd().http_address}"])
    with pytest.raises(OSError, match="in use"):
        nsqd.start()
    nsqd.stop()


def test_a_restart_keeps_the_ports_and_the_durable_messages(harness):
    nsqd = harness.nsqd()
    addresses = nsqd.tcp_address, nsqd.http_address
    consumer = harness.consumer(nsqd, ready=1)
    harness.consumer(nsqd, channel="c#ephemeral")
    post(nsqd, "/pub?topic=t", b"in flight")
    post(nsqd, "/pub?topic=t&defer=60000", b"deferred")
    post(nsqd, "/pub?topic=e%23ephemeral", b"lost")
    assert consumer.receive().body == b"in flight"

    nsqd.stop()
    assert consumer.is_closed()
    with pytest.raises(ConnectionRefusedError):
        harness.connect(nsqd)
    nsqd.start()

    assert (nsqd.tcp_address, nsqd.http_address) == addresses
    assert {name: len(each["channels"]) for name, each in topic_stats(nsqd).items()} == {"t": 1}
    consumer = harness.consumer(nsqd, ready=2)
    messages = consumer.receive(), consumer.receive()
    assert {each.body: each.attempts for each in messages} == {b"in flight": 2, b"deferred": 1}
    assert channel_stats(nsqd)["depth"] == 0


def test_a_frozen_server_accepts_connections_and_answers_when_thawed(harness):
    nsqd = harness.nsqd()
    nsqd.freeze()
    peer = harness.connect(nsqd)
    peer.command("PUB t", b"x")
    assert peer.is_silent(0.1)
    nsqd.thaw()
    assert peer.receive() == "OK"


def test_a_frozen_server_stops_without_answering(harness):
    nsqd = harness.nsqd()
    peer = harness.connect(nsqd)
    assert peer.ask("PUB t", b"x") == "OK"
    nsqd.freeze()
    peer.command("PUB t", b"x")
    nsqd.stop()
    assert peer.is_closed()
    nsqd.start()
    assert harness.connect(nsqd).ask("PUB t", b"x") == "OK"


def test_every_method_may_be_repeated_in_any_state(harness):
    nsqd = harness.nsqd()
    for name in ["start", "thaw", "freeze", "thaw", "freeze", "stop", "freeze", "thaw", "start"]:
        getattr(nsqd, name)()
        getattr(nsqd, name)()
    assert harness.connect(nsqd).ask("PUB t", b"x") == "OK"


@needs_posix("/dev/fd")
def test_nothing_is_left_after_stop():
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/dev/fd"))
    with Harness() as harness:
        lookupd = harness.lookupd()
        nsqd = harness.nsqd(lookupd=lookupd)
        harness.consumer(nsqd)
        lookupd.freeze()
        harness.connect(nsqd).command("PUB waits_for_lookupd", b"x")
        for _ in range(20):
            harness.connect(nsqd)
        nsqd.stop()
    assert set(threading.enumerate()) <= threads
    assert set(os.listdir("/dev/fd")) <= descriptors


def test_descriptors_above_1024(harness):
    resource = pytest.importorskip("resource")
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1200:
        pytest.skip("too few descriptors are allowed")
    for _ in range(1030):
        harness.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    assert harness.connect(harness.nsqd(lookupd=harness.lookupd())).ask("PUB t", b"x") == "OK"


FORKING = """
import gc, os, sys
from tests.embedded.harness import Harness

with Harness() as harness:
    nsqd = harness.nsqd()
    peer = harness.consumer(nsqd)
    if os.fork() == 0:
        nsqd.freeze()
        nsqd.stop()
        harness.pop_all()
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    assert peer.ask("PUB t", b"x") == "OK"

    release, hold = os.pipe()
    if os.fork() == 0:  # This child keeps its copies of the sockets open.
        os.close(hold)
        os.read(release, 1)
        os._exit(0)
    nsqd.stop()
    assert peer.is_closed()
    nsqd.start()
    assert harness.connect(nsqd).ask("PUB t", b"x") == "OK"
    os.close(hold)
    os.wait()
"""


@needs_posix("fork")
def test_forked_children_do_not_disturb_the_server():
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", FORKING], cwd=root, check=True, timeout=30)
