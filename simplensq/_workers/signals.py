"""The signal handlers of workers. A forked child gets the default actions back."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_SIGTERM_EXIT = 128 + signal.SIGTERM  # A shell reports this code for a process that it has ended.

_installed: dict[int, Callable[..., None]] = {}
_blocked_for_fork: dict[int, Iterable[int]] = {}  # By the thread that is forking.


class ExitNow(SystemExit):
    """A second SIGTERM has come, so nothing waits for the running handlers."""


@contextmanager
def handling_sigterm(stop: Callable[[], None], close: Callable[[], None]) -> Iterator[None]:
    """Make SIGTERM call ``stop``, and then ``close`` and exit once the block has ended.

    This does nothing on other threads, or if the program has chosen an action of its own.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    has_come = False

    def on_sigterm(*_: object) -> None:
        nonlocal has_come
        if has_come:
            raise ExitNow(_SIGTERM_EXIT)
        has_come = True
        stop()

    try:
        _install(signal.SIGTERM, on_sigterm)
        yield
    finally:
        try:
            if has_come:
                close()
        finally:
            _restore(signal.SIGTERM)
    if has_come:
        raise SystemExit(_SIGTERM_EXIT)


def leave_to_parent() -> None:
    """Make this process work on through Ctrl-C and SIGTERM. Its parent decides when it stops."""
    for number in signal.SIGINT, signal.SIGTERM:
        _install(number, lambda *_: None)  # The handler's subprocesses would inherit SIG_IGN.


def _install(number: int, handler: Callable[..., None]) -> None:
    _installed[number] = handler
    signal.signal(number, handler)


def _restore(number: int) -> None:
    """Restore the default action, unless the program has chosen another meanwhile."""
    if (ours := _installed.get(number)) and signal.getsignal(number) is ours:
        is_ctrl_c = number == signal.SIGINT
        signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
    _installed.pop(number, None)


if sys.platform != "win32":

    def _block() -> None:
        """Python drops a signal that reaches a child before its fork hooks have run."""
        numbers = set(_installed)
        already = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        _blocked_for_fork[threading.get_ident()] = numbers - already

    def _unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _blocked_for_fork.pop(threading.get_ident(), ()))

    def _restore_in_child() -> None:
        for number in list(_installed):
            _restore(number)
        _unblock()

    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_in_child)
