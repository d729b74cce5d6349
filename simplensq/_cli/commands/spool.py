"""Show or send the messages that 'pub --spool' or a client has kept through an outage."""

from __future__ import annotations

import argparse
import json
import os

from simplensq import PublishError, SpoolError
from simplensq._cli import servers, terminal
from simplensq._cli.arguments import word
from simplensq._cli.failures import Exit, Failure, explain
from simplensq._cli.output import Output
from simplensq._producer.spool_file import SpoolFile
from simplensq._settings import check_spool
from simplensq.dead_letters import body_field

EXAMPLES = """
  simplensq spool status /var/spool/orders.db
  simplensq spool flush /var/spool/orders.db --nsqd 127.0.0.1:4150
  simplensq spool refused /var/spool/orders.db --discard > refused.jsonl
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", type=word, choices=["status", "flush", "refused"])
    add("path", type=word, metavar="PATH")
    add("--json", action="store_true", help="print one JSON object")
    add("--retry-refused", action="store_true", help="also flush the messages that nsqd refused")
    add("--discard", action="store_true", help="remove the refused messages once they are printed")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    if args.discard and args.action != "refused":
        raise Failure(Exit.USAGE, "--discard goes with 'spool refused'")
    file = SpoolFile(check_spool(args.path), limit=0, timeout=args.timeout)
    file.check()
    if not os.path.exists(file.path):
        terminal.report(f"there is no {file.path}; a spool is created at the first outage")
    if args.action == "status":
        _show(file.status()._asdict(), args.json)
    elif args.action == "refused":
        _print_refused(file, args.discard)
    else:
        _flush(file, args)


def _flush(file: SpoolFile, args: argparse.Namespace) -> None:
    refused_before = 0 if args.retry_refused else file.status().refused
    with servers.Servers(args).client(spool=args.path) as nsq:
        assert nsq.spool is not None
        try:
            sent = nsq.spool.flush(retry_refused=args.retry_refused)
        except PublishError as error:
            progress = f"{error.confirmed} sent"
            if not isinstance(error.__cause__, SpoolError):
                progress += f", {len(nsq.spool)} waiting"
            raise explain(error).adding(progress) from None
    _show({"sent": sent}, args.json)
    if (refused := file.status().refused) > refused_before:
        raise Failure(Exit.REFUSED, f"{refused} message(s) were refused; see 'spool refused'")


def _print_refused(file: SpoolFile, discard: bool) -> None:
    output = Output()
    for step in file.refused():
        for _, row, reason in step:
            fields = {"topic": row.topic, "reason": reason}
            bodies = row.bodies() or [row.packed]  # A damaged record is printed as it is.
            output.print("\n".join(json.dumps(fields | body_field(body)) for body in bodies))
        if discard:
            while not output.deliver(1):  # The reader of a pipe may exit before it takes the lines.
                pass
            output.sync()
            file.discard_refused(step)


def _show(fields: dict[str, object], as_json: bool) -> None:
    lines = (f"{name}: {value}" for name, value in fields.items() if value is not None)
    Output().print(json.dumps(fields) if as_json else "\n".join(lines))
