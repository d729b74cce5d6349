"""Publish each BODY, or else each line of the input. Exit 0 if all are confirmed or spooled."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Generator
from contextlib import closing
from itertools import filterfalse

from simplensq import PublishError
from simplensq._cli import servers, signals
from simplensq._cli.arguments import count, positive, seconds, word
from simplensq._cli.failures import Exit, Failure, explain
from simplensq._cli.input import Input, Lines, read_lines, too_long
from simplensq._cli.terminal import Progress
from simplensq._settings import SPOOL_LIMIT

EXAMPLES = """
  simplensq pub orders '{"id": 7}' --nsqd 127.0.0.1:4150
  simplensq pub orders '{"id": 8}' --spool /var/spool/orders.db
  tail -f app.log | simplensq pub logs
  simplensq pub images --whole --file photo.jpg
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("bodies", type=word, metavar="BODY", nargs="*", default=[])
    add("-f", "--file", action="append", help="read this instead of standard input")
    add("--whole", action="store_true", help="send the input as one message, byte for byte")
    add("--encoding", type=_encoding, help="of the lines, which are sent as UTF-8 (default: utf-8)")
    add("--delay", type=seconds, default=0, metavar="SECONDS", help="before consumers get them")
    add(
        "--max-size",
        type=count,
        default=1 << 20,
        metavar="BYTES",
        help="refuse a longer line or --whole input (default: %(default)s, as nsqd does)",
    )
    add("--spool", metavar="PATH", help="keep messages in this file while no nsqd confirms them")
    add(
        "--spool-limit",
        type=positive,
        default=SPOOL_LIMIT,
        metavar="BYTES",
        help="the most that the spool may hold (default: 1 GiB)",
    )
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    _check(args)
    confirmed = 0
    nsq = servers.Servers(args).client(spool=args.spool, spool_limit=args.spool_limit)
    with nsq, closing(_read(args)) as chunks:
        nsq.publish_many(args.topic, [])  # Checks the name without waiting for input.
        try:
            for chunk in chunks:
                bodies = chunk.bodies
                if not (args.bodies or args.whole):
                    bodies = list(filterfalse(bytes.isspace, filter(None, bodies)))
                with signals.postponed():
                    confirmed += nsq.publish_many(args.topic, bodies, delay=args.delay)
        except PublishError as error:
            progress = f"{confirmed + error.confirmed} confirmed"
            if not args.whole:
                unit = "body" if args.bodies else "line"
                progress += f"; the first unconfirmed is {unit} {_first_unconfirmed(chunk, error)}"
            raise explain(error).adding(progress) from None
        except (Failure, signals.Interrupted) as error:
            raise explain(error).adding(f"{confirmed} confirmed") from None


def _check(args: argparse.Namespace) -> None:
    if args.bodies and (args.file or args.whole or args.encoding):
        raise Failure(Exit.USAGE, "--file, --whole and --encoding do not go with a BODY")
    if args.whole and args.encoding:
        raise Failure(Exit.USAGE, "--whole sends bytes as they are, so it takes no --encoding")
    if args.file and len(args.file) > 1:
        raise Failure(Exit.USAGE, "give one --file, or pipe several through cat")
    if not all(args.bodies):
        raise Failure(Exit.USAGE, "a BODY is empty, and nsqd takes no empty message")


def _read(args: argparse.Namespace) -> Generator[Lines, None, None]:
    if args.bodies:
        yield Lines(1, list(map(os.fsencode, args.bodies)))
        return
    with closing(Input(args.file[0] if args.file else "-")) as source:
        if args.whole:
            yield Lines(1, [_whole(source, args.max_size)])
            return
        with closing(Progress(None if args.file else sys.stdin, "B", source.size)) as progress:
            for lines in read_lines(source, args.encoding or "utf-8", args.max_size):
                yield lines
                progress.update(source.position)


def _whole(source: Input, limit: int) -> bytes:
    body = bytearray()
    for chunk in source:
        body += chunk
        if len(body) > limit:
            raise too_long("the input", limit)
    if not body:
        raise Failure(Exit.BAD_INPUT, "the input is empty, and nsqd takes no empty message")
    return bytes(body)


def _first_unconfirmed(chunk: Lines, error: PublishError) -> int:
    unconfirmed = {body for _, body in error.unconfirmed}
    numbered = enumerate(chunk.bodies, chunk.first)
    return next((number for number, body in numbered if body in unconfirmed), chunk.first)


def _encoding(name: str) -> str:
    try:
        "text".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name
