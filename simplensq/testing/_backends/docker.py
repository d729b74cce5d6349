"""The official image, in one container for each server. The compose backend builds on this.

The containers share the host's network. So they take the same flags as the programs would,
listen only on loopback, reach the auth server there, and need no network of their own.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import docker
from docker.errors import DockerException, NotFound
from docker.models.containers import Container
from docker.types import Mount

from simplensq.testing import _leftovers as leftovers
from simplensq.testing import _specs as specs
from simplensq.testing._backends.server import TIMEOUT, Server
from simplensq.testing._errors import BackendUnavailable, ClusterError

IMAGE = "nsqio/nsq:v1.3.0"

# The docker package also calls a Unix socket "localhost", and a named pipe "localnpipe".
_LOCAL_HOSTS = ("localhost", "localnpipe", "::1")


def check() -> None:
    with engine() as client, docker_errors("describe itself"):
        info = client.info()
        check_image(client)
    is_in_a_vm = sys.platform != "linux" or info.get("OperatingSystem") == "Docker Desktop"
    # The engine's socket may have been forwarded, or mounted into a container.
    is_elsewhere = is_in_a_vm or info.get("Name") != socket.gethostname()
    if is_elsewhere or "name=rootless" in (info.get("SecurityOptions") or ()):
        raise BackendUnavailable("this Docker engine may not share this machine's network")


def check_image(client: docker.DockerClient) -> None:
    with docker_errors("list its images"):
        if not client.images.list(IMAGE):
            raise BackendUnavailable(f"the Docker engine does not have {IMAGE}")


def servers(cluster: specs.ClusterSpec, folder: Path, cleanup: ExitStack) -> list[Server]:
    client = cleanup.enter_context(engine())
    try:
        if not client.images.list(IMAGE):
            client.images.pull(IMAGE)
    except (DockerException, OSError) as error:
        raise BackendUnavailable(f"Docker lacks {IMAGE} and cannot pull it: {error}") from error
    return [
        _OwnContainer(spec, client, cleanup)
        for spec in specs.server_specs(cluster, folder, cleanup)
    ]


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    with closing(_connect()) as client:
        host = urlsplit(client.api.base_url).hostname or ""
        if host not in _LOCAL_HOSTS and not host.startswith("127."):
            raise BackendUnavailable(
                "the Docker engine is on another host, whose loopback ports cannot be reached; "
                "unset DOCKER_HOST, choose another Docker context, or use another backend"
            )
        yield client


def _connect() -> docker.DockerClient:
    with warnings.catch_warnings():
        # The docker package drops its socket unclosed when it cannot connect. Collect it
        # here, or the warning fails some later test in a suite that has warnings as errors.
        warnings.filterwarnings("ignore", "unclosed <socket", ResourceWarning)
        try:
            return docker.from_env(timeout=2 * TIMEOUT)
        except DockerException as error:
            reason = str(error)
        gc.collect()
    raise BackendUnavailable(
        f"no Docker engine answers ({reason}); start one or use another backend"
    )


@contextmanager
def docker_errors(task: str) -> Iterator[None]:
    """Turn the errors of the docker package into a ``ClusterError`` that names the task."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise ClusterError(f"Docker could not {task}: {error}") from error


class ContainerServer(Server):
    """A server in a container. Each step reads its state again, as others can change it."""

    def __init__(self, spec: specs.ServerSpec, client: docker.DockerClient, name: str) -> None:
        super().__init__(spec)
        self._client = client
        self._name = name

    def start(self) -> None:
        self.thaw()
        with self._container("start") as container:
            container.start()

    def stop(self) -> None:
        self.thaw()
        with self._container("stop") as container:
            container.stop(timeout=TIMEOUT)

    def kill(self) -> None:
        self.thaw()
        with self._container("kill") as container:
            container.kill()
            container.wait()

    def freeze(self) -> None:
        with self._container("pause") as container:
            container.pause()

    def thaw(self) -> None:
        with self._container("unpause") as container:
            if container.status == "paused":
                container.unpause()

    def has_exited(self) -> bool:
        with self._container("inspect") as container:
            return container.status in ("exited", "dead", "restarting")

    def log(self) -> str:
        with self._container("read the log of") as container:
            return container.logs().decode(errors="replace")

    @contextmanager
    def _container(self, verb: str) -> Iterator[Container]:
        with docker_errors(f"{verb} {self._name}"):
            yield self._client.containers.get(self._name)


class _OwnContainer(ContainerServer):
    def __init__(
        self, spec: specs.ServerSpec, client: docker.DockerClient, cleanup: ExitStack
    ) -> None:
        # The name is chosen first, so that the container can be removed even if create() fails.
        super().__init__(spec, client, f"simplensq-{spec.program}-{uuid.uuid4().hex[:12]}")
        self._created = False
        cleanup.callback(leftovers.if_killed(_remove, self._name))

    def start(self) -> None:
        if not self._created:
            with docker_errors(f"create {self._name}"):
                self._client.containers.create(
                    IMAGE,
                    [f"/{self.spec.program}", *self.spec.flags],
                    name=self._name,
                    labels=["simplensq.testing"],
                    mounts=self._mounts(),
                    network_mode="host",
                    # As root, it would write files that we could not delete.
                    user=f"{os.getuid()}:{os.getgid()}" if os.name == "posix" else None,
                )
            self._created = True
        super().start()

    def discard(self) -> None:
        _remove(self._name, self._client)

    def _mounts(self) -> list[Mount]:
        """Mount each absolute path in the flags at the same path inside the container."""
        paths = {flag.partition("=")[2] for flag in self.spec.flags}
        return [
            Mount(path, path, type="bind", read_only=os.path.isfile(path))
            for path in paths
            if os.path.isabs(path) and os.path.exists(path)
        ]


def _remove(name: str, client: docker.DockerClient | None = None) -> None:
    with docker_errors(f"remove {name}"), suppress(NotFound):
        (client or _connect()).api.remove_container(name, force=True, v=True)
