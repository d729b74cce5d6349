"""The services of a Compose file.

Compose reads the file and makes the containers, so this module never parses YAML. It chooses the
containers that form the cluster, and afterwards puts the project back as it was.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import docker
from docker.models.containers import Container

from simplensq.testing import _leftovers as leftovers
from simplensq.testing._backends import PROGRAMS
from simplensq.testing._backends import compose_service as service
from simplensq.testing._backends.docker import IMAGE, check_image, docker_errors, engine
from simplensq.testing._backends.server import Server
from simplensq.testing._errors import BackendUnavailable, ClusterError
from simplensq.testing._specs import ClusterSpec, advertising_problems, packaged_compose_file

_STANDARD_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")


def check() -> None:
    with engine() as client:
        _find_tool(os.environ.get("PATH"))
        check_image(client)


def servers(cluster: ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]:
    """Return the servers that were asked for, each kind followed by the others that still run."""
    if cluster.nsqd_flags or cluster.lookupd_flags:
        raise BackendUnavailable(
            "the compose backend runs the Compose file as it is written, and cannot add "
            "TLS, AUTH or flags; edit the file or use another backend"
        )
    client = cleanup.enter_context(engine())
    project = _Project(cluster.compose_files)
    names = project.run("config", "--services").split()
    before = project.containers(client)
    borrowed = [each for each in _of_services(before, names) if _is_up(each)]
    were_up = {str(each.name): _is_up(each) for each in before}
    cleanup.callback(leftovers.if_killed(project.restore, were_up))
    containers = borrowed
    if down := set(names) - set(map(service.name, borrowed)):
        cleanup.callback(project.restore, were_up)
        project.create(down, stopped=down.intersection(map(service.name, before)))
        containers = _of_services(project.containers(client), names)

    def make_server(container: Container) -> service.Service:
        server = service.Service(container, client, folder)
        server.borrowed = container in borrowed
        server.is_new = container not in before and not container.attrs["Mounts"]
        # A container on the host's network has the same host name as the tests.
        hosts = {each.attrs["Config"]["Hostname"] for each in containers}
        server.project_hosts = frozenset(hosts - {socket.gethostname()})
        return server

    chosen: list[service.Service] = []
    unwanted, problems = [], []
    for program, count in (("nsqlookupd", cluster.lookupds), ("nsqd", cluster.nsqds)):
        offered = [each for each in containers if service.program(each) == program]
        if len(offered) < count and not (program == "nsqlookupd" and cluster.lookupd_is_optional):
            problems.append(
                f"{project} runs {len(offered)} {program}, not {count} (its services are: "
                f"{', '.join(sorted(names))}); add one with 'image: {IMAGE}' and "
                f"'command: /{program}', or set COMPOSE_PROFILES if it is in a profile"
            )
        needs_lookupd = bool(chosen)  # The lookupds come first.
        for server in map(make_server, offered[:count]):
            chosen.append(server)
            problems += server.problems(needs_lookupd)
        for container in offered[count:]:
            if container not in borrowed and not service.is_named_by(container, containers):
                unwanted.append(container)
            elif container.status not in ("paused", "restarting"):
                if not (found := list((server := make_server(container)).problems(False))):
                    chosen.append(server)
                elif needs_lookupd and service.may_register(container):
                    problems += found  # A server that is out of reach matters only to lookups.
    if any(server.spec.program == "nsqlookupd" for server in chosen):
        problems += advertising_problems(
            {f"the service {each.service}": each.advertised for each in chosen if each.advertised}
        )
    if problems:
        raise BackendUnavailable("\n".join(problems))

    # `up` is slow. If only NSQ servers that ran before are stopped, the nodes start them.
    if any(not (_is_up(each) or (_is_server(each) and each in before)) for each in containers):
        project.run("up", "--detach", "--no-recreate")
    for container in unwanted:
        # Otherwise nsqlookupd would send messages to a node that the test does not know.
        with docker_errors(f"stop {container.name}"):
            container.stop()
    return [*chosen]


class _Project:
    """The Compose tool, with the options that select one project."""

    def __init__(self, files: list[Path]) -> None:
        for file in files:
            if not file.is_file():
                raise BackendUnavailable(f"there is no Compose file {file}")
        self._folder = Path.cwd()  # A test may change it before the project is taken down.
        self._environment = dict(os.environ)
        self._tool = _find_tool(os.environ.get("PATH"))
        self._command = [*self._tool]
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

    def create(self, down: set[str], stopped: set[str]) -> None:
        """Give the services that are down containers that match the file, if possible unstarted."""
        mode = "--no-start"
        if _is_version_1(self._tool):  # It cannot join the network of a service that is stopped.
            owners = re.findall(r"network_mode: service:(\S+)", self.run("config"))
            mode = mode if down.isdisjoint(owners) else "--detach"
        if stopped:
            self.run("up", mode, "--no-deps", *sorted(stopped))
        if down - stopped:  # Naming a service would turn its profile on.
            self.run("up", mode, "--no-recreate")

    def containers(self, client: docker.DockerClient) -> list[Container]:
        """Return all the containers of the project, sorted by service name."""
        ids = self.run("ps", "--all", "--quiet").split()
        with docker_errors("inspect the services"):
            found = [client.containers.get(each) for each in ids]
        return sorted(found, key=lambda each: (service.name(each), each.name))

    def restore(self, were_up: dict[str, bool]) -> None:
        """Remove the containers that were not there, and leave running only those that were up."""
        if not were_up:
            self.run("down")
            return
        with engine() as client:
            for container in self.containers(client):
                with docker_errors(f"restore {container.name}"):
                    if container.status == "paused":
                        container.unpause()
                    if not were_up.get(str(container.name)):
                        container.stop()
                    elif not _is_up(container):
                        container.start()
                    if container.name not in were_up:
                        container.remove(force=True)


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
    if program := shutil.which("docker-compose", path=path):
        return (program,)
    raise BackendUnavailable("the compose backend needs 'docker compose' or 'docker-compose'")


@functools.cache
def _is_version_1(tool: tuple[str, ...]) -> bool:
    version = subprocess.run([*tool, "version", "--short"], capture_output=True).stdout
    return version.startswith(b"1.")


def _of_services(containers: list[Container], names: list[str]) -> list[Container]:
    """Leave out the containers of other services, and those made by ``docker compose run``."""
    return [
        each
        for each in containers
        if service.name(each) in names and each.labels.get("com.docker.compose.oneoff") != "True"
    ]


def _is_up(container: Container) -> bool:
    return container.status in ("running", "paused", "restarting")


def _is_server(container: Container) -> bool:
    return service.program(container) in PROGRAMS
