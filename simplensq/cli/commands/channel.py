"""Create, delete, empty, pause or unpause a channel on every node.

Creating a channel creates its topic too.
"""

from __future__ import annotations

import argparse

from simplensq.cli import actions

EXAMPLES = """
  simplensq channel create orders billing --lookupd 127.0.0.1:4161
  simplensq channel empty orders billing --yes
"""


def configure(parser: argparse.ArgumentParser) -> None:
    actions.configure(parser, "topic", "channel")


def run(args: argparse.Namespace) -> None:
    actions.run(args, "channel", args.topic, args.channel)
