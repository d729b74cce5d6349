"""What both servers share: a thread, its listening sockets, and start, stop, freeze and thaw."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from simplensq.net.addresses import Address
from simplensq.testing.embedded.stream import ENDED, Stream

NSQ_VERSION = "1.3.0"

_log = logging.getLogger(__name__)


@dataclass
class Port:
    """Where to listen, and the coroutine that serves each connection."""

    address: Address
    serve: Callable[[Stream], Awaitable[None]]

    def listen(self) -> socket.socket:
        """Bind, and from now on keep the number that the system chose."""
        family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
        listener = socket.create_server(self.address, family=family, backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        self.address = self.address._replace(port=listener.getsockname()[1])
        return listener


class Server(abc.ABC):
    """Every method may be repeated, and in a forked child leaves the parent's server alone."""

    def __init__(self, tcp: Port, http: Port, *others: Port) -> None:
        self._tcp = tcp
        self._http = http
        self._ports = (tcp, http, *others)
        self._lock = threading.RLock()
        self._owner: int | None = None  # The id of the process in which the server is running.
        self._thawed = threading.Event()
        self._resources = contextlib.ExitStack()
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def tcp_address(self) -> str:
        return str(self._tcp.address)

    @property
    def http_address(self) -> str:
        return str(self._http.address)

    def start(self) -> None:
        """Return once the server answers. After a ``stop()``, it has the same ports as before."""
        with self._lock, contextlib.ExitStack() as resources:
            if self._owner is not None:
                return
            self._listeners = []
            for port in self._ports:
                self._listeners.append(port.listen())
                resources.callback(_stop_listening, self._listeners[-1])
            self._loop = asyncio.SelectorEventLoop()
            resources.callback(self._loop.close)
            self._thawed.set()
            thread = threading.Thread(
                target=self._loop.run_forever, name=f"embedded {self.tcp_address}", daemon=True
            )
            thread.start()
            resources.callback(self._end, thread)
            asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()
            self._resources = resources.pop_all()
            self._owner = os.getpid()

    def stop(self) -> None:
        """Like SIGTERM: close every connection without notice."""
        if self._owner not in (None, os.getpid()):
            return
        with self._lock:
            self._owner = None
            self._resources.close()

    def freeze(self) -> None:
        """Like SIGSTOP: the kernel still accepts connections and data, and nothing is answered."""
        frozen, thawed = threading.Event(), threading.Event()

        def block() -> None:
            frozen.set()
            thawed.wait()

        with self._lock:
            if self._owner == os.getpid() and self._thawed.is_set():
                self._thawed = thawed
                self._loop.call_soon_threadsafe(block)
                frozen.wait()

    def thaw(self) -> None:
        """Like SIGCONT."""
        self._thawed.set()

    @abc.abstractmethod
    async def _on_start(self) -> None:
        """Prepare, on the server's thread. ``start()`` waits for this."""

    @abc.abstractmethod
    def _on_stop(self) -> None:
        """Forget what would not outlive a process. Every task has ended by now."""

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run ``work`` until it ends or the server stops."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log.error("the embedded server at %s failed", self.tcp_address, exc_info=error)

    async def _open(self) -> None:
        for port, listener in zip(self._ports, self._listeners, strict=True):
            self._loop.add_reader(listener, self._accept, port, listener)
        await self._on_start()

    def _accept(self, port: Port, listener: socket.socket) -> None:
        try:
            sock, peer = listener.accept()
        except OSError:
            return
        stream = Stream(sock, Address(*peer[:2]))
        # A task that is cancelled before its first step would never reach a ``finally``.
        self._spawn(_converse(port, stream)).add_done_callback(lambda _: stream.close())

    def _end(self, thread: threading.Thread) -> None:
        self._loop.call_soon_threadsafe(self._close)
        self._thawed.set()  # Only now, so that a frozen server does not catch up first.
        thread.join()

    def _close(self) -> None:
        def finish(_: object) -> None:
            self._on_stop()
            self._loop.stop()

        for listener in self._listeners:
            self._loop.remove_reader(listener)
        for task in self._tasks:
            task.cancel()
        asyncio.gather(*self._tasks, return_exceptions=True).add_done_callback(finish)


async def _converse(port: Port, stream: Stream) -> None:
    with contextlib.suppress(*ENDED):
        with contextlib.suppress(EOFError):  # A peer that only stopped sending is still listening.
            await port.serve(stream)
        await stream.drain()


def _stop_listening(listener: socket.socket) -> None:
    with listener, contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # A forked child's copy would keep the port open.
