"""Warnings, questions and progress bars. They all go to standard error."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TextIO

from simplensq._cli.failures import WORDING
from simplensq._hints import Text
from simplensq._runtime.clock import monotonic

if TYPE_CHECKING:
    from tqdm import tqdm

# What can drive a terminal, break a line or reverse the order of text. A tab is harmless.
_CONTROLS = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_LONG_WORK = 0.5  # Seconds.


def escape(text: str) -> str:
    """Spell out control characters as Python does."""
    return re.sub(_CONTROLS, lambda match: ascii(match[0])[1:-1], text)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def report(line: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # There is no other place to report this.
            sys.stderr.write(f"simplensq: {escape(line)}\n")


def show_log(level: str) -> None:
    """Print what the library logs at this level and above. A second call does nothing."""
    import logging

    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            args = tuple(
                Text(each).worded(WORDING) if isinstance(each, Text | Exception) else each
                for each in record.args or ()
            )
            line = record.msg % args if args else record.msg
            if record.exc_info and (cause := record.exc_info[1]):
                line += f": {Text(cause).worded(WORDING)}"
            report(line)

    log = logging.getLogger("simplensq")
    if not log.handlers:
        log.addHandler(StderrHandler())
        log.setLevel(level)


def can_ask() -> bool:
    return is_terminal(sys.stdin) and is_terminal(sys.stderr)


def confirm(question: str) -> bool:
    print(f"{escape(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


class Progress:
    """A progress bar that appears if the work takes long, and is removed at the end.

    There is none if ``data``, the stream being worked on, needs the terminal for itself.
    """

    def __init__(self, data: TextIO | None, unit: str, total: int | None) -> None:
        self._wanted = is_terminal(sys.stderr) and not is_terminal(data)
        self._due = monotonic() + _LONG_WORK
        self._unit = unit
        self._total = total
        self._bar: tqdm[NoReturn] | None = None

    def update(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._wanted and monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(
                total=self._total,
                initial=done,
                unit=self._unit,
                unit_scale=True,
                miniters=1,
                leave=False,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
