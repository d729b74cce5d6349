"""Every Python sample in the README and the manual runs."""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from simplensq.testing import Cluster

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
        is_test = sample.lstrip().startswith("def test")
        source = sample if is_test else IDLE_TIMEOUT * ("Bus(" not in sample) + PRELUDE + sample
        source = source.replace("localhost:4161", cluster.lookupds[0].http_address)
        source = source.replace("localhost:4150", cluster.nsqds[0].tcp_address)
        (tmp_path / "sample.py").write_text(source, encoding="utf-8")
        command = [sys.executable, *(["-m", "pytest"] if is_test else ["-W", "error"]), "sample.py"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout + run.stderr
