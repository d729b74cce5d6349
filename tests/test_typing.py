"""The examples and the manual's samples pass a strict type check, and get precise types."""

import subprocess
import sys

import pytest

from tests.test_docs import DJANGO, ROOT, samples

# Under --strict, an "ignore" that is not needed is an error too.
SCRIPT = """
from typing_extensions import assert_type
from simplensq import Client
from simplensq.testing import Cluster

for message_id, body in Client().subscribe("t", "c"):
    assert_type(message_id, str)
    assert_type(body, bytes)
assert_type(Client.from_env(timeout=1), Client)
assert_type(Cluster().client(timeout=1), Client)
Client.from_env(timeot=1)  # type: ignore[call-arg]
Client.from_env(timeout="1")  # type: ignore[arg-type]
Cluster().client(timeot=1)  # type: ignore[call-arg]
"""
# The names that the manual takes for granted.
PRELUDE = """\
import simplensq
nsq = simplensq.Client()
def handle(work: object) -> None: ...
"""
# Django has no types, and the recipe's models are those of the reader's own project.
DJANGO_PRELUDE = '# mypy: disable-error-code="import-untyped,import-not-found"\n'


def test_programs_pass_a_strict_check_and_a_misspelt_option_does_not(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    for sample in samples():
        file = tmp_path / f"{sample.id.replace('-', '_')}.py"
        (source,) = sample.values
        prelude = DJANGO_PRELUDE if source == DJANGO else PRELUDE
        file.write_text(prelude + source, encoding="utf-8")
    examples = [path for path in ROOT.glob("examples/*.py") if not path.name.startswith("test_")]
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path, *examples]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
