"""The base of both servers: a thread, listening sockets, and start, stop, freeze and thaw."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import errno
import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from simplensq._net.addresses import Address
from simplensq._net.selector import make_selector
from simplensq.testing.embedded._stream import CONNECTION_ERRORS, Stream

NSQ_VERSION = "1.3.0"

_log = logging.getLogger(__name__)


class CommandError(Exception):
    """Raise this to send an error to a TCP client and then close its connection."""

    def __init__(self, code: str, reason: str | None = None) -> None:
        self.code = code
        self.payload = (code if reason is None else f"{code} {reason}").encode("latin-1")


@dataclass
class Port:
    """Where to listen, and the coroutine that serves each connection."""

    address: Address
    serve: Callable[[Stream], Awaitable[None]]

    def listen(self) -> socket.socket:
        """Start to listen. If the system chooses the port number, keep it for later starts."""
        family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
        try:
            listener = socket.create_server(self.address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # Each system has its own words for this.
                error.strerror = f"Address already in use ({self.address})"
            raise
        listener.setblocking(False)
        self.address = self.address._replace(port=listener.getsockname()[1])
        return listener


class Server(abc.ABC):
    """Any method may be called twice. In a forked child, none affects the parent's server."""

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
            self._loop = asyncio.SelectorEventLoop(make_selector())
            resources.callback(self._loop.close)
            self._thawed.set()
            name = f"embedded {self.tcp_address}"
            thread = threading.Thread(target=self._run, name=name, daemon=True)
            thread.start()
            resources.callback(self._join, thread)
            asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()
            self._resources = resources.pop_all()
            self._owner = os.getpid()

    def stop(self) -> None:
        """Close every connection without notice, as SIGTERM does."""
        if self._owner not in (None, os.getpid()):
            return
        with self._lock:
            self._owner = None
            self._resources.close()

    def freeze(self) -> None:
        """Stop answering, as SIGSTOP does. The kernel still accepts connections and data."""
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
        """Continue after ``freeze()``, as SIGCONT does."""
        self._thawed.set()

    def _identity(self, broadcast_address: str) -> dict[str, object]:
        """Describe this server as nsqd and nsqlookupd do to each other."""
        return {
            "version": NSQ_VERSION,
            "hostname": socket.gethostname(),
            "broadcast_address": broadcast_address,
            "tcp_port": self._tcp.address.port,
            "http_port": self._http.address.port,
        }

    async def _on_start(self) -> None:  # noqa: B027
        """Prepare the server, on its own thread. ``start()`` waits for this."""

    @abc.abstractmethod
    def _on_stop(self) -> None:
        """Forget what the real program loses when it exits. Every task has ended by now."""

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run ``work`` until it ends or the server stops."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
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
        # If the task is cancelled before it starts, only this callback closes the socket.
        task = self._spawn(_serve(port, sock, Address(*peer[:2])))
        task.add_done_callback(lambda _: sock.close())

    def _run(self) -> None:
        self._loop.run_forever()
        for listener in self._listeners:
            self._loop.remove_reader(listener)
        while tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            # Before Python 3.12, wait_for() can lose a cancellation, so it may have to be repeated.
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=0.01))
        self._loop.run_until_complete(asyncio.sleep(0))  # Sockets are closed one turn later.
        self._on_stop()

    def _join(self, thread: threading.Thread) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thawed.set()  # This comes second, so that a frozen server answers nothing more.
        thread.join()


async def _serve(port: Port, sock: socket.socket, peer: Address) -> None:
    with contextlib.suppress(*CONNECTION_ERRORS):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=sock)
        async with Stream(reader, writer, peer) as stream:
            with contextlib.suppress(EOFError):  # A peer that has stopped sending may still read.
                await port.serve(stream)
            await stream.drain()


def _stop_listening(listener: socket.socket) -> None:
    with listener, contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # Otherwise a forked child would keep it open.
