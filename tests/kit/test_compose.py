"""The compose backend, on our own Compose file and on files as users write them."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import docker
import pytest
import requests

import simplensq
from simplensq.testing import BackendUnavailable, Cluster, ClusterError
from tests.support import drain, eventually
from tests.support.compose import copy_our_file, project_folder

# nsqd advertises its container's host name, and Docker chooses the ports.
PLAIN = """
services:
  lookup:
    image: nsqio/nsq:v1.3.0
    command: /nsqlookupd
    ports: ["127.0.0.1::4161"]
  queue:
    image: nsqio/nsq:v1.3.0
    command: /nsqd --lookupd-tcp-address=lookup:4160
    ports: ["127.0.0.1::4150", "127.0.0.1::4151"]
"""

ELABORATE = """
version: "3.9"
x-nsq: &nsq
  image: nsqio/nsq:${NSQ_TAG}
  restart: unless-stopped
  init: true
services:
  registry:  # Café
    <<: *nsq
    container_name: ${COMPOSE_PROJECT_NAME}-registry
    entrypoint: /nsqlookupd
    command: ["-http-address", ":5161"]
    ports: ["127.0.0.1::5161"]
  a:
    <<: *nsq
    command: ["nsqd", "-lookupd-tcp-address=registry:4160", "-broadcast-address", "a"]
    ports: ["127.0.0.1::4150-4151"]
  b:
    <<: *nsq
    command: >
      sh -c 'sleep 0.1 && exec /nsqd --lookupd-tcp-address=registry:4160
      --broadcast-address=$$(hostname -i) --tcp-address=:${B_PORT:-5150}'
    ports: ["127.0.0.1::5150", "127.0.0.1::4151"]
  copier:
    <<: *nsq
    command: >
      /nsq_to_nsq --topic=in --destination-topic=out --channel=copier
      --nsqd-tcp-address=b:5150 --destination-nsqd-tcp-address=b:5150
  debug:
    <<: *nsq
    profiles: [debug]
    command: /nsqd
"""


class Project:
    """A Compose project of its own, in the current folder."""

    def __init__(self, engine, tool):
        self.engine = engine
        self.tool = tool
        self.filters = {"label": f"com.docker.compose.project={Path.cwd().name}"}

    def write(self, text, name="compose.yaml"):
        Path(name).write_text(textwrap.dedent(text), encoding="utf-8")

    def run(self, *arguments):
        subprocess.run([*self.tool, *arguments], check=True, capture_output=True)

    def containers(self):
        found = self.engine.containers.list(all=True, filters=self.filters)
        return {each.labels["com.docker.compose.service"]: each for each in found}

    def states(self):
        return {service: container.status for service, container in self.containers().items()}


@pytest.fixture
def project(request, tmp_path, monkeypatch):
    if request.config.getoption("nsq_backend") != "compose":
        pytest.skip("needs --nsq-backend=compose")
    tool = ["docker", "compose"]
    has_plugin = subprocess.run([*tool, "version"], capture_output=True).returncode == 0
    if getattr(request, "param", None) == "standalone" or not has_plugin:
        if not (program := shutil.which("docker-compose")):
            pytest.skip("needs docker-compose")
        tool = [program]
        (tmp_path / "docker-compose").symlink_to(program)
        monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(project_folder(tmp_path))
    with closing(docker.from_env()) as engine:
        project = Project(engine, tool)
        yield project
        assert not project.containers()
        assert not engine.networks.list(filters=project.filters)


with_both_tools = pytest.mark.parametrize("project", ["plugin", "standalone"], indirect=True)


def compose_cluster(**options):
    return Cluster(backend="compose", **options)


def assert_round_trip(nsq):
    nsq.publish("t", b"hello")
    assert drain(nsq, "t", limit=1) == [b"hello"]
    assert not nsq.admin.stats().errors


@pytest.fixture
def our_ports(project):
    with ExitStack() as cleanup:
        yield copy_our_file(Path("docker-compose.yml"), cleanup)


def test_the_host_and_nsqadmin_both_reach_what_lookupd_advertises(project, our_ports):
    with compose_cluster(nsqds=2) as cluster, requests.Session() as session:
        assert cluster.address_map == {}
        assert cluster.client().publish_many("t", [b"x"] * 4) == 4
        session.trust_env = False
        url = f"http://127.0.0.1:{our_ports['4171']}/api/topics/t"
        assert session.get(url, timeout=10).json()["message_count"] == 4
        published = project.containers()["nsqadmin"].attrs["HostConfig"]["PortBindings"]
        assert {each["HostIp"] for (each,) in published.values()} == {"127.0.0.1"}
        cluster.nsqds[0].freeze()


def test_borrowed_services_are_left_running_and_the_rest_as_they_were(project, our_ports):
    with compose_cluster(nsqds=1) as owner:
        before = project.states()
        assert (before["nsqd1"], before["nsqd2"]) == ("running", "exited")
        with compose_cluster(nsqds=2) as borrower:
            borrower.nsqds[0].freeze()
            borrower.lookupds[0].stop()
        assert project.states() == before
        assert len(owner.lookupds[0].admin.nodes()) == 1


@with_both_tools
def test_a_plain_file_works_and_its_client_follows_new_ports(project, monkeypatch):
    project.write(PLAIN)
    Path("tests").mkdir()
    monkeypatch.chdir("tests")
    with compose_cluster() as cluster:
        nsq = cluster.client()
        assert_round_trip(nsq)
        assert_round_trip(cluster.client(lookupd=cluster.lookupds[0].http_address))
        assert cluster.nsqds[0].tcp_address in cluster.address_map.values()
        cluster.nsqds[0].stop()
        cluster.lookupds[0].kill()
        cluster.reset()
        assert_round_trip(nsq)


@with_both_tools
def test_an_elaborate_file_saved_on_windows(project):
    text = "\ufeff" + ELABORATE.replace("\n", "\r\n")
    Path("docker-compose.yaml").write_bytes(text.encode())
    project.write(f"NSQ_TAG=v1.3.0\nCOMPOSE_PROJECT_NAME={Path.cwd().name}\n", ".env")
    with compose_cluster() as cluster:
        # Only one nsqd was asked for, but the copier needs the other.
        assert project.states() == dict.fromkeys(["registry", "a", "b", "copier"], "running")
        nsq = cluster.client()
        eventually(lambda: len(nsq.admin.stats().nodes) == 2)
        spy = cluster.spy("out")
        nsq.admin.create_channel("in", "copier")
        (other,) = {node.tcp_address for node in nsq.admin.stats().nodes} - {
            cluster.nsqds[0].tcp_address
        }
        cluster.client(nsqd=other).publish("in", b"hello")
        assert spy.wait_for(1, timeout=20) == [b"hello"]
        cluster.wait_drained("in", "copier")
        nsq.admin.create_channel("in", "unread")
        cluster.client(nsqd=cluster.nsqds[0].tcp_address).publish("in", b"left over")

        cluster.reset()

        cluster.wait_drained("in", "unread", timeout=0)
        assert not nsq.admin.stats().topic("out")
        assert nsq.admin.stats().topic("in").channel("copier").clients


@with_both_tools
def test_an_override_file_may_publish_the_ports(project):
    project.write("services: {queue: {image: 'nsqio/nsq:v1.3.0', command: /nsqd}}")
    with pytest.raises(BackendUnavailable, match="(?s)the service queue .* ports:") as refusal:
        compose_cluster()
    lines = str(refusal.value).partition("\n")[2]
    project.write(f"services:\n  queue:\n{lines}\n", "compose.override.yaml")
    for files in ((), ["compose.yaml", "compose.override.yaml"]):
        with compose_cluster(compose_file=files) as cluster:
            assert cluster.lookupds == []
            assert_round_trip(cluster.client())


@with_both_tools
def test_a_project_that_is_already_up_keeps_running_and_keeps_its_data(project):
    project.write(PLAIN)
    project.run("up", "--detach")
    try:
        with compose_cluster() as cluster:
            cluster.client().publish("old", b"kept")
        with compose_cluster() as cluster:
            cluster.client().publish("new", b"deleted")
            with pytest.raises(simplensq.BacklogError, match="from before"):
                cluster.spy("old")
            cluster.reset()
            assert cluster.lookupds[0].admin.topics() == ["old"]
            assert drain(cluster.client(), "old", limit=1) == [b"kept"]
        assert project.states() == {"lookup": "running", "queue": "running"}
    finally:
        project.run("down")


SECOND_NSQD = PLAIN[PLAIN.index("  queue:") :].replace("queue", "queue2")
WORKER = "  worker: {image: 'nsqio/nsq:v1.3.0', command: echo queue2}"


@pytest.mark.parametrize(
    ("text", "nsqds", "complaint"),
    [
        (PLAIN, 2, "runs 1 nsqd, not 2"),
        (PLAIN + "    profiles: [nsq]", 1, "set COMPOSE_PROFILES"),
        (PLAIN.replace("/nsqd", "/nsqd --typo"), 1, "(?s)the service queue exited.*-typo"),
        (
            (PLAIN + SECOND_NSQD).replace("/nsqd", "/nsqd --broadcast-address=127.0.0.1"),
            2,
            "both advertise 127.0.0.1:4150; give each a --broadcast-address",
        ),
        (
            PLAIN + SECOND_NSQD.partition("    ports")[0] + WORKER,
            1,
            "the service queue2 cannot be reached from this machine",
        ),
        ("services: [", 1, "config --services failed"),
    ],
    ids=["too few", "profile", "bad flag", "same address", "second nsqd has no ports", "not YAML"],
)
def test_a_file_that_cannot_work_is_explained(project, text, nsqds, complaint):
    project.write(text)
    with pytest.raises(ClusterError, match=complaint):
        compose_cluster(nsqds=nsqds)


@with_both_tools
def test_every_problem_is_reported_at_once_and_nothing_is_started(project):
    project.write("""
        x-nsq: &nsq {image: "nsqio/nsq:v1.3.0"}
        services:
          lookup: {<<: *nsq, command: /nsqlookupd}
          queue: {<<: *nsq, command: "/nsqd --broadcast-address=queue:4150 --tls-required=true"}
          app: {<<: *nsq, command: touch /mounted/started, volumes: [".:/mounted"]}
    """)
    with pytest.raises(BackendUnavailable) as refusal:
        compose_cluster(nsqds=2)
    for problem in (
        "lookup cannot be reached",
        "runs 1 nsqd, not 2",
        "queue does not register",
        "queue refuses plain HTTP",
        "queue cannot be reached",
        "queue has --broadcast-address=queue:4150",
    ):
        assert problem in str(refusal.value)
    assert not Path("started").exists()


@with_both_tools
def test_a_stopped_container_follows_its_file(project):
    project.write(PLAIN)
    project.run("up", "--no-start")
    try:
        project.write(PLAIN.replace("/nsqd", "/nsqd --max-msg-size=777"))
        with compose_cluster() as cluster:
            assert cluster.nsqds[0].admin.config("max_msg_size") == 777
        assert project.states() == {"lookup": "exited", "queue": "exited"}
    finally:
        project.run("down")


def test_a_program_that_is_killed_leaves_no_project(project):
    project.write(PLAIN)
    program = "import os, simplensq.testing as t; t.Cluster(backend='compose'); os._exit(3)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 3
    eventually(lambda: not project.engine.networks.list(filters=project.filters), timeout=60)


def test_pytest_takes_a_file_and_the_command_reaches_its_nodes(project):
    project.write(PLAIN, "nsq.yml")
    test = """
        import subprocess, sys

        def test_command(nsq_env, nsq_cluster):
            assert nsq_cluster.backend == "compose"
            for words in ("pub t hello", "stats", "sub t c -n 1"):
                command = [sys.executable, "-m", "simplensq", *words.split()]
                output = subprocess.check_output(command)
            assert output == b"hello\\n"
    """
    project.write(test, "test_it.py")
    command = [sys.executable, "-m", "pytest", "--nsq-compose-file", "nsq.yml"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout

    shared = os.environ | {"PYTEST_XDIST_WORKER_COUNT": "2", "PYTEST_XDIST_WORKER": "gw99"}
    run = subprocess.run(command, capture_output=True, text=True, env=shared)
    assert "2 xdist workers share the Compose services" in run.stdout
