"""A check that goes on while the main thread waits for messages or for its output."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def every(seconds: float, check: Callable[[], object]) -> Iterator[None]:
    """Call ``check`` on another thread until the block ends, which does not wait for a call."""
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(seconds):
            check()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
