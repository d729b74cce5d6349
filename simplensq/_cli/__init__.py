"""The ``simplensq`` command.

Each command is a module of ``commands`` with ``configure(parser)`` and ``run(args)``, and is
imported only when it is asked for. It ends by returning, or by raising what ``failures`` turns
into a line and an exit code.
"""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Sequence

from simplensq import NSQError, __version__
from simplensq._cli import signals, terminal
from simplensq._cli.arguments import Parser
from simplensq._cli.failures import Exit, Failure, explain
from simplensq._cli.output import Output

_COMMANDS = {
    "pub": ("publish arguments, lines or a whole file", "pub orders --file orders.txt"),
    "sub": ("take messages from a channel and print them", "sub orders billing -n 100"),
    "run": ("run a command for each message", "run jobs work --duration 50 -- ./job.sh"),
    "tail": ("watch a topic, taking nothing from its consumers", "tail orders --json"),
    "peek": ("print waiting messages and leave them there", "peek orders billing -n 5"),
    "move": ("move a channel's messages to a topic", "move orders.dead c --to orders --unwrap"),
    "spool": ("show or send what pub kept through an outage", "spool status orders.db"),
    "stats": ("show the topics and channels of all nodes", "stats --watch"),
    "topic": ("create, delete, empty, pause or unpause a topic", "topic pause orders"),
    "channel": ("do the same to a channel", "channel empty orders billing --yes"),
    "serve": ("run an in-memory nsqd and nsqlookupd for local work", "serve"),
    "compose": ("print a Compose file for a small NSQ cluster", "compose > compose.yaml"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    signals.install()
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except (Failure, NSQError, ValueError, signals.Interrupted) as error:
        failure = explain(error)
        for line in failure.lines:
            terminal.report(line)
        return failure.code
    return 0


def _run(argv: list[str]) -> None:
    name = argv[0] if argv else None
    if name in ("-h", "--help"):
        Output().print(_overview())
    elif name == "--version":
        Output().print(f"simplensq {__version__}")
    elif name in _COMMANDS:
        module = "manage" if name in ("topic", "channel") else name
        command = importlib.import_module(f"{__name__}.commands.{module}")
        parser = Parser(f"simplensq {name}", command.__doc__, command.EXAMPLES)
        parser.set_defaults(command=name)
        command.configure(parser)
        _collect_less_garbage()
        command.run(parser.parse(argv[1:]))
    else:
        raise Failure(Exit.USAGE, f"begin with a command: {', '.join(_COMMANDS)}; see --help")


def _collect_less_garbage() -> None:
    gc.freeze()  # Searching the loaded modules for cycles at exit is a tenth of a short run.
    gc.set_threshold(10_000)  # With the default, each batch of messages starts a collection.


def _overview() -> str:
    lines = ["usage: simplensq COMMAND [ARGUMENT ...] [OPTION ...]", "", "commands:"]
    lines += (f"  {name:9}{summary}" for name, (summary, _) in _COMMANDS.items())
    lines += ["", "examples:"]
    lines += (f"  simplensq {example}" for _, example in _COMMANDS.values())
    lines += ["", "exit codes:"]
    lines += (f"  {code.value:<5}{code.name.lower().replace('_', ' ')}" for code in Exit)
    lines += ["", "'simplensq COMMAND --help' lists a command's options."]
    return "\n".join(lines)
