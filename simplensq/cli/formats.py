"""A message as a line of output, without its newline."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from functools import partial
from operator import itemgetter

from simplensq import Message
from simplensq.cli import terminal
from simplensq.cli.sink import Sink
from simplensq.dead_letters import as_json_fields


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "write JSON Lines, which lose nothing of any body"
    parser.add_argument("--json", action="store_true", help=meaning)


def choose(as_json: bool, sink: Sink) -> Callable[[Message], bytes]:
    if as_json:
        return _json
    if sink.is_terminal:
        return partial(_escaped, sink.encoding)
    return itemgetter(1)


def _json(message: Message) -> bytes:
    """The result is printable ASCII, so it is safe on a terminal too."""
    return json.dumps(as_json_fields(message)).encode()


def _escaped(encoding: str, message: Message) -> bytes:
    text = terminal.escape(message.body.decode(errors="backslashreplace"))
    return text.encode(encoding, "backslashreplace")
