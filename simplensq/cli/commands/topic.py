"""Create, delete, empty, pause or unpause a topic on every node.

Emptying drops what the topic has not yet copied to its channels, which keep their own messages.
"""

from __future__ import annotations

import argparse

from simplensq.cli import actions

EXAMPLES = """
  simplensq topic create orders --lookupd 127.0.0.1:4161
  simplensq topic delete orders --yes
"""


def configure(parser: argparse.ArgumentParser) -> None:
    actions.configure(parser, "topic")


def run(args: argparse.Namespace) -> None:
    actions.run(args, "topic", args.topic)
