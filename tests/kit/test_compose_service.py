"""How the compose backend reads a container. These tests need no Docker."""

import re
import shlex
from types import SimpleNamespace

import pytest

from simplensq.testing._backends import compose_service


def container(command, entrypoint=None, published=(4150, 4151), service="queue", env=("P=5000",)):
    """What Docker reports for a service whose ports are written as "4150"."""
    chosen = {
        f"{port}/tcp": [
            {"HostIp": host, "HostPort": str(30000 + port)} for host in ("::", "0.0.0.0")
        ]
        for port in published
    }
    command, entrypoint = shlex.split(command), shlex.split(entrypoint or "")
    return SimpleNamespace(
        name=f"shop-{service}-1",
        labels={"com.docker.compose.service": service, "com.docker.compose.project": "shop"},
        ports=chosen,
        reload=lambda: None,
        attrs={
            "Args": (entrypoint + command)[1:],
            "Config": {"Entrypoint": entrypoint or None, "Cmd": command or None, "Env": list(env)},
            "HostConfig": {
                "NetworkMode": "shop_default",
                "PortBindings": {port: [{"HostIp": "", "HostPort": ""}] for port in chosen},
            },
        },
    )


def service(*args, **options):
    return compose_service.Service(container(*args, **options), None, None)


@pytest.mark.parametrize(
    ("entrypoint", "command"),
    [
        (None, "/nsqd --tcp-address=:5000"),
        (None, "nsqd -verbose -tcp-address 0.0.0.0:5000"),
        ("/usr/local/bin/nsqd", "--tcp-address=[::]:5000"),
        ("/nsqd --tcp-address=:5000", ""),
        ("/docker-entrypoint.sh", "nsqd --tcp-address=:5000"),
        (None, "wait-for-it.sh nsqlookupd:4160 -- nsqd --tcp-address=:5000"),
        (None, "sh -c 'sleep 1 && exec /nsqd --broadcast-address=$(hostname -i) -tcp-address :$P'"),
        ("/bin/bash -ec", "'echo nsqlookupd\n/nsqd \\\n --tcp-address=:${NOT_SET:-5000} 2>&1'"),
    ],
)
def test_the_ways_to_write_a_command(entrypoint, command):
    spec = service(command, entrypoint).spec
    assert (spec.program, spec.tcp_port, spec.http_port) == ("nsqd", 5000, 4151)


@pytest.mark.parametrize(
    "command", ["", "worker --host nsqd", "sh -c 'ping nsqd; echo \"a;b\"'", "/nsq_tail -topic t"]
)
def test_a_service_that_only_mentions_nsqd_is_not_one(command):
    assert compose_service.program(container(command)) is None


def test_ports_that_docker_chose_on_every_interface_are_reached_on_loopback():
    nsqd = service("/nsqd")
    assert not list(nsqd.problems(needs_lookupd=False))
    assert nsqd.addresses() == ("127.0.0.1:34150", "127.0.0.1:34151")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("/nsqd", "add --lookupd-tcp-address="),
        ("/nsqd --config=a --tcp-address=:5000", 'ports:\n      - "127.0.0.1::5000"$'),
        ("/nsqd --config=a --tcp-address=127.0.0.1:4150", "give it --tcp-address=0.0.0.0:4150"),
        ("/nsqd --config=a --http-address=:0", "give it --http-address=0.0.0.0:4151"),
        ("/nsqd --config=a --tls-required=true", "give it --tls-required=tcp-https"),
    ],
)
def test_what_cannot_work_names_the_service_and_the_line(command, advice):
    (problem,) = service(command).problems(needs_lookupd=True)
    assert re.match(f"(?s)the service queue .*{advice}", problem)


@pytest.mark.parametrize(
    ("flags", "advertised"),
    [
        ("", None),
        ("--broadcast-address=", ("", 4150)),
        ("--broadcast-address=$(hostname)", None),
        ("--broadcast-address=$HOSTNAME", None),
        ("--broadcast-address=a --broadcast-tcp-port=$P", ("a", 5000)),
    ],
)
def test_what_it_will_advertise_is_known_only_from_plain_flags(flags, advertised):
    assert service(f"sh -c '/nsqd {flags}'").advertised == advertised


@pytest.mark.parametrize(
    ("other", "is_named"),
    [
        (container("worker", env=["NSQD=queue:4150"]), True),
        (container("worker --nsqd shop-queue-1"), True),
        (container("worker --nsqd queue2:4150"), False),
        (container("/nsqadmin --nsqd-http-address queue:4151"), False),
    ],
)
def test_a_server_is_needed_if_a_service_of_the_user_names_it(other, is_named):
    assert compose_service.is_named_by(container("/nsqd"), [other]) == is_named
