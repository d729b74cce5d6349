"""The project's Compose file, and what the compose backend starts and takes down."""

import re
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import docker
import pytest
import requests

from simplensq.testing import BackendUnavailable, Cluster, ports

ORIGINAL = Path(__file__).parents[2] / "docker-compose.yml"
PORTS = ("4150", "4151", "4250", "4251", "4160", "4161", "4171")


class Copy:
    """The file on other ports and as a project of its own, so that the original may be running."""

    def __init__(self, folder, engine, cleanup):
        self.engine = engine
        self.ports = dict(zip(PORTS, map(str, ports.reserve(len(PORTS), cleanup)), strict=True))
        self.file = folder / f"simplensq{uuid.uuid4().hex[:8]}" / "docker-compose.yml"
        self.file.parent.mkdir()
        text = re.sub("|".join(PORTS), lambda port: self.ports[port[0]], ORIGINAL.read_text())
        self.file.write_text(text)
        self.filters = {"label": f"com.docker.compose.project={self.file.parent.name}"}

    def cluster(self, **options):
        return Cluster(backend="compose", compose_file=self.file, **options)

    def containers(self):
        found = self.engine.containers.list(all=True, filters=self.filters)
        return {each.labels["com.docker.compose.service"]: each for each in found}

    def states(self):
        return {service: container.status for service, container in self.containers().items()}


@pytest.fixture
def project(pytestconfig, tmp_path):
    if pytestconfig.getoption("nsq_backend") != "compose":
        pytest.skip("needs --nsq-backend=compose")
    with closing(docker.from_env()) as engine, ExitStack() as cleanup:
        copy = Copy(tmp_path, engine, cleanup)
        yield copy
        assert not copy.containers()
        assert not engine.networks.list(filters=copy.filters)


def test_the_host_and_nsqadmin_both_reach_what_lookupd_advertises(project):
    with project.cluster(nsqds=2) as cluster, requests.Session() as session:
        assert cluster.client().publish_many("t", [b"x"] * 4) == 4
        session.trust_env = False
        url = f"http://127.0.0.1:{project.ports['4171']}/api/topics/t"
        assert session.get(url, timeout=10).json()["message_count"] == 4
        published = project.containers()["nsqadmin"].attrs["HostConfig"]["PortBindings"]
        assert {each["HostIp"] for (each,) in published.values()} == {"127.0.0.1"}
        cluster.nsqds[0].freeze()


def test_borrowed_services_are_left_running_and_the_rest_as_they_were(project):
    with project.cluster(nsqds=1) as owner:
        before = project.states()
        assert (before["nsqd1"], before["nsqd2"]) == ("running", "exited")
        with project.cluster(nsqds=2) as borrower:
            borrower.nsqds[0].freeze()
            borrower.lookupds[0].stop()
        assert project.states() == before
        assert len(owner.lookupds[0].admin.nodes()) == 1


def test_more_nodes_than_the_file_has(project):
    with pytest.raises(BackendUnavailable, match="runs 2 nsqd, not 3"):
        project.cluster(nsqds=3)
