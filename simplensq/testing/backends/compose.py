"""The services of a Compose file.

Compose makes the containers. Their commands and published ports then tell which are NSQ
servers and where they listen, so this module never has to parse the file.
"""

from __future__ import annotations

import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import ClassVar

import docker
from docker.models.containers import Container

from simplensq.testing import plans
from simplensq.testing.backends.containers import IMAGE, Contained, engine, reporting
from simplensq.testing.backends.server import Server
from simplensq.testing.errors import BackendUnavailable, ClusterError

_DEFAULT_PORTS = {
    "nsqd": {"tcp-address": "4150", "http-address": "4151"},
    "nsqlookupd": {"tcp-address": "4160", "http-address": "4161"},
}


def check() -> None:
    with engine() as client, reporting("list its images"):
        has_image = bool(client.images.list(IMAGE))
        _Project(Path(plans.COMPOSE_FILE).absolute(), client)
    if not has_image:
        raise BackendUnavailable(f"the Docker engine does not have {IMAGE}")


def servers(order: plans.Order, folder: Path, cleanup: ExitStack) -> list[Server]:
    if order.nsqd_flags or order.lookupd_flags:
        raise BackendUnavailable(
            f"the compose backend runs {order.compose_file} as it is written, and cannot add "
            "TLS, AUTH or flags; edit the file or use another backend"
        )
    client = cleanup.enter_context(engine())
    project = _Project(order.compose_file, client)
    found = project.containers()
    borrowed = list(filter(_is_up, found))
    containers = found
    if project.services() - set(map(_service, borrowed)):
        cleanup.callback(project.restore, found)
        project.run("up", "--detach", "--no-recreate")
        containers = project.containers()

    chosen: list[Server] = []
    for program, count in (("nsqd", order.nsqds), ("nsqlookupd", order.lookupds)):
        offered = [container for container in containers if _program(container) == program]
        if len(offered) < count:
            raise BackendUnavailable(
                f"{order.compose_file} runs {len(offered)} {program}, not {count}; "
                "edit the file or use another backend"
            )
        chosen += [_Service(each, client, folder, each in borrowed) for each in offered[:count]]
        # Lookups should not lead to a node that the test cannot see.
        for surplus in set(offered[count:]) - set(borrowed):
            with reporting(f"stop {surplus.name}"):
                surplus.stop()
    return chosen


class _Project:
    """The Compose tool, pointed at one file."""

    _services: ClassVar[dict[tuple[Path, bytes], set[str]]] = {}  # Each run of the tool is slow.

    def __init__(self, file: Path, client: docker.DockerClient) -> None:
        if not file.is_file():
            raise BackendUnavailable(f"there is no {file}; give the path as compose_file")
        self._command = [*_find_tool(), "--file", str(file)]
        self._client = client
        self._version = (file, file.read_bytes())

    def run(self, *arguments: str) -> str:
        command = [*self._command, *arguments]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode != 0:
            raise ClusterError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        return result.stdout

    def services(self) -> set[str]:
        if self._version not in self._services:
            self._services[self._version] = set(self.run("config", "--services").split())
        return self._services[self._version]

    def containers(self) -> list[Container]:
        """Return the containers as they are now, in the order of their services' names."""
        ids = self.run("ps", "--all", "--quiet").split()
        with reporting("inspect the services"):
            return sorted(map(self._client.containers.get, ids), key=_service)

    def restore(self, found: list[Container]) -> None:
        """Remove the containers that were not ``found``, and stop those that were not up."""
        if not found:
            self.run("down")
            return
        was_up = {container: _is_up(container) for container in found}
        with reporting("take the services down"):
            for container in self.containers():
                if container not in was_up:
                    container.remove(force=True)
                elif not was_up[container]:
                    container.stop()


class _Service(Contained):
    def __init__(
        self, container: Container, client: docker.DockerClient, folder: Path, borrowed: bool
    ) -> None:
        program = _program(container)
        flags = _flags(container)
        tcp, http = (
            _published(container, (plans.flag_value(flags, name) or default).rpartition(":")[2])
            for name, default in _DEFAULT_PORTS[program].items()
        )
        super().__init__(plans.Plan(program, folder, tcp, http, flags), client, str(container.name))
        self.borrowed = borrowed

    def discard(self) -> None:
        """Leave it for the project to take down, which it cannot do to a paused container."""
        self.thaw()


def _find_tool() -> list[str]:
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run(["docker", "compose", "version"], capture_output=True, check=True)
        return ["docker", "compose"]
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    raise BackendUnavailable("the compose backend needs 'docker compose' or 'docker-compose'")


def _service(container: Container) -> str:
    return str(container.labels["com.docker.compose.service"])


def _is_up(container: Container) -> bool:
    return container.status in ("running", "paused")


def _program(container: Container) -> str:
    return PurePosixPath(container.attrs["Path"]).name


def _flags(container: Container) -> list[str]:
    """Return its flags as ``--name=value``, where Go also takes ``-name`` and ``--name value``."""
    flags: list[str] = []
    for word in container.attrs["Args"]:
        if word.startswith("-"):
            flags.append("--" + word.lstrip("-"))
        elif flags:
            flags[-1] += f"={word}"
    return flags


def _published(container: Container, port: str) -> int:
    """Return the host's port for one of the container's."""
    settings = container.attrs["HostConfig"]
    mode, _, owner = settings["NetworkMode"].partition(":")
    if mode == "host":
        return int(port)
    if mode == "container" and container.client:
        settings = container.client.containers.get(owner).attrs["HostConfig"]
    for binding in (settings["PortBindings"] or {}).get(f"{port}/tcp") or ():
        if binding["HostPort"].isdigit() and int(binding["HostPort"]):
            return int(binding["HostPort"])
    raise BackendUnavailable(
        f"the service {_service(container)} must publish its port {port} on a fixed one, "
        f'as in "127.0.0.1:{port}:{port}"'
    )
