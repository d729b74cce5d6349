"""What a cluster asks of its backend, and the ports, folder and flags of each server."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from simplensq._net import addresses
from simplensq.testing import _ports as ports
from simplensq.testing._ports import HOST


@dataclass(frozen=True)
class ClusterSpec:
    """The servers that a cluster needs. TLS and AUTH are among the flags."""

    nsqds: int
    lookupds: int
    nsqd_flags: list[str]
    lookupd_flags: list[str]
    compose_files: list[Path]
    lookupd_is_optional: bool
    """Whether a Compose file with no nsqlookupd is accepted."""


@dataclass(frozen=True)
class ServerSpec:
    """How one server runs. The ports are those that it listens on."""

    program: str
    folder: Path
    tcp_port: int
    http_port: int
    flags: list[str]


def server_specs(cluster: ClusterSpec, root: Path, cleanup: ExitStack) -> list[ServerSpec]:
    """Give each server a folder under ``root``, and ports that are reserved until ``cleanup``."""
    specs = []
    lookupd_addresses = []
    for index in range(cluster.lookupds):
        tcp, http = ports.reserve(2, cleanup)
        folder = root / f"nsqlookupd{index}"
        specs.append(_server_spec("nsqlookupd", folder, tcp, http, cluster.lookupd_flags))
        lookupd_addresses.append(f"--lookupd-tcp-address={HOST}:{tcp}")
    for index in range(cluster.nsqds):
        tcp, http, https = ports.reserve(3, cleanup)
        folder = root / f"nsqd{index}"
        flags = [f"--https-address={HOST}:{https}", f"--data-path={folder}", *lookupd_addresses]
        specs.append(_server_spec("nsqd", folder, tcp, http, flags + cluster.nsqd_flags))
    return specs


def packaged_compose_file() -> Path:
    """Return the Compose file that comes with simplensq. In a source tree, it is at the top."""
    here = Path(__file__).parent
    copy = here / "docker-compose.yml"
    return copy if copy.exists() else here.parent.parent / copy.name


def check_flags(name: str, flags: Iterable[str]) -> list[str]:
    """Return the user's ``flags`` if each is ``--name=value``, which every backend can read."""
    if isinstance(flags, str | bytes) or not isinstance(flags, Iterable):
        raise TypeError(f"{name} must be a sequence of flags, not {type(flags).__name__}")
    checked = list(flags)
    for flag in checked:
        if not (isinstance(flag, str) and re.match(r"--[\w-]+=", flag)):
            raise ValueError(f"each of {name} must look like '--name=value', not {flag!r}")
    return checked


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """Return the value of ``--name``. If it is given more than once, a server uses the last."""
    values = [flag.partition("=")[2] for flag in flags if flag.startswith(f"--{name}=")]
    return values[-1] if values else None


def advertising_problems(nsqds: Mapping[str, tuple[str, int]]) -> Iterator[str]:
    """Take the host and TCP port that each nsqd advertises, and yield why any is of no use."""
    owners: dict[tuple[str, int], str] = {}
    for name, (host, port) in nsqds.items():
        try:
            address = addresses.make(host.strip("[]"), port or addresses.NSQD_TCP_PORT)
        except ValueError:
            yield (
                f"{name} has --broadcast-address={host}, which no client can use; "
                "give a host name or an IP address, with no port"
            )
            continue
        if (owner := owners.setdefault(address, name)) != name:
            yield (
                f"{owner} and {name} both advertise {address}; "
                "give each a --broadcast-address of its own"
            )


def _server_spec(program: str, folder: Path, tcp: int, http: int, flags: list[str]) -> ServerSpec:
    folder.mkdir()
    own_flags = [
        f"--tcp-address={HOST}:{tcp}",
        f"--http-address={HOST}:{http}",
        f"--broadcast-address={HOST}",
    ]
    return ServerSpec(program, folder, tcp, http, own_flags + flags)
