"""Whole clients against a model of nsqd and of the network, on one thread and a made-up clock.

The consumers and producers are the real ones, from the public call down to the bytes on the
connection. The model stands in for the clock, the select loop, threads, the network and nsqd.

``MODEL_SEEDS=200`` runs the seeded tests on that many seeds, in place of their usual few.
"""

import os


def seeds(usual):
    return range(int(os.environ.get("MODEL_SEEDS", usual)))
