"""The client beside NSQ's own programs, where those are installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import drain, numbered, stored

pytestmark = pytest.mark.skipif(
    not (shutil.which("to_nsq") and shutil.which("nsq_tail")), reason="needs NSQ's programs on PATH"
)


@pytest.mark.parametrize("compression", [None, "snappy", "deflate"])
@pytest.mark.parametrize("tls", [False, True])
def test_a_text_file_from_to_nsq_comes_out_of_the_loop(make_cluster, topic, tls, compression):
    cluster = make_cluster(nsqds=2, tls=tls)
    text = Path(os.__file__).read_bytes()
    nodes = [f"--nsqd-tcp-address={node.tcp_address}" for node in cluster.nsqds]
    subprocess.run(
        ["to_nsq", f"--topic={topic}", *nodes], input=text, capture_output=True, check=True
    )
    lines = [line for line in text.split(b"\n") if line]
    nsq = cluster.client(compression=compression)
    assert sorted(drain(nsq, topic)) == sorted(lines * 2)  # It copies to each node.


def test_what_is_published_round_robin_comes_out_of_nsq_tail(make_cluster, topic):
    cluster = make_cluster(nsqds=2)
    nsq = cluster.client()
    for body in numbered(100):
        nsq.publish(topic, body)
    assert [stored(node, topic) for node in cluster.nsqds] == [50, 50]
    lines = []
    for node in cluster.nsqds:
        command = [
            "nsq_tail",
            f"--topic={topic}",
            "-n=50",
            f"--nsqd-tcp-address={node.tcp_address}",
        ]
        lines += subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.split()
    assert sorted(lines) == sorted(numbered(100))
