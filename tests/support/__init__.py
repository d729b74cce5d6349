"""What the tests share: misbehaving peers on loopback, and ways to ask nsqd what happened."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from concurrent.futures import Future

import pytest

CTRL_C_EXIT = -signal.SIGINT if os.name == "posix" else 0xC000013A
"""The return code of a program that ends with KeyboardInterrupt."""


def needs_posix(feature):
    return pytest.mark.skipif(os.name != "posix", reason=f"it needs {feature}")


def eventually(condition, timeout=10):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result


class _Background(Future):
    """It notes whether the test has asked for its outcome."""

    is_read = False

    def result(self, timeout=None):
        self.is_read = True
        return super().result(timeout)

    def exception(self, timeout=None):
        self.is_read = True
        return super().exception(timeout)


_in_background = []


def in_background(function, *args):
    """Run `function` on a thread, and return its future. It must end by the end of the test."""
    future = _Background()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    _in_background.append((thread, future))
    thread.start()
    return future


def join_background():
    """Wait for every thread of `in_background`, and raise any exception that was not read."""
    started, _in_background[:] = _in_background[:], []
    for thread, future in started:
        thread.join(20)
        assert not thread.is_alive(), "a background thread has outlived its test"
        if not future.is_read:
            future.result()


def numbered(count, size=0):
    return [(b"%d" % number).ljust(size, b".") for number in range(count)]


def direct(cluster, *indexes, **options):
    """A client of the nsqds with these indexes, or of all, without lookupd."""
    nodes = [cluster.nsqds[index] for index in indexes] or cluster.nsqds
    return cluster.client(nsqd=[node.tcp_address for node in nodes], **options)


def drain(client, topic, channel="c", **options):
    """Finish all that the subscription yields, and return the bodies."""
    if "limit" not in options:
        options.setdefault("idle_timeout", 0.2)
    bodies = []
    with client.subscribe(topic, channel, **{"idle_timeout": 15, **options}) as messages:
        for message_id, body in messages:
            bodies.append(body)
            client.finish(message_id)
    return bodies


def stored(node, topic):
    """How many messages the node has taken for the topic since it started."""
    stats = node.admin.stats(topic).topic(topic)
    return stats.message_count if stats else 0


def channels(cluster, topic, channel="c"):
    topics = (node.admin.stats(topic).topic(topic) for node in cluster.nsqds)
    return [found for stats in topics if stats and (found := stats.channel(channel))]


def totals(cluster, topic, channel="c"):
    """The channel's counts over all nodes."""
    counts = Counter()
    for stats in channels(cluster, topic, channel):
        for name in ("depth", "in_flight", "deferred", "requeue_count", "timeout_count"):
            counts[name] += getattr(stats, name)
    return counts


def consumers(cluster, topic, channel="c"):
    return [client for stats in channels(cluster, topic, channel) for client in stats.clients]


def python(source, *args, options=()):
    """Start a program, with its output piped."""
    command = [sys.executable, *options, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process, returncode=0, timeout=60):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        raise AssertionError(f"it hung: {process.communicate(timeout=10)}") from None
    assert process.returncode == returncode, err
    return out
