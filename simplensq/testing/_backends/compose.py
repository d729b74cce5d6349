"""The services of a Compose file.

Compose reads the file and makes the containers, so this module never parses YAML. It chooses the
containers that form the cluster, and afterwards puts the project back as it was.
"""

from __future__ import annotations

import functools
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import docker
from docker.models.containers import Container

from simplensq.testing._backends import compose_service as service
from simplensq.testing._backends.docker import IMAGE, docker_errors, engine
from simplensq.testing._backends.server import Server
from simplensq.testing._errors import BackendUnavailable, ClusterError
from simplensq.testing._specs import ClusterSpec, packaged_compose_file

_STANDARD_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")


def check() -> None:
    with engine() as client, docker_errors("list its images"):
        has_image = bool(client.images.list(IMAGE))
    _find_tool(os.environ.get("PATH"))
    if not has_image:
        raise BackendUnavailable(f"the Docker engine does not have {IMAGE}")


def servers(cluster: ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]:
    """Return the servers that were asked for, each kind followed by the others that still run."""
    if cluster.nsqd_flags or cluster.lookupd_flags:
        raise BackendUnavailable(
            "the compose backend runs the Compose file as it is written, and cannot add "
            "TLS, AUTH or flags; edit the file or use another backend"
        )
    client = cleanup.enter_context(engine())
    project = _Project(cluster.compose_files, client)
    names = project.run("config", "--services").split()
    before = project.containers()
    containers = _of_services(before, names)
    borrowed = set(filter(_is_up, containers))
    # `up` is slow. If only NSQ servers are stopped, the nodes start those that are needed.
    present = {service.name(each) for each in containers if _is_up(each) or _is_server(each)}
    if set(names) - present:
        cleanup.callback(project.take_down, before)
        project.run("up", "--detach", "--no-recreate")
        containers = _of_services(project.containers(), names)
    else:
        cleanup.callback(_stop_again, containers)

    # A container on the host's network has the same host name as the tests.
    hosts = {each.attrs["Config"]["Hostname"] for each in containers} - {socket.gethostname()}

    def make_server(container: Container, needs_lookupd: bool = False) -> Server:
        server = service.Service(container, client, folder)
        server.check(needs_lookupd)
        server.borrowed = container in borrowed
        server.is_new = container not in before and not container.attrs["Mounts"]
        server.project_hosts = frozenset(hosts)
        return server

    result: list[Server] = []
    for program, count in (("nsqlookupd", cluster.lookupds), ("nsqd", cluster.nsqds)):
        offered = [each for each in containers if service.program(each) == program]
        if len(offered) < count and not (program == "nsqlookupd" and cluster.lookupd_is_optional):
            raise BackendUnavailable(
                f"{project} runs {len(offered)} {program}, not {count} (its services are: "
                f"{', '.join(sorted(names))}); add one with 'image: {IMAGE}' and "
                f"'command: /{program}', or set COMPOSE_PROFILES if it is in a profile"
            )
        needs_lookupd = bool(result)  # The lookupds come first.
        result += (make_server(container, needs_lookupd) for container in offered[:count])
        for container in offered[count:]:
            if container not in borrowed and not service.is_named_by(container, containers):
                # Otherwise nsqlookupd would send messages to a node that the test does not know.
                _stop(container)
            elif container.status == "running":
                try:
                    result.append(make_server(container))
                except BackendUnavailable:
                    # A server that the tests cannot reach matters only if lookups lead to it.
                    if needs_lookupd and service.may_register(container):
                        raise
    return result


class _Project:
    """The Compose tool, with the options that select one project."""

    def __init__(self, files: list[Path], client: docker.DockerClient) -> None:
        for file in files:
            if not file.is_file():
                raise BackendUnavailable(f"there is no Compose file {file}")
        self._client = client
        self._folder = Path.cwd()  # A test may change it before the project is taken down.
        self._environment = dict(os.environ)
        self._command = [*_find_tool(os.environ.get("PATH"))]
        if not files and not _compose_finds_a_file(self._folder):
            # By default it would be named "testing", like its folder, and so might the user's.
            self._command.append("--project-name=simplensq")
            files = [packaged_compose_file()]
        self._command += (f"--file={file}" for file in files)
        self._name = " with ".join(map(str, files)) or f"the Compose project of {self._folder}"

    def __str__(self) -> str:
        return self._name

    def run(self, *arguments: str) -> str:
        command = [*self._command, *arguments]
        result = subprocess.run(
            command,
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode != 0:
            raise ClusterError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        return result.stdout

    def containers(self) -> list[Container]:
        """Return all the containers of the project, sorted by service name."""
        ids = self.run("ps", "--all", "--quiet").split()
        with docker_errors("inspect the services"):
            found = [self._client.containers.get(each) for each in ids]
        return sorted(found, key=lambda each: (service.name(each), each.name))

    def take_down(self, before: list[Container]) -> None:
        """Remove the containers that were not there ``before``, and stop those that were not up."""
        if not before:
            self.run("down")
            return
        for container in set(self.containers()) - set(before):
            _stop(container)
            with docker_errors(f"remove {container.name}"):
                container.remove(force=True)
        _stop_again(before)


def _compose_finds_a_file(folder: Path) -> bool:
    """Tell whether Compose has a file to use when it is given none."""
    with suppress(OSError):
        lines = (folder / ".env").read_text("utf-8-sig", errors="replace").splitlines()
        if any(line.removeprefix("export ").lstrip().startswith("COMPOSE_FILE") for line in lines):
            return True
    paths = (each / name for each in (folder, *folder.parents) for name in _STANDARD_NAMES)
    return bool(os.environ.get("COMPOSE_FILE")) or any(map(os.path.isfile, paths))


@functools.cache
def _find_tool(path: str | None) -> tuple[str, ...]:
    if program := shutil.which("docker", path=path):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([program, "compose", "version"], capture_output=True, check=True)
            return "docker", "compose"
    if shutil.which("docker-compose", path=path):
        return ("docker-compose",)
    raise BackendUnavailable("the compose backend needs 'docker compose' or 'docker-compose'")


def _of_services(containers: list[Container], names: list[str]) -> list[Container]:
    """Leave out the containers of other services, and those made by ``docker compose run``."""
    return [
        each
        for each in containers
        if service.name(each) in names and each.labels.get("com.docker.compose.oneoff") != "True"
    ]


def _stop_again(before: list[Container]) -> None:
    """Stop the containers that were not up when they were inspected."""
    for container in before:
        if not _is_up(container):
            _stop(container)


def _stop(container: Container) -> None:
    with docker_errors(f"stop {container.name}"):
        container.stop()


def _is_up(container: Container) -> bool:
    return container.status in ("running", "paused", "restarting")


def _is_server(container: Container) -> bool:
    return service.program(container) in ("nsqd", "nsqlookupd")
