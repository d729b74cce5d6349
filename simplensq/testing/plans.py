"""The ports, folder and command line of each server: the same for every backend."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from simplensq.testing import ports
from simplensq.testing.ports import HOST

COMPOSE_FILE = "docker-compose.yml"


@dataclass(frozen=True)
class Order:
    """What a cluster asks of its backend. TLS and AUTH come as flags."""

    nsqds: int
    lookupds: int
    nsqd_flags: list[str]
    lookupd_flags: list[str]
    compose_file: Path


@dataclass(frozen=True)
class Plan:
    """How to run one server."""

    program: str
    folder: Path
    tcp_port: int
    http_port: int
    flags: list[str]


def draw(order: Order, root: Path, cleanup: ExitStack) -> list[Plan]:
    """Give each server its ports, held until ``cleanup``, and a folder under ``root``."""
    plans = []
    registries = []
    for index in range(order.lookupds):
        tcp, http = ports.reserve(2, cleanup)
        folder = root / f"nsqlookupd{index}"
        plans.append(_plan("nsqlookupd", folder, tcp, http, order.lookupd_flags))
        registries.append(f"--lookupd-tcp-address={HOST}:{tcp}")
    for index in range(order.nsqds):
        tcp, http, https = ports.reserve(3, cleanup)
        folder = root / f"nsqd{index}"
        flags = [f"--https-address={HOST}:{https}", f"--data-path={folder}", *registries]
        plans.append(_plan("nsqd", folder, tcp, http, flags + order.nsqd_flags))
    return plans


def check_flags(name: str, flags: Iterable[str]) -> list[str]:
    """Return the user's ``flags`` if each has the one form that every backend reads."""
    if isinstance(flags, str | bytes) or not isinstance(flags, Iterable):
        raise TypeError(f"{name} must be a sequence of flags, not {type(flags).__name__}")
    checked = list(flags)
    for flag in checked:
        if not (isinstance(flag, str) and re.match(r"--[\w-]+=", flag)):
            raise ValueError(f"each of {name} must look like '--name=value', not {flag!r}")
    return checked


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """Return the value that a server takes for ``--name``: the last one given."""
    values = [flag.partition("=")[2] for flag in flags if flag.startswith(f"--{name}=")]
    return values[-1] if values else None


def _plan(program: str, folder: Path, tcp_port: int, http_port: int, flags: list[str]) -> Plan:
    folder.mkdir()
    addresses = [
        f"--tcp-address={HOST}:{tcp_port}",
        f"--http-address={HOST}:{http_port}",
        f"--broadcast-address={HOST}",
    ]
    return Plan(program, folder, tcp_port, http_port, addresses + flags)
