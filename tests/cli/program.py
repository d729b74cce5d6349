"""The command as a subprocess, and the things to connect it to."""

import os
import select
import subprocess
import sys
import textwrap
from concurrent.futures import wait
from typing import NamedTuple

from tests.support import in_background

TERMINATED = 0 if os.name == "posix" else 1
"""The exit code of `serve` or `tail` after `terminate()`, which on Windows kills at once."""


class Output(NamedTuple):
    out: bytes
    err: str

    @property
    def complaint(self):
        (line,) = self.err.splitlines()
        assert line.startswith("simplensq: ")
        return line


class Program(subprocess.Popen):
    def __init__(self, *args, env=(), before="", **options):
        """``before`` is Python code to run in the process first."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        source = textwrap.dedent(before) + "\nfrom simplensq._cli import main; exit(main())"
        entry = ("-c", source) if before else ("-m", "simplensq")
        command = [sys.executable, *entry, *map(str, args)]
        environment = {**os.environ, "PYTHONWARNINGS": "error", "PYTHONUTF8": "1", **dict(env)}
        super().__init__(command, bufsize=0, env=environment, **{**pipes, **options})

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    def finish(self, code=0, input=None):
        out, err = self.communicate(input if self.stdin else None, timeout=30)
        output = Output(out, (err or b"").decode().replace(os.linesep, "\n"))
        assert self.returncode == code, output.err
        assert "Traceback" not in output.err
        return output


class Terminal:
    """A pseudo-terminal. Give ``device`` to a program."""

    def __init__(self):
        import fcntl
        import struct
        import termios

        self._screen, self.device = os.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._screen)
        os.close(self.device)

    def fileno(self):
        return self._screen

    def has_output(self):
        return bool(select.select([self], [], [], 0)[0])

    def type(self, keys):
        os.write(self._screen, keys)


def read_until(stream, wanted):
    """Return what has been read, once it holds ``wanted``."""
    seen = b""
    while wanted not in seen:
        reading = in_background(os.read, stream.fileno(), 65536)
        assert wait([reading], 15).done, f"no {wanted} in {seen}"
        more = reading.result()
        assert more, f"no {wanted} in {seen}"
        seen += more
    return seen


def tcp(cluster):
    return [f"--nsqd={node.tcp_address}" for node in cluster.nsqds]


def both(cluster):
    """Name the HTTP ports too. In a test cluster, the next port may be a stranger's."""
    return [*tcp(cluster), *(f"--nsqd-http={node.http_address}" for node in cluster.nsqds)]


def lookupd(cluster):
    return [f"--lookupd={node.http_address}" for node in cluster.lookupds]
