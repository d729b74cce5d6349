"""Every Python sample in the README and the manual runs."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import pytest

from simplensq.testing import Cluster
from simplensq.testing._ports import reserve
from tests.support import drain, eventually, needs_posix

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^\.\. code(?:-block)?:: python\n((?:\n|    .*\n)+)", re.MULTILINE)

# This ends the manual's endless loops. A bus must not get it, or its subscriptions would end too.
IDLE_TIMEOUT = """
import functools, simplensq
simplensq.Client.subscribe = functools.partialmethod(simplensq.Client.subscribe, idle_timeout=0.1)
"""
# The names that the manual takes for granted.
PRELUDE = """
import simplensq
nsq = simplensq.Client(lookupd="localhost:4161")
if __name__ == "__main__":  # Worker processes import this too.
    nsq.publish("orders", b"waiting")
handle = print
"""


def samples():
    for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]:
        for number, sample in enumerate(SAMPLE.findall(page.read_text(encoding="utf-8")), 1):
            yield pytest.param(textwrap.dedent(sample), id=f"{page.stem}-{number}")


@pytest.mark.parametrize("sample", list(samples()))
def test_sample(sample, tmp_path):
    with Cluster(tls="ssl" in sample) as cluster:
        if "ssl" in sample:
            shutil.copy(cluster.ca_file, tmp_path / "ca.pem")
            shutil.copy(cluster.client_cert_file, tmp_path / "client.pem")
            shutil.copy(cluster.client_key_file, tmp_path / "client.key")
        is_test = "def test" in sample
        source = sample if is_test else IDLE_TIMEOUT * ("Bus(" not in sample) + PRELUDE + sample
        source = source.replace("localhost:4161", cluster.lookupds[0].http_address)
        source = source.replace("localhost:4150", cluster.nsqds[0].tcp_address)
        (tmp_path / "sample.py").write_text(source, encoding="utf-8")
        command = [sys.executable, *(["-m", "pytest"] if is_test else ["-W", "error"]), "sample.py"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_posix("a server that forks")
@pytest.mark.parametrize("server", ["gunicorn", "uwsgi"])
def test_the_web_app_recipe_through_an_outage(server, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    if not (program := shutil.which(server, path=path)):
        pytest.skip(f"{server} is not installed")
    page = (ROOT / "docs" / "recipes.rst").read_text(encoding="utf-8")
    arguments = re.search(rf"\$ {server} (.*)", page)[1]

    def is_listening():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    def visit(names):
        for name in names:
            with urlopen(f"http://127.0.0.1:{port}/{name}", timeout=20) as response:
                assert response.status == 204

    with Cluster(lookupds=0) as cluster, ExitStack() as stack:
        (port,), (node,) = reserve(1, stack), cluster.nsqds
        (tmp_path / "app.py").write_text(textwrap.dedent(SAMPLE.search(page)[1]), encoding="utf-8")
        command = [program, *arguments.replace("8000", str(port)).split()]
        environment = os.environ | {"HOME": str(tmp_path), "NSQD_TCP_ADDRESSES": node.tcp_address}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment))
        stack.callback(process.send_signal, signal.SIGINT)
        eventually(is_listening, timeout=30)
        visit("abcdefgh")
        node.stop()
        visit("ij")
        node.start()
        bodies = drain(cluster.client(), "visits", limit=10)
    assert sorted(bodies) == [f"/{name}".encode() for name in "abcdefghij"]
