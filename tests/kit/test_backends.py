"""The choice of a backend on a machine that lacks some."""

import socket
import sys
from unittest import mock

import docker
import pytest

from simplensq.testing import BackendUnavailable, Cluster, available_backends


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


@pytest.fixture
def engine(monkeypatch):
    """A Docker engine with no image and no registry."""
    engine = mock.Mock()
    engine.info.return_value = {"OperatingSystem": "Debian", "Name": socket.gethostname()}
    engine.api.base_url = "http+docker://localhost"
    engine.images.list.return_value = []
    engine.images.pull.side_effect = docker.errors.APIError("no registry")
    monkeypatch.setattr(docker, "from_env", lambda **options: engine)
    return engine


def test_auto_falls_back_on_the_embedded_server():
    assert available_backends() == ["embedded"]
    with Cluster() as cluster:
        assert cluster.backend == "embedded"


@pytest.mark.parametrize(
    ("name", "reason"),
    [("binary", "nsqd on PATH"), ("docker", "no Docker engine"), ("compose", "no Docker engine")],
)
def test_a_missing_backend_is_never_replaced(name, reason):
    with pytest.raises(BackendUnavailable, match=reason):
        Cluster(backend=name)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "docker", None)
    monkeypatch.delitem(sys.modules, "simplensq.testing._backends.docker", raising=False)
    with pytest.raises(BackendUnavailable, match=r"simplensq\[testing\]"):
        Cluster(backend="docker")


def test_only_the_docker_backend_by_name_pulls_the_image(engine):
    with Cluster() as cluster:
        assert cluster.backend == "embedded"
    engine.images.pull.assert_not_called()
    with pytest.raises(BackendUnavailable, match="cannot pull"):
        Cluster(backend="docker")


@pytest.mark.parametrize("url", ["http://builder.invalid:2375", "http+docker://ssh"])
def test_an_engine_on_another_host_is_refused(engine, url):
    engine.images.list.return_value, engine.api.base_url = ["nsq"], url
    assert available_backends() == ["embedded"]
    for name in "docker", "compose":
        with pytest.raises(BackendUnavailable, match="on another host"):
            Cluster(backend=name)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, auto never chooses docker")
def test_auto_leaves_an_engine_whose_socket_was_brought_here(engine):
    engine.images.list.return_value = ["nsq"]
    assert "docker" in available_backends()
    engine.info.return_value["Name"] = "another-machine"
    assert "docker" not in available_backends()


@pytest.mark.parametrize("options", [{"tls": True}, {"auth": "s"}, {"lookupd_flags": ["--a=b"]}])
def test_compose_cannot_add_to_its_file(options):
    with pytest.raises(BackendUnavailable, match="cannot add TLS, AUTH or flags"):
        Cluster(backend="compose", **options)


def test_compose_needs_its_file_and_its_tool(engine, tmp_path):
    file = tmp_path / "compose.yml"
    with pytest.raises(BackendUnavailable, match="there is no Compose file"):
        Cluster(backend="compose", compose_file=file)
    file.touch()
    with pytest.raises(BackendUnavailable, match="needs 'docker compose' or 'docker-compose'"):
        Cluster(backend="compose", compose_file=file)
