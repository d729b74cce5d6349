"""However a program ends, its cluster leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import eventually

PRELUDE = """
import os, signal, sys
from simplensq.admin import NsqdAdmin
from simplensq.testing import Cluster
backend = sys.argv[1]
"""

PROGRAMS = {
    "forgotten close": """
cluster = Cluster(backend=backend, nsqds=2, auth="secret")
cluster.nsqds[0].freeze()
cluster.nsqds[1].stop()
""",
    "failed start": """
from simplensq.testing import ClusterError
try:
    Cluster(backend=backend, nsqd_flags=["--no-such-flag=1"])
except ClusterError:
    assert not os.listdir(os.environ["TMPDIR"])
else:
    sys.exit("the start did not fail")
""",
    "Ctrl-C during the start": """
signal.signal(signal.SIGINT, signal.default_int_handler)
NsqdAdmin.ping = lambda self: signal.raise_signal(signal.SIGINT)
try:
    Cluster(backend=backend, nsqds=3)
except KeyboardInterrupt:
    assert not os.listdir(os.environ["TMPDIR"])
else:
    sys.exit("the start was not interrupted")
""",
    "exit of a forked child": """
with Cluster(backend=backend) as cluster:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    cluster.nsqds[0].admin.ping()
    assert os.listdir(os.environ["TMPDIR"])
""",
}


def commands(backend):
    """Return the command lines of all processes, or of all containers."""
    lister = ["ps", "-A", "-ww", "-o", "args"]
    if backend == "docker":
        lister = ["docker", "ps", "--all", "--no-trunc", "--format={{.Command}}"]
    if not shutil.which(lister[0]):
        pytest.skip(f"needs {lister[0]}")
    return subprocess.run(lister, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_nothing_is_left_after(program, backend, tmp_path):
    if backend == "compose":
        pytest.skip("services that already run are left running")
    if "fork" in program and not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + program, backend],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.iterdir())
    assert f"--data-path={tmp_path}" not in commands(backend)


def test_nothing_is_left_after_sigterm_even_if_a_forked_child_lives_on(backend, tmp_path):
    if backend in ("compose", "embedded") or not hasattr(os, "fork"):
        pytest.skip("it needs fork, and servers that could outlive the program")
    program = """
cluster = Cluster(backend=backend, nsqds=2)
cluster.nsqds[0].freeze()
if os.fork() == 0:
    os._exit(len(sys.stdin.read()))
signal.raise_signal(signal.SIGTERM)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + program, backend]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        assert process.wait(60) == -signal.SIGTERM
        eventually(lambda: not list(tmp_path.iterdir()), timeout=30)
        eventually(lambda: f"--data-path={tmp_path}" not in commands(backend))
