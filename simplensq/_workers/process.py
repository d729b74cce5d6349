"""One worker process as the operating system sees it: starting, watching and killing it.

It is a new interpreter, because a fork would copy the locks of the parent's running threads.
``multiprocessing.Process`` would import the main script before any of our code runs, so an import
that hangs or fails could be neither tied to the parent's life nor reported.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import spawn

from simplensq._runtime import hooks
from simplensq._runtime.clock import monotonic, sleep
from simplensq._workers.pipe import Pipe

CHECK_INTERVAL = 0.1  # Seconds between two looks at a process, and at the reasons to stop waiting.
_EXIT_INTERVAL = 0.005  # The same for a process that is about to exit.
_KILL_TIMEOUT = 2.0  # A process that is stuck inside the kernel is given up after this long.

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from simplensq._workers.child import main; main(int(sys.argv[1]))"
)


class Process:
    """It leads a process group, so that what its handlers start is killed with it.

    Its standard input is a pipe that the parent keeps open. When that closes, the parent has gone.

    :param check: Called during each wait on ``pipe``. It raises to end the wait.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._parent_pid = os.getpid()
        with ExitStack() as theirs, ExitStack() as ours:
            near, far = socket.socketpair()
            ours.enter_context(near).settimeout(CHECK_INTERVAL)
            theirs.enter_context(far)
            read_end, write_end = os.pipe()
            theirs.callback(os.close, read_end)
            lifeline = ours.enter_context(open(write_end, "wb", buffering=0))
            self._popen = _launch(far.fileno(), read_end)
            if sys.platform == "win32":  # There, a socket must be given to a running process.
                lifeline.write(far.share(self._popen.pid))
            self._files = ours.pop_all()
        self.pipe = Pipe(near, self._check_while_waiting)
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._files.close()  # These copies would hide the parent's end from the process.

    def has_exited(self) -> bool:
        """Tell whether it has exited, also if something else has collected its exit code."""
        self._reap_group()
        return self._popen.poll() is not None

    def kill(self) -> None:
        """Kill it and its group. Any thread may call this."""
        if os.getpid() != self._parent_pid:
            return
        with suppress(OSError):  # They have all exited.
            if sys.platform == "win32":
                self._popen.kill()
            else:
                os.killpg(self._popen.pid, signal.SIGKILL)

    def end(self, grace: float) -> str:
        """Give it ``grace`` seconds to exit, kill what is left, and say how it has ended."""
        self.pipe.close()
        _wait_until(self.has_exited, grace)
        self.kill()
        _wait_until(lambda: self.has_exited() and self._reap_group(), _KILL_TIMEOUT)
        self._files.close()
        if not (code := self._popen.returncode):
            return "exited"  # The code is also 0 if something else has collected it.
        if code > 0:
            return f"exited with code {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def _reap_group(self) -> bool:
        """Collect our children in its group that have exited, and tell whether none is left.

        A parent that is PID 1 inherits the processes that the handlers have left behind.
        """
        if sys.platform != "win32":
            with suppress(ChildProcessError):
                while (exited := os.waitpid(-self._popen.pid, os.WNOHANG))[0]:
                    if exited[0] == self._popen.pid:
                        self._popen.returncode = os.waitstatus_to_exitcode(exited[1])
                return False
        return True

    def _check_while_waiting(self) -> None:
        if self.has_exited():  # A process that C code has forked can keep the pipe open.
            raise EOFError
        self._check()


def _launch(pipe: int, stdin: int) -> subprocess.Popen[bytes]:
    *interpreter, _, _, _ = spawn.get_command_line()  # Its options, without "-c" and what follows.
    command = [*interpreter, "-c", _PROGRAM, str(pipe), *map(str, sys.path)]
    if sys.platform == "win32":
        # A virtual environment's python.exe would start the real one, under another process id.
        environment = os.environ | {"__PYVENV_LAUNCHER__": sys.executable}
        real = getattr(sys, "_base_executable", sys.executable)
        return subprocess.Popen([real, *command[1:]], stdin=stdin, env=environment)
    return subprocess.Popen(command, stdin=stdin, pass_fds=[pipe], start_new_session=True)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        sleep(_EXIT_INTERVAL)
