"""An argument parser whose errors are one line, and the types of its values."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from simplensq._cli.failures import Exit, Failure
from simplensq._cli.output import Output
from simplensq._runtime import checks
from simplensq._settings import LARGEST_SPOOL_LIMIT

_Number = TypeVar("_Number", int, float)
_END_OF_OPTIONS = "--\0"  # It stands for "--", so that no option takes its value from beyond that.


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, examples: str) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=f"examples:{examples}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=100),
            allow_abbrev=False,  # A new option must not break a crontab.
        )
        self.add_argument(_END_OF_OPTIONS, action="store_true", help=argparse.SUPPRESS)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        """Take options and positionals in any order. Everything after ``--`` is positional."""
        # Before Python 3.13, intermixed parsing drops "--". No real argument holds a NUL, so
        # one in front hides a dash from argparse, and ``word`` takes it off again.
        end = argv.index("--") if "--" in argv else len(argv)
        args, unknown = self.parse_known_intermixed_args(
            [*argv[:end], _END_OF_OPTIONS, *(f"\0{argument}" for argument in argv[end + 1 :])]
        )
        # No value is quoted, in case somebody has tried to give a secret as an argument.
        if options := [text.partition("=")[0] for text in unknown if text.startswith("-")]:
            self.error(f"there is no option {options[0]}")
        if unknown:
            self.error("too many arguments")
        return args

    def print_help(self, file: object = None) -> None:
        Output().print(self.format_help().rstrip())

    def error(self, message: str) -> NoReturn:
        raise Failure(Exit.USAGE, f"{message}; see '{self.prog} --help'")


def add_end_options(parser: argparse.ArgumentParser, idle_timeout: float | None = None) -> None:
    """Add the options that end the loop over a channel."""
    add = parser.add_argument
    idle = "end after this long without a message" + " (default: %(default)s)" * bool(idle_timeout)
    add("-n", "--count", type=count, metavar="N", help="end after this many messages")
    add("--idle-timeout", type=seconds, default=idle_timeout, metavar="SECONDS", help=idle)
    add("--duration", type=seconds, metavar="SECONDS", help="end after this long")


def word(text: str) -> str:
    """The type of every positional argument."""
    return text.removeprefix("\0")


def word_after_dashes(text: str) -> str:
    """The type of another program's arguments, whose options must not be taken for ours."""
    if word(text) == text:
        raise argparse.ArgumentTypeError("put -- before it")
    return word(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str, most: int = LARGEST_SPOOL_LIMIT) -> int:
    return _checked(partial(checks.integer, most=most), count(text))


def seconds(text: str) -> float:
    return _checked(checks.seconds, float(text))


def timeout(text: str) -> float:
    return _checked(checks.timeout, float(text))


def _checked(check: Callable[[str, _Number], _Number], value: _Number) -> _Number:
    """Apply one of the library's checks. argparse puts the option's name before the reason."""
    try:
        return check("it", value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
