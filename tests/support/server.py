"""A loopback TCP server with a thread for each connection."""

import socket
import threading
from contextlib import suppress


class Server:
    """Calls `serve(sock)` for each connection, and closes it afterwards.

    `place` is a loopback host and port, or the path of a Unix socket.
    """

    def __init__(self, serve, buffer_size=None, place=("127.0.0.1", 0)):
        self._serve = serve
        self._listener = socket.socket(socket.AF_UNIX if isinstance(place, str) else socket.AF_INET)
        if buffer_size:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_size)
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_size)
        self._listener.bind(place)
        self._listener.listen(128)
        if isinstance(place, str):
            self.address = f"unix://{place}"
        else:
            self.port = self._listener.getsockname()[1]
            self.address = f"{place[0]}:{self.port}"
        self.accepted = 0
        self.closing = threading.Event()
        self._open = {}
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def cut(self):
        """End every connection that is open now."""
        for sock in list(self._open):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        if self.closing.is_set():
            return
        self.closing.set()
        with socket.socket(self._listener.family) as waker:
            waker.connect(self._listener.getsockname())
        self._acceptor.join()
        self._listener.close()
        threads = list(self._open.values())
        self.cut()
        for thread in threads:
            thread.join(10)

    def _accept(self):
        while True:
            sock, _ = self._listener.accept()
            if self.closing.is_set():
                sock.close()
                return
            self.accepted += 1
            self._open[sock] = thread = threading.Thread(target=self._run, args=[sock], daemon=True)
            thread.start()

    def _run(self, sock):
        with sock, suppress(OSError, EOFError):
            if sock.family == socket.AF_INET:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._serve(sock)
        del self._open[sock]
