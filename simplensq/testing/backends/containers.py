"""What the docker and compose backends share: the engine, and the handling of one container."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

import docker
from docker.errors import DockerException
from docker.models.containers import Container

from simplensq.testing.backends.server import PATIENCE, Server
from simplensq.testing.errors import BackendUnavailable, ClusterError
from simplensq.testing.plans import Plan

IMAGE = "nsqio/nsq:v1.3.0"


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    with closing(_connect()) as client:
        yield client


def _connect() -> docker.DockerClient:
    with warnings.catch_warnings():
        # The docker package drops its socket unclosed when it cannot connect. Collect it
        # here, or the warning fails some later test in a suite that has warnings as errors.
        warnings.filterwarnings("ignore", "unclosed <socket", ResourceWarning)
        try:
            return docker.from_env(timeout=2 * PATIENCE)
        except DockerException as error:
            reason = str(error)
        gc.collect()
    raise BackendUnavailable(
        f"no Docker engine answers ({reason}); start one or use another backend"
    )


@contextmanager
def reporting(task: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise ClusterError(f"Docker could not {task}: {error}") from error


class Contained(Server):
    """A server in a container. Each step asks for its state, which others can change too."""

    def __init__(self, plan: Plan, client: docker.DockerClient, name: str) -> None:
        super().__init__(plan)
        self._client = client
        self._name = name

    def start(self) -> None:
        self.thaw()
        with self._container("start") as container:
            container.start()

    def stop(self) -> None:
        self.thaw()
        with self._container("stop") as container:
            container.stop(timeout=PATIENCE)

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
            return container.status in ("exited", "dead")

    def log(self) -> str:
        with self._container("read the log of") as container:
            return container.logs().decode(errors="replace")

    @contextmanager
    def _container(self, verb: str) -> Iterator[Container]:
        with reporting(f"{verb} {self._name}"):
            yield self._client.containers.get(self._name)
