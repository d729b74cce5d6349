"""A set of NSQ servers that lasts as long as a test needs it."""

from __future__ import annotations

import atexit
import os
import shutil
import ssl
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import simplensq
from simplensq._runtime import checks
from simplensq._wire import names
from simplensq.testing import _backends as backends
from simplensq.testing import _leftovers as leftovers
from simplensq.testing import _ports as ports
from simplensq.testing import _specs as specs
from simplensq.testing import _waiting as waiting
from simplensq.testing._auth import AuthServer, Grants, GrantTable, read_grants
from simplensq.testing._certificates import Certificates
from simplensq.testing._errors import BackendUnavailable, ClusterError
from simplensq.testing._lookupd_proxy import LookupdProxy
from simplensq.testing._node import LookupdNode, Node, NsqdNode, topic_stats
from simplensq.testing._old_topics import OldTopics
from simplensq.testing._spy import Spy

_ATTEMPTS = 3
_Path = str | os.PathLike[str]
_Options = ParamSpec("_Options")
_T = TypeVar("_T")


def _with_options_of(
    kind: Callable[_Options, _T],
) -> Callable[[Callable[..., _T]], Callable[Concatenate[Cluster, _Options], _T]]:
    """Tell a type checker that a method takes the same arguments as ``kind``."""
    return lambda method: method


class Cluster:
    """NSQ servers for tests. When the constructor returns, they are ready to be used.

    They are removed by :meth:`close`, at the end of a ``with`` block, or when Python ends, even
    by a signal.

    :param nsqds: How many nsqd to run.
    :param lookupds: How many nsqlookupd to run; it may be 0. By default one runs, unless the
        Compose file has none.
    :param backend: "binary", "docker", "compose", "embedded" or "auto".
    :param tls: Offer TLS, with certificates from a temporary CA.
    :param auth: Require AUTH. Give one secret, which is allowed everything, or a mapping from
        each secret to the regexes of its topics.
    :param nsqd_flags: Flags in the form ``--name=value``. They override the cluster's own.
    :param lookupd_flags: The same for nsqlookupd.
    :param compose_file: The file that the compose backend runs, or a list of a file and its
        override files. The default is what ``docker compose`` finds from the current folder. If
        it finds nothing, the file that comes with simplensq is used.
    :ivar backend: The backend in use. It is never "auto".
    :ivar nsqds: A :class:`Node` for each nsqd.
    :ivar lookupds: A :class:`Node` for each nsqlookupd.
    """

    backend: str
    nsqds: list[NsqdNode]
    lookupds: list[LookupdNode]

    def __init__(
        self,
        *,
        nsqds: int = 1,
        lookupds: int | None = None,
        backend: str = "auto",
        tls: bool = False,
        auth: Grants | None = None,
        nsqd_flags: Iterable[str] = (),
        lookupd_flags: Iterable[str] = (),
        compose_file: _Path | Iterable[_Path] = (),
    ) -> None:
        checks.flag("tls", tls)
        checks.instance("compose_file", compose_file, (os.PathLike, Iterable), "a path or a list")
        files = [compose_file] if isinstance(compose_file, str | os.PathLike) else compose_file
        grants = None if auth is None else read_grants(auth)
        spec = specs.ClusterSpec(
            nsqds=checks.integer("nsqds", nsqds),
            lookupds=1 if lookupds is None else checks.integer("lookupds", lookupds, least=0),
            nsqd_flags=specs.check_flags("nsqd_flags", nsqd_flags),
            lookupd_flags=specs.check_flags("lookupd_flags", lookupd_flags),
            compose_files=[Path(file).absolute() for file in files],
            lookupd_is_optional=lookupds is None,
        )
        self.backend = backends.resolve(backend)
        self._secret = next(iter(grants)) if grants else None
        self._certificates: Certificates | None = None
        self._auth_server: AuthServer | None = None
        self._spies: dict[str, Spy] = {}
        self._pid = os.getpid()
        self._cleanup = ExitStack()
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._start(spec, tls, grants)
                return
            except BaseException as error:
                self.close()
                is_port_taken = "address already in use" in str(error).lower()
                if attempt == _ATTEMPTS or not is_port_taken:
                    raise

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Cluster on {self.backend}: {self._nodes}>"

    @_with_options_of(simplensq.Client)
    def client(self, nsqd: object = None, **options: object) -> simplensq.Client:
        """Return a ``Client`` of this cluster, which is closed with the cluster.

        It uses the lookupds if there are any, and otherwise the nsqds. If the cluster has TLS or
        AUTH, the client has its TLS context and its first secret. ``options`` are those of
        ``Client``, and replace these defaults.
        """
        self._check_open()
        client = self._new_client(**options, **({} if nsqd is None else {"nsqd": nsqd}))
        self._cleanup.callback(client.close)
        return client

    @property
    def address_map(self) -> dict[str, str]:
        """For ``Client(address_map=...)``: where this machine reaches what each nsqd advertises.

        It is empty unless the nsqds of a Compose file advertise addresses that do not work here.
        """
        pairs = (pair for nsqd in self._all_nsqds for pair in nsqd._address_map().items())
        return {advertised: reachable for advertised, reachable in pairs if advertised != reachable}

    def spy(self, topic: str) -> Spy:
        """Start to record the messages of a topic, or return the :class:`Spy` that already does.

        The spy is closed by :meth:`reset` and :meth:`close`.
        """
        self._check_open()
        names.check("topic", topic)
        spy = self._spies.get(topic)
        if spy and not spy._closed.is_set():
            return spy
        self._old_topics.check_safe_to_read(topic)
        spy = self._spies[topic] = Spy(
            topic,
            self._all_nsqds,
            self._all_lookupds,
            lambda nsqd: self._new_client(nsqd=nsqd.tcp_address),
        )
        return spy

    def wait_drained(self, topic: str, channel: str, timeout: float = waiting.PATIENCE) -> None:
        """Wait until the channel exists, and no message for it waits, is in flight or is deferred.

        Only the nsqds that are running are checked. After ``timeout`` seconds, it raises an
        ``AssertionError`` that shows the state of the topic.
        """
        __tracebackhide__ = True
        self._check_open()
        names.check("topic", topic)
        names.check("channel", channel)
        spy = self._spies.get(topic)

        def is_drained() -> bool:
            return waiting.is_drained(topic_stats(self._all_nsqds, topic), channel)

        for _ in waiting.attempts(checks.seconds("timeout", timeout)):
            # Look twice, because nsqd counts a message nowhere while it moves between two queues.
            if is_drained() and (spy is None or spy._republish()) and is_drained():
                return
        raise AssertionError(
            f"channel {channel!r} of topic {topic!r} was not drained in {timeout:g} s\n"
            + waiting.describe(topic_stats(self._all_nsqds, topic))
        )

    def reset(self) -> None:
        """Delete the topics that were created since the cluster was opened, from every server.

        Topics that existed before are kept, with their channels and messages. A topic that a
        service of the Compose file is reading is emptied instead. Stop your other consumers before
        you call this, or they may create their topics again.

        Stopped and frozen nodes are started first. If xdist workers share the servers, it raises
        :class:`ClusterError`.
        """
        self._check_open()
        self._check_not_shared()
        for node in self._nodes:
            node.thaw()
        for node in self._nodes:
            node.start()
        self._close_spies()
        self._old_topics.delete_the_others()

    def close(self) -> None:
        """Close the clients, and remove the servers and their data.

        Compose services that were already running are left running. In a forked child process,
        this does nothing.
        """
        if os.getpid() != self._pid:
            return
        self._closed = True
        with self._cleanup:
            for node in self._nodes:
                node.thaw()  # Otherwise each client would wait for its timeout as it closes.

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
        """The server that each nsqd asks what a secret allows."""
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

    def _new_client(self, **options: Any) -> simplensq.Client:
        if "lookupd" in options:
            options.setdefault("address_map", self.address_map)
        elif "nsqd" not in options and self.lookupds:
            options["lookupd"] = self._lookupd_addresses()
        elif "nsqd" not in options:
            options["nsqd"] = [node.tcp_address for node in self.nsqds]
        http_addresses = {node.tcp_address: node.http_address for node in self.nsqds}
        given = [nsqd] if isinstance(nsqd := options.get("nsqd"), str) else nsqd
        if isinstance(given, list | tuple) and all(each in http_addresses for each in given):
            options.setdefault("nsqd_http", [http_addresses[each] for each in given] or None)
        if self._certificates and "tls" not in options:
            options["tls"] = self.tls_context()
        if self._secret:
            options.setdefault("auth_secret", self._secret)
        return simplensq.Client(**options)

    def _lookupd_addresses(self) -> list[str]:
        """Return addresses of the lookupds that a client can use with no ``address_map``."""
        proxies = [proxy.address for proxy in self._proxies]
        return proxies or [node.http_address for node in self.lookupds]

    def _environment(self) -> dict[str, str]:
        """Return each variable that ``Client.from_env`` reads. An empty one must be unset."""
        nsqds = [] if self.lookupds else self.nsqds
        return {
            "NSQD_TCP_ADDRESSES": ",".join(node.tcp_address for node in nsqds),
            "NSQLOOKUPD_HTTP_ADDRESSES": ",".join(self._lookupd_addresses()),
            "NSQ_AUTH_SECRET": self._secret or "",
            "NSQ_LOOKUPD_TOKEN": "",
        }

    def _check_open(self) -> None:
        if self._closed:
            raise ClusterError("the cluster is closed")

    def _check_not_shared(self) -> None:
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
        worker = os.environ.get("PYTEST_XDIST_WORKER", "")
        project = self.nsqds[0]._server.project
        if project and workers > 1 and not project.endswith(worker):
            raise ClusterError(
                f"{workers} xdist workers share the Compose services, so reset() and nsq_env would "
                "delete the topics of other tests; run pytest with -n0, use another backend, or "
                "give each worker a COMPOSE_PROJECT_NAME that ends with its PYTEST_XDIST_WORKER"
            )

    def _start(self, spec: specs.ClusterSpec, tls: bool, grants: GrantTable | None) -> None:
        self.nsqds, self.lookupds, self._closed = [], [], False
        # These also hold the running servers of a Compose file beyond those that were asked for.
        self._all_nsqds: list[NsqdNode] = []
        self._all_lookupds: list[LookupdNode] = []
        self._proxies: list[LookupdProxy] = []
        atexit.register(self.close)
        self._cleanup.callback(atexit.unregister, self.close)
        folder = Path(tempfile.mkdtemp(prefix="simplensq-"))
        if self.backend != "embedded":  # That leaves no server, so it needs no helper process.
            self._cleanup.callback(leftovers.if_killed(shutil.rmtree, folder))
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
        spec = replace(spec, nsqd_flags=flags + spec.nsqd_flags)

        admin_tls = self._tls.admin_context() if tls else None
        for server in backends.load(self.backend).servers(spec, folder, self._cleanup):
            if server.spec.program == "nsqd":
                self._all_nsqds.append(NsqdNode(server, self.lookupds, admin_tls))
            else:
                self._all_lookupds.append(LookupdNode(server, self.nsqds))
        self.nsqds += self._all_nsqds[: spec.nsqds]
        self.lookupds += self._all_lookupds[: spec.lookupds]
        # An nsqd that finds no lookupd does not try again for 15 seconds.
        self._start_nodes(self._all_lookupds)
        self._start_nodes(self._all_nsqds)
        if self.lookupds:
            self._check_advertised_addresses()
            # These may belong to another nsqlookupd, so the cluster does not wait for them.
            for nsqd in self._all_nsqds[spec.nsqds :]:
                nsqd._reconnect_to_lookupds()
        for lookupd in self.lookupds:
            lookupd._wait_for_nsqds(self.nsqds)
            if self.address_map:
                self._proxies.append(LookupdProxy(lookupd, lambda: self.address_map))
                self._cleanup.callback(self._proxies[-1].close)

        self._old_topics = OldTopics(self._all_nsqds, self._all_lookupds)
        self._cleanup.callback(self._close_spies)
        self._cleanup.callback(self._restart_borrowed)

    def _start_nodes(self, nodes: Sequence[Node[Any]]) -> None:
        for node in nodes:
            self._cleanup.callback(node._close)
        # Ctrl-C interrupts only the main thread, so it cannot leave a server half started.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(Node._launch, nodes))
        for node in nodes:
            node._wait_until_ready()

    def _check_advertised_addresses(self) -> None:
        """Do not wait for nsqlookupd to list an address that it cannot."""
        advertised = {nsqd._name: nsqd._advertised[0] for nsqd in self._all_nsqds}
        if problems := list(specs.advertising_problems(advertised)):
            raise BackendUnavailable("\n".join(problems))

    def _close_spies(self) -> None:
        while self._spies:
            self._spies.popitem()[1].close()

    def _restart_borrowed(self) -> None:
        for node in self._nodes:
            if node._server.borrowed:
                node.start()
