"""A virtual environment for each contender, all made from one interpreter.

They are separate because pynsq and nsq-py both install a package named ``nsq``, and so that no
contender's start-up pays for another's dependencies. simplensq comes from the working tree.
"""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.errors import Unable

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"

BESIDE = "beside"
"""It stands for "simplensq" in the entries that run another checkout."""

_SNAPPY, _UVLOOP = "python-snappy==0.7.3", "uvloop==0.24.0"
PEERS = {
    "nsq-py": ["nsq-py==0.1.12", _SNAPPY],
    "asyncnsq": ["asyncnsq==2.0.1", _SNAPPY, _UVLOOP],
    "ansq": ["ansq==0.3.0", _SNAPPY, _UVLOOP],
    "pynsq": ["pynsq==0.9.1", _SNAPPY, _UVLOOP],
    "gnsq": ["gnsq==1.0.2", _SNAPPY],
}
_OLDEST_PYTHON = {"asyncnsq": (3, 12)}
_TOOLS = {"chart": ["matplotlib"]}

# No inherited Python settings, and one writable bytecode cache for every contender.
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
VARIABLES |= {"PYTHONPATH": str(ROOT), "PYTHONPYCACHEPREFIX": str(BUILD / "bytecode")}


class Environments:
    def __init__(self, python: str, beside: Path | None = None) -> None:
        self.beside = beside and _link_to(beside)
        """A folder with these benchmarks and another checkout's simplensq, to compare with."""
        self._checkouts = {"simplensq": ROOT} | ({BESIDE: beside} if beside else {})
        self._python = python
        self.version = subprocess.check_output([python, "-V"], text=True).split()[1]

    def python(self, name: str) -> str:
        """Return the interpreter for a library or tool, installing it the first time."""
        oldest = _OLDEST_PYTHON.get(name, (3, 10))
        if tuple(map(int, self.version.split(".")[:2])) < oldest:
            raise Unable("needs Python {}.{} or newer".format(*oldest))
        requirements = PEERS.get(name) or _TOOLS.get(name)
        if requirements is None:
            name = name if name in self._checkouts else "simplensq"
            requirements = _requirements_of(self._checkouts[name])
        folder = BUILD / self.version / name
        installed, wanted = folder / "requirements.txt", "\n".join(requirements)
        if not installed.exists() or installed.read_text() != wanted:
            self._create(folder, requirements)
            installed.write_text(wanted)
        return str(folder / "bin" / "python")

    def _create(self, folder: Path, requirements: list[str]) -> None:
        print(f"Installing {' '.join(requirements)}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        for command in (
            [self._python, "-m", "venv", folder],
            [
                folder / "bin" / "python",
                "-m",
                "pip",
                "install",
                "-q",
                "--no-compile",
                *requirements,
            ],
        ):
            if subprocess.run(command).returncode:
                raise Unable("could not be installed")


def _link_to(checkout: Path) -> Path:
    folder = BUILD / "beside"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    (folder / "simplensq").symlink_to(checkout.resolve() / "simplensq")
    return folder


def _requirements_of(checkout: Path) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(checkout / "setup.cfg")
    return [*setup["options"]["install_requires"].strip().splitlines(), "opentelemetry-sdk"]
