"""Removing servers even if this process is killed, with no signal handler of ours in it.

One helper process is told what would have to be undone. Its input ends when this process does,
however that happens, and it then makes the calls that have not been cancelled.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from simplensq._runtime import hooks

# A call stays pickled until it is needed, so that the helper usually imports nothing.
_PROGRAM = """
import contextlib, pickle, sys
calls = {}
with contextlib.suppress(EOFError, pickle.UnpicklingError):
    while True:
        key, calls[key] = pickle.load(sys.stdin.buffer)
for call in filter(None, reversed(calls.values())):
    with contextlib.suppress(Exception):
        pickle.loads(call)()
"""


class _Helper:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        hooks.reset_after_fork(self)
        atexit.register(self._end)  # Clusters register later, and so are closed before this.

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._end()  # The helper is not this process's child, so this does not wait.

    def send(self, key: int, call: bytes | None) -> None:
        with self._lock, suppress(BrokenPipeError):  # If it was killed, the tests go on without it.
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # A signal to the whole process group must not end it.
            )
            assert self._process.stdin
            pickle.dump((key, call), self._process.stdin)

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            process.communicate()


_helper, _keys = _Helper(), count()


def if_killed(function: Callable[..., object], *args: object) -> Callable[[], None]:
    """Have a call made if this process ends first. Return a function that cancels that."""
    key = next(_keys)
    _helper.send(key, pickle.dumps(partial(function, *args)))
    return partial(_helper.send, key, None)
