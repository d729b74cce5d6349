"""A set of NSQ servers that lasts as long as a test needs it."""

from __future__ import annotations

import atexit
import os
import shutil
import ssl
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import simplensq
from simplensq import checks
from simplensq.testing import backends, plans, ports
from simplensq.testing.auth import AuthServer, Grants, read_grants
from simplensq.testing.certificates import Certificates
from simplensq.testing.errors import ClusterError
from simplensq.testing.node import LookupdNode, Node, NsqdNode

_ATTEMPTS = 3


class Cluster:
    """Servers on loopback ports, running and registered by the time the constructor returns.

    ``close()``, the end of a ``with`` block and the end of the program each remove them.

    :param nsqds: How many nsqd to run.
    :param lookupds: How many nsqlookupd to run; it may be 0.
    :param backend: "binary", "docker", "compose", "embedded" or "auto".
    :param tls: Offer TLS, with certificates from a throwaway CA.
    :param auth: Demand AUTH. A secret that is granted everything, or a mapping from each
        secret to the regexes of its topics.
    :param nsqd_flags: Flags in the form ``--name=value``. They override the cluster's own.
    :param lookupd_flags: The same for nsqlookupd.
    :param compose_file: The file that the compose backend runs.
    """

    backend: str
    """The backend in use, never "auto"."""
    nsqds: list[NsqdNode]
    """A ``Node`` for each nsqd."""
    lookupds: list[LookupdNode]
    """A ``Node`` for each nsqlookupd."""

    def __init__(
        self,
        *,
        nsqds: int = 1,
        lookupds: int = 1,
        backend: str = "auto",
        tls: bool = False,
        auth: Grants | None = None,
        nsqd_flags: Iterable[str] = (),
        lookupd_flags: Iterable[str] = (),
        compose_file: str | os.PathLike[str] = plans.COMPOSE_FILE,
    ) -> None:
        checks.instance("tls", tls, bool, "True or False")
        grants = None if auth is None else read_grants(auth)
        order = plans.Order(
            nsqds=checks.integer("nsqds", nsqds),
            lookupds=checks.integer("lookupds", lookupds, least=0),
            nsqd_flags=plans.check_flags("nsqd_flags", nsqd_flags),
            lookupd_flags=plans.check_flags("lookupd_flags", lookupd_flags),
            compose_file=Path(compose_file).absolute(),
        )
        self.backend = backends.resolve(backend)
        self._secret = next(iter(grants)) if grants else None
        self._certificates: Certificates | None = None
        self._auth_server: AuthServer | None = None
        self._pid = os.getpid()
        self._cleanup = ExitStack()
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._start(order, tls, grants)
                return
            except BaseException as error:
                self.close()
                lost_port = "address already in use" in str(error).lower()
                if attempt == _ATTEMPTS or not lost_port:
                    raise

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Cluster on {self.backend}: {self._nodes}>"

    def client(self, **options: Any) -> simplensq.Client:
        """Return a ``Client`` that is closed with the cluster. ``options`` override its defaults.

        It uses the lookupds if there are any, else the nsqds. It has the cluster's TLS context
        and (first) secret, if there are such.
        """
        if self._closed:
            raise ClusterError("the cluster is closed")
        if "nsqd" not in options and "lookupd" not in options:
            if self.lookupds:
                options["lookupd"] = [node.http_address for node in self.lookupds]
            else:
                options["nsqd"] = [node.tcp_address for node in self.nsqds]
        http_addresses = {node.tcp_address: node.http_address for node in self.nsqds}
        given = [nsqd] if isinstance(nsqd := options.get("nsqd"), str) else nsqd
        if isinstance(given, list | tuple) and all(each in http_addresses for each in given):
            options.setdefault("nsqd_http", [http_addresses[each] for each in given] or None)
        if self._certificates and "tls" not in options:
            options["tls"] = self.tls_context()
        if self._secret:
            options.setdefault("auth_secret", self._secret)
        client = simplensq.Client(**options)
        self._cleanup.callback(client.close)
        return client

    def close(self) -> None:
        """Close the clients and remove the servers and their data. A forked child does neither."""
        if os.getpid() != self._pid:
            return
        self._closed = True
        with self._cleanup:
            for node in self._nodes:
                node.thaw()  # Or each client would wait out its timeout to say goodbye.

    def tls_context(self) -> ssl.SSLContext:
        """Return a new client context that trusts the cluster's CA and has a certificate."""
        return self._tls.client_context()

    @property
    def ca_file(self) -> str:
        """The path of the CA's certificate."""
        return str(self._tls.ca)

    @property
    def client_cert_file(self) -> str:
        """The path of a client certificate from that CA."""
        return str(self._tls.client_cert)

    @property
    def client_key_file(self) -> str:
        """The path of that certificate's key."""
        return str(self._tls.client_key)

    @property
    def auth_server(self) -> AuthServer:
        """The service that the nsqds ask about secrets."""
        if self._auth_server is None:
            raise ClusterError("this cluster has no auth server; make it with auth=...")
        return self._auth_server

    @property
    def _nodes(self) -> list[Node[Any]]:
        return [*self.lookupds, *self.nsqds]

    @property
    def _tls(self) -> Certificates:
        if self._certificates is None:
            raise ClusterError("this cluster has no certificates; make it with tls=True")
        return self._certificates

    def _start(self, order: plans.Order, tls: bool, grants: dict[str, list[str]] | None) -> None:
        self.nsqds, self.lookupds, self._closed = [], [], False
        atexit.register(self.close)
        self._cleanup.callback(atexit.unregister, self.close)
        folder = Path(tempfile.mkdtemp(prefix="simplensq-"))
        self._cleanup.callback(shutil.rmtree, folder)

        flags = []
        if tls:
            self._certificates = Certificates(folder)
            flags += self._certificates.nsqd_flags()
        if grants:
            self._auth_server = AuthServer(grants, *ports.reserve(1, self._cleanup))
            self._cleanup.callback(self._auth_server.stop)
            self._auth_server.start()
            flags.append(f"--auth-http-address={self._auth_server.address}")
        order = replace(order, nsqd_flags=flags + order.nsqd_flags)

        admin_tls = self._tls.admin_context() if tls else None
        for server in backends.load(self.backend).servers(order, folder, self._cleanup):
            if server.plan.program == "nsqd":
                self.nsqds.append(NsqdNode(server, self.lookupds, admin_tls))
            else:
                self.lookupds.append(LookupdNode(server, self.nsqds))
        # An nsqd that finds no lookupd does not try again for 15 seconds.
        self._start_nodes(self.lookupds)
        self._start_nodes(self.nsqds)
        for lookupd in self.lookupds:
            lookupd._await_nsqds(grace=2)
        self._cleanup.callback(self._restart_borrowed)

    def _start_nodes(self, nodes: Sequence[Node[Any]]) -> None:
        for node in nodes:
            self._cleanup.callback(node._close)
        # Ctrl-C strikes only the main thread, so it cannot lose a server that is half made.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(Node._launch, nodes))
        for node in nodes:
            node._await_ready()

    def _restart_borrowed(self) -> None:
        for node in self._nodes:
            if node._server.borrowed:
                node.start()
