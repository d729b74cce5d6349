"""Compose projects that belong to one test or one xdist worker."""

import os
import re
import uuid
from pathlib import Path

from simplensq.testing import _ports as ports

_OUR_FILE = Path(__file__).parents[2] / "docker-compose.yml"
_PORTS = ("4150", "4151", "4250", "4251", "4160", "4161", "4171")


def project_folder(parent):
    """Make a folder whose name, and so the name of its project, no other worker has."""
    folder = parent / f"simplensq{uuid.uuid4().hex[:8]}{os.environ.get('PYTEST_XDIST_WORKER', '')}"
    folder.mkdir()
    return folder


def copy_our_file(destination, cleanup):
    """Write our Compose file with free ports in place of its own. Return the new port of each."""
    chosen = dict(zip(_PORTS, map(str, ports.reserve(len(_PORTS), cleanup)), strict=True))
    text = re.sub("|".join(_PORTS), lambda port: chosen[port[0]], _OUR_FILE.read_text())
    # Health checks every second cost a quarter of a core for each project.
    destination.write_text(text.replace("interval: 1s", "interval: 8s"))
    return chosen
