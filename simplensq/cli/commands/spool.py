"""Show or send the messages that 'pub --spool' or a client has kept through an outage."""

from __future__ import annotations

import argparse
import json
import os

from simplensq import PublishError
from simplensq.cli import servers, terminal
from simplensq.cli.arguments import word
from simplensq.cli.failures import Exit, Failure, explain
from simplensq.producer.spool_file import SpoolFile
from simplensq.settings import check_spool

EXAMPLES = """
  simplensq spool status /var/spool/orders.db
  simplensq spool flush /var/spool/orders.db --nsqd 127.0.0.1:4150
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", type=word, choices=["status", "flush"])
    add("path", type=word, metavar="PATH")
    add("--json", action="store_true", help="print one JSON object")
    add("--retry-refused", action="store_true", help="also flush the messages that nsqd refused")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    file = SpoolFile(check_spool(args.path), limit=0)
    file.check()
    if not os.path.exists(file.path):
        terminal.report(f"there is no {file.path}; a spool is created at the first outage")
    status = file.status()
    if args.action == "status":
        _show(status._asdict(), args.json)
        return
    with servers.Servers(args).client(spool=args.path) as nsq:
        assert nsq.spool is not None
        try:
            sent = nsq.spool.flush(retry_refused=args.retry_refused)
        except PublishError as error:
            progress = f"{error.confirmed} sent, {len(nsq.spool)} waiting"
            raise explain(error.__cause__ or error).adding(progress) from None
    _show({"sent": sent}, args.json)
    refused = file.status().refused
    if refused > (0 if args.retry_refused else status.refused):
        raise Failure(Exit.REFUSED, f"{refused} message(s) were refused; see --retry-refused")


def _show(fields: dict[str, object], as_json: bool) -> None:
    lines = (f"{name}: {value}" for name, value in fields.items() if value is not None)
    print(json.dumps(fields) if as_json else "\n".join(lines))
