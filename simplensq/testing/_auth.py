"""The HTTP service that nsqd asks what a client's secret allows."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from simplensq._runtime import checks
from simplensq.testing._http_server import HTTPServer
from simplensq.testing._ports import HOST

_PERMISSIONS = ("publish", "subscribe")


@dataclass(frozen=True)
class Grant:
    """What a secret may do on some topics, for the ``auth`` option of a cluster.

    For example, ``Grant("^orders$", channels=["^billing$"])`` allows only subscribing to that
    channel. nsqd does not anchor the regexes. It checks a publish as if the channel's name were
    empty, so add ``"^$"`` to ``channels`` to allow publishing too.

    :ivar topic: A regex for the topic's name.
    :ivar channels: Regexes for the channel's name. One of them must match.
    :ivar permissions: A list with "publish", "subscribe" or both.
    """

    topic: str
    channels: Sequence[str] = (".*",)
    permissions: Sequence[str] = _PERMISSIONS

    def __post_init__(self) -> None:
        checks.instance("topic", self.topic, str, "a str")
        for name, texts in ("channels", self.channels), ("permissions", self.permissions):
            checks.instance(name, texts, (list, tuple), "a list of str")
            for text in texts:
                checks.instance(f"each of {name}", text, str, "a str")
        if not set(self.permissions) <= set(_PERMISSIONS):
            raise ValueError(f"permissions must be among {_PERMISSIONS}, not {self.permissions!r}")


Grants = str | Mapping[str, str | Grant | Sequence[str | Grant]]
GrantTable = dict[str, list[str | Grant]]


@dataclass(frozen=True)
class AuthRequest:
    """One request from an nsqd.

    :ivar common_name: The name on the client's certificate, if it showed one.
    """

    secret: str = field(repr=False)
    remote_ip: str
    tls: bool
    common_name: str


class AuthServer:
    """Tells nsqd what each secret allows. ``Cluster`` makes one if it is given ``auth``.

    :ivar address: Where it listens, as ``host:port``.
    :ivar grants: The topic regexes and ``Grant`` objects of each secret. It may be changed at any
        time.
    :ivar ttl: Seconds for which nsqd may remember an answer. It may be changed at any time.
    :ivar requests: Every request so far, oldest first.
    """

    address: str
    grants: GrantTable
    ttl: int
    requests: list[AuthRequest]

    def __init__(self, grants: GrantTable, port: int) -> None:
        self.address = f"{HOST}:{port}"
        self.grants = grants
        self.ttl = 3600
        self.requests = []
        self._port = port
        self._server: HTTPServer | None = None

    def start(self) -> None:
        """Listen, always on the same port."""
        if self._server is None:
            self._server = HTTPServer("simplensq-auth-server", self._answer, self._port)

    def stop(self) -> None:
        """Refuse connections, as in an outage."""
        if self._server is not None:
            self._server.close()
            self._server = None

    def _answer(self, method: str, path: str, query: dict[str, str]) -> tuple[int, bytes]:
        request = AuthRequest(
            secret=query.get("secret", ""),
            remote_ip=query.get("remote_ip", ""),
            tls=query.get("tls") == "true",
            common_name=query.get("common_name", ""),
        )
        self.requests.append(request)
        if (grants := self.grants.get(request.secret)) is None:
            return 403, b'{"message": "NOT_AUTHORIZED"}'
        granted = [asdict(Grant(each) if isinstance(each, str) else each) for each in grants]
        answer = {"ttl": self.ttl, "identity": "simplensq.testing", "authorizations": granted}
        return 200, json.dumps(answer).encode()


def read_grants(auth: Grants) -> GrantTable:
    """Turn the ``auth`` option of a cluster into a table of secrets and their grants."""
    checks.instance("auth", auth, (str, Mapping), "a secret, or a mapping of secret to regexes")
    given = {auth: ".*"} if isinstance(auth, str) else auth
    grants: GrantTable = {}
    for secret, value in given.items():
        checks.instance("each secret in auth", secret, str, "a str")
        grants[secret] = [value] if isinstance(value, str | Grant) else list(value)
        for each in grants[secret]:
            checks.instance("each grant in auth", each, (str, Grant), "a regex or a Grant")
    if not grants or "" in grants:
        raise ValueError("auth needs a secret that is not empty")
    return grants
