"""Keeping a process that a handler has forked from going on as a second worker."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")

generation = 0
"""It is higher in a forked child. It is read for each message, as ``os.getpid`` would be slower."""
_forking_thread = 0


def call(function: Callable[..., _T], *args: object) -> _T:
    """Call a function of the user's. It returns or raises only in the process that has called."""
    before = generation
    try:
        result = function(*args)
    except BaseException as error:
        if generation != before:
            exit_child(error)
        raise
    if generation != before:
        exit_child(None)
    return result


def exit_child(error: BaseException | None) -> None:
    """End this process with the code and the output of a script that has ended with ``error``."""
    if threading.get_ident() != _forking_thread:
        return  # Under gevent, a child also has the greenlets that had nothing to do with the fork.
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif isinstance(code, str):
            print(code, file=sys.stderr)
        flush_output()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):  # It may be missing or closed.
            stream.flush()


def _count() -> None:
    global generation, _forking_thread
    generation, _forking_thread = generation + 1, threading.get_ident()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_count)
