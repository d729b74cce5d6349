"""Run an nsqd and an nsqlookupd on 127.0.0.1, for local work. They keep nothing on disk."""

from __future__ import annotations

import argparse
import time
from contextlib import ExitStack, suppress

from simplensq._cli.arguments import count
from simplensq._cli.failures import Exit, Failure
from simplensq._cli.output import Output
from simplensq._cli.signals import Interrupted
from simplensq.testing.embedded import Nsqd, Nsqlookupd

EXAMPLES = """
  simplensq serve
  simplensq serve --tcp-port 14150 --http-port 14151 --lookupd-tcp-port 0 --lookupd-http-port 0
"""

_PORTS = {
    "--tcp-port": 4150,
    "--http-port": 4151,
    "--lookupd-tcp-port": 4160,
    "--lookupd-http-port": 4161,
}


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "0 picks a free one (default: %(default)s)"
    for option, default in _PORTS.items():
        parser.add_argument(option, type=_port, default=default, metavar="PORT", help=meaning)


def run(args: argparse.Namespace) -> None:
    output = Output()
    with suppress(Interrupted), ExitStack() as running:
        lookupd = Nsqlookupd(_listen(args.lookupd_tcp_port, args.lookupd_http_port))
        _start(lookupd, running)
        registry = f"--lookupd-tcp-address={lookupd.tcp_address}"
        nsqd = Nsqd([*_listen(args.tcp_port, args.http_port), registry])
        _start(nsqd, running)
        output.print(
            f"nsqd        TCP {nsqd.tcp_address}  HTTP {nsqd.http_address}\n"
            f"nsqlookupd  TCP {lookupd.tcp_address}  HTTP {lookupd.http_address}\n"
            "Nothing is kept on disk: every message is lost when this stops. Ctrl-C stops it."
        )
        while True:
            time.sleep(1)


def _start(server: Nsqd | Nsqlookupd, running: ExitStack) -> None:
    try:
        server.start()
    except OSError as error:
        line = f"cannot listen: {error.strerror}; 'simplensq serve --help' lists the port options"
        raise Failure(Exit.OTHER_FAILURE, line) from None
    running.callback(server.stop)


def _listen(tcp_port: int, http_port: int) -> list[str]:
    return [f"--tcp-address=127.0.0.1:{tcp_port}", f"--http-address=127.0.0.1:{http_port}"]


def _port(text: str) -> int:
    if (port := count(text)) > 65535:
        raise argparse.ArgumentTypeError(f"{port} is not from 0 to 65535")
    return port
