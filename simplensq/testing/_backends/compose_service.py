"""One container of a Compose project: which program it runs, and where this machine reaches it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from string import Template

import docker
from docker.models.containers import Container

from simplensq._net.addresses import Address
from simplensq.testing._backends.docker import ContainerServer, docker_errors
from simplensq.testing._errors import ClusterError
from simplensq.testing._ports import HOST
from simplensq.testing._specs import ServerSpec, flag_value

_DEFAULT_PORTS = {"nsqd": (4150, 4151), "nsqlookupd": (4160, 4161)}
_PROGRAMS = (*_DEFAULT_PORTS, "nsqadmin")
_SHELLS = ("sh", "ash", "bash", "dash")
_ADDRESS_FLAGS = ("tcp-address", "http-address")
_UNKNOWN = "__unknown__"  # It stands for the output of a command in a shell script.


class Service(ContainerServer):
    """An nsqd or nsqlookupd that Compose has created."""

    def __init__(self, container: Container, client: docker.DockerClient, folder: Path) -> None:
        kind, *arguments = nsq_command(container)
        flags = _as_flags(arguments)
        self._may_register = may_register(container)
        self.service = name(container)
        self.project = container.labels["com.docker.compose.project"]
        ports = []
        for flag, default in zip(_ADDRESS_FLAGS, _DEFAULT_PORTS[kind], strict=True):
            port = (flag_value(flags, flag) or str(default)).rpartition(":")[2]
            ports.append(int(port) if port.isdigit() else 0)
        spec = ServerSpec(kind, folder, ports[0], ports[1], flags)
        super().__init__(spec, client, str(container.name))

        # With `network_mode: service:other`, the other container publishes the ports.
        mode, _, other = container.attrs["HostConfig"]["NetworkMode"].partition(":")
        with docker_errors(f"inspect {self._name}"):
            self._publisher = client.containers.get(other) if mode == "container" else container
        self._is_on_host_network = self._publisher.attrs["HostConfig"]["NetworkMode"] == "host"

    @property
    def advertised(self) -> tuple[str, int] | None:
        """The host and TCP port that an nsqd will advertise, if its command shows them."""
        host = flag_value(self.spec.flags, "broadcast-address")
        if self.spec.program != "nsqd" or host is None or re.search(rf"\$|{_UNKNOWN}", host):
            return None
        port = flag_value(self.spec.flags, "broadcast-tcp-port") or ""
        return host, int(port) if port.isdigit() and int(port) else self.spec.tcp_port

    def problems(self, needs_lookupd: bool) -> Iterator[str]:
        """Yield each reason why tests cannot use the server, with the line to change."""
        flags, subject = self.spec.flags, f"the service {self.service}"
        if needs_lookupd and not self._may_register:
            yield (
                f"{subject} does not register with nsqlookupd; add --lookupd-tcp-address=NAME:4160 "
                "to its command, where NAME is the service that runs nsqlookupd"
            )
        if flag_value(flags, "tls-required") in ("true", "1"):
            yield f"{subject} refuses plain HTTP; give it --tls-required=tcp-https"
        published, missing = self._publisher.attrs["HostConfig"]["PortBindings"] or {}, ""
        ports, defaults = (
            (self.spec.tcp_port, self.spec.http_port),
            _DEFAULT_PORTS[self.spec.program],
        )
        for flag, port, default in zip(_ADDRESS_FLAGS, ports, defaults, strict=True):
            advice = f"give it --{flag}=0.0.0.0:{port or default}"
            if not port:
                yield f"{subject} has no fixed port; {advice}"
            is_only_for_nsqd = (self.spec.program, flag) == ("nsqlookupd", "tcp-address")
            if self._is_on_host_network or is_only_for_nsqd:
                continue
            if (flag_value(flags, flag) or "").startswith(("127.", "localhost:", "[::1]")):
                yield f"{subject} listens only inside its container; {advice}"
            if f"{port or default}/tcp" not in published:
                missing += f'\n      - "{HOST}::{port or default}"'
        if missing:
            yield (
                f"{subject} cannot be reached from this machine; add to the service "
                f"{name(self._publisher)}:\n    ports:{missing}"
            )

    def addresses(self) -> tuple[str, str]:
        if self._is_on_host_network:
            return super().addresses()
        with docker_errors(f"inspect {self._name}"):
            self._publisher.reload()
        tcp, http = self._published(self.spec.tcp_port), self._published(self.spec.http_port)
        if http is None:
            raise ClusterError(f"Docker has not published its port {self.spec.http_port}")
        return tcp or f"{self.service}:{self.spec.tcp_port}", http

    def discard(self) -> None:
        """Only unpause it. The project stops it, and cannot do that while it is paused."""
        self.thaw()

    def _published(self, port: int) -> str | None:
        bindings = (self._publisher.ports or {}).get(f"{port}/tcp")
        if not bindings:
            return None
        binding = min(bindings, key=lambda each: ":" in each["HostIp"])  # Prefer IPv4.
        host = {"": HOST, "0.0.0.0": HOST, "::": "::1"}.get(binding["HostIp"], binding["HostIp"])
        return str(Address(host, int(binding["HostPort"])))


def name(container: Container) -> str:
    """Return the name of the container's service."""
    return str(container.labels["com.docker.compose.service"])


def program(container: Container) -> str | None:
    """Return "nsqd", "nsqlookupd" or "nsqadmin", or None for a service of the user's own."""
    return next(iter(nsq_command(container)), None)


def may_register(container: Container) -> bool:
    """Tell whether an nsqd is given an nsqlookupd, or a config file that may name one."""
    flags = _as_flags(nsq_command(container)[1:])
    return bool(flag_value(flags, "lookupd-tcp-address") or flag_value(flags, "config"))


def is_named_by(container: Container, others: list[Container]) -> bool:
    """Tell whether a service of the user's own names this one, and so probably needs it."""
    words = set()
    for other in others:
        if program(other) is None:
            depends_on = other.labels.get("com.docker.compose.depends_on", "")
            settings = [*other.attrs["Args"], *(other.attrs["Config"]["Env"] or ()), depends_on]
            words.update(re.findall(r"[\w.-]+", " ".join(settings)))
    return bool(words & {name(container), container.name})


def nsq_command(container: Container) -> list[str]:
    """Return the NSQ program that the container runs and its arguments, or an empty list."""
    config = container.attrs["Config"]
    entrypoint, command = config.get("Entrypoint") or [], config.get("Cmd") or []
    variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    # An entrypoint is either the program itself, or a script that ends by running the command.
    return _find_nsq(entrypoint + command, variables) or _find_nsq(command, variables)


def _find_nsq(words: list[str], variables: dict[str, str]) -> list[str]:
    """Find an NSQ program in one command, which may be a shell or another wrapper."""
    if not words:
        return []
    first, *rest = words
    first = PurePosixPath(first).name
    if first in _PROGRAMS:
        return [first, *rest]
    if first in _SHELLS and len(rest) > 1 and re.fullmatch(r"-\w*c\w*", rest[0]):
        found = (_find_nsq(each, variables) for each in _split_script(rest[1], variables))
        return next(filter(None, found), [])
    if first == "exec":
        return _find_nsq(rest, variables)
    if "--" in rest:  # As in `tini -- nsqd` and `wait-for-it.sh nsqlookupd:4160 -- nsqd`.
        return _find_nsq(rest[rest.index("--") + 1 :], variables)
    return []


def _split_script(script: str, variables: dict[str, str]) -> list[list[str]]:
    """Split a simple shell script into commands, and each command into words."""
    script = re.sub(r"\$\([^)]*\)|`[^`]*`", _UNKNOWN, script.replace("\\\n", ""))
    script = re.sub(r"\$\{(\w+):?-([^}]*)\}", lambda m: variables.get(m[1]) or m[2], script)
    commands = []
    for text in re.split(r"[;&|\n]", Template(script).safe_substitute(variables)):
        with suppress(ValueError):
            commands.append(shlex.split(text, comments=True))
    return commands


def _as_flags(arguments: list[str]) -> list[str]:
    """Return the flags as ``--name=value``. Go also accepts ``-name`` and ``--name value``."""
    flags: list[str] = []
    for word in arguments:
        if word.startswith("-"):
            flags.append("--" + word.lstrip("-"))
        elif flags and "=" not in flags[-1]:
            flags[-1] += f"={word}"
    return [flag if "=" in flag else f"{flag}=true" for flag in flags]
