"""NSQ's command-line flags, read into a dataclass that has one field for each."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, get_type_hints

from simplensq._net.addresses import Address

LOOPBACK = "127.0.0.1"

_Options = TypeVar("_Options")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})")


def duration(text: str) -> float:
    """Return the seconds in a Go duration such as ``500ms`` or ``1m30s``."""
    if text != "0" and (not text or _TERM.sub("", text)):
        raise ValueError(text)
    return sum((float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text)), 0.0)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "t", "1")


def address(text: str) -> Address:
    """Parse an address to listen on. Port 0 asks for a free one, and no host means loopback."""
    host, colon, port = text.rpartition(":")
    if not colon or not 0 <= int(port) <= 65535:
        raise ValueError(text)
    return Address(host.strip("[]") or LOOPBACK, int(port))


_READERS: dict[type, Callable[[str], Any]] = {
    Address: address,
    bool: boolean,
    float: duration,
    int: int,
    str: str,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"embedded {self.prog}: {message}")


def parse(program: str, flags: Sequence[str], options: type[_Options], ignored: str) -> _Options:
    """Build ``options`` from ``flags``, and skip the flags that are named in ``ignored``.

    A field named ``max_size`` is set by ``--max-size``. A ``float`` field takes a duration, and
    the flag of a ``list`` field may be repeated.
    """
    if isinstance(flags, str):
        raise TypeError("flags must be a sequence of str, not one str")
    parser = _Parser(
        program, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    fields = get_type_hints(options)
    for name, kind in fields.items():
        flag = "--" + name.replace("_", "-")
        if kind == list[str]:
            parser.add_argument(flag, action="append")
        elif kind is bool or name == "tls_required":  # These may come without a value.
            parser.add_argument(flag, type=_READERS[kind], nargs="?", const="true")
        else:
            parser.add_argument(flag, type=_READERS[kind])
    for name in ignored.split():
        parser.add_argument(f"--{name}", nargs="?")
    given = vars(parser.parse_args(flags))
    return options(**{name: value for name, value in given.items() if name in fields})
