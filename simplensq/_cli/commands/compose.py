"""Print a Compose file for a small NSQ cluster: two nsqd, an nsqlookupd and nsqadmin."""

from __future__ import annotations

import argparse

from simplensq._cli.output import Output
from simplensq.testing._specs import packaged_compose_file

EXAMPLES = """
  simplensq compose > compose.yaml
"""


def configure(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def run(args: argparse.Namespace) -> None:
    Output().print(packaged_compose_file().read_text(encoding="utf-8").removesuffix("\n"))
