"""The official image, in one container for each server.

The containers share the host's network. So they take the same flags as the programs would,
listen on loopback alone, reach the auth server there, and need no network of their own.
"""

from __future__ import annotations

import os
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import docker
from docker.errors import DockerException, NotFound
from docker.types import Mount

from simplensq.testing import plans
from simplensq.testing.backends.containers import IMAGE, Contained, engine, reporting
from simplensq.testing.backends.server import Server
from simplensq.testing.errors import BackendUnavailable


def check() -> None:
    with engine() as client, reporting("describe itself"):
        info = client.info()
        has_image = bool(client.images.list(IMAGE))
    apart = sys.platform != "linux" or info.get("OperatingSystem") == "Docker Desktop"
    if apart or "name=rootless" in (info.get("SecurityOptions") or ()):
        raise BackendUnavailable("this Docker engine may not share the host's network")
    if not has_image:
        raise BackendUnavailable(f"the Docker engine does not have {IMAGE}")


def servers(order: plans.Order, folder: Path, cleanup: ExitStack) -> list[Server]:
    client = cleanup.enter_context(engine())
    try:
        if not client.images.list(IMAGE):
            client.images.pull(IMAGE)
    except (DockerException, OSError) as error:
        raise BackendUnavailable(f"Docker lacks {IMAGE} and cannot pull it: {error}") from error
    return [Disposable(plan, client) for plan in plans.draw(order, folder, cleanup)]


class Disposable(Contained):
    def __init__(self, plan: plans.Plan, client: docker.DockerClient) -> None:
        # The name comes first, so that the container can be removed however its creation ends.
        super().__init__(plan, client, f"simplensq-{plan.program}-{uuid.uuid4().hex[:12]}")
        self._created = False

    def start(self) -> None:
        if not self._created:
            with reporting(f"create {self._name}"):
                self._client.containers.create(
                    IMAGE,
                    [f"/{self.plan.program}", *self.plan.flags],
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
        with reporting(f"remove {self._name}"), suppress(NotFound):
            self._client.api.remove_container(self._name, force=True, v=True)

    def _mounts(self) -> list[Mount]:
        """Show the container each absolute path in its flags, at the same place."""
        paths = {flag.partition("=")[2] for flag in self.plan.flags}
        return [
            Mount(path, path, type="bind", read_only=os.path.isfile(path))
            for path in paths
            if os.path.isabs(path) and os.path.exists(path)
        ]
