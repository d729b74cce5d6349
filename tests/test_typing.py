"""A user's programs pass a strict type check, and get precise types."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
import simplensq

for message_id, body in simplensq.Client().subscribe("t", "c"):
    reveal_type(message_id)
    reveal_type(body)
"""


def test_the_examples_type_check_and_the_pair_unpacks_precisely(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    examples = [path for path in ROOT.glob("examples/*.py") if not path.name.startswith("test_")]
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "script.py", *examples]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    revealed = [line.split('"')[1] for line in run.stdout.splitlines() if "Revealed" in line]
    assert [name.removeprefix("builtins.") for name in revealed] == ["str", "bytes"]
