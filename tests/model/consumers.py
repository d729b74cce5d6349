"""The real consumer, with the model's clock in place of its select loop and its threads."""

import math
import threading
from collections import deque
from functools import partial
from itertools import repeat
from types import SimpleNamespace

from simplensq import Client, ConnectError, NSQError, subscription
from simplensq._consumer.acks import Held
from simplensq._consumer.consumer import Consumer
from simplensq._consumer.options import Options
from simplensq._consumer.poller import LookupdPoller
from simplensq._net.transport import Transport
from simplensq._wire import commands
from simplensq._wire.handshake import Terms
from simplensq._wire.stream import Stream
from tests.model.network import Socket

WAKE_UP = 0.00005  # Seconds for one thread to wake another.


class IOLoop:
    """It runs one consumer, and gives it turns as the real loop would."""

    read_buffer = memoryview(bytearray(1 << 20))

    def __init__(self, world):
        self.lock = threading.RLock()
        self.consumer = None
        self.turns = 0
        self._world = world
        self._ready = {}
        self._turn_at = math.inf

    def __contains__(self, consumer):
        return consumer is self.consumer

    def add(self, consumer):
        self.consumer = consumer
        self.wake(consumer)

    def remove(self, consumer):
        self.consumer = None

    def call_locked(self, function, *args):
        return function(*args)

    def is_current(self):
        return True

    def wake(self, handler=None):
        self._turn_in(WAKE_UP)

    def watch(self, sock, handler, data, write):
        sock.on_readable = lambda: (self._ready.setdefault(data), self.wake())

    def unwatch(self, sock):
        sock.on_readable = None

    def _turn_in(self, seconds):
        if (time := self._world.now + seconds) < self._turn_at:
            self._turn_at = time
            self._world.after(seconds, partial(self._turn, time))

    def _turn(self, time):
        if time == self._turn_at and self.consumer:
            ready, self._ready, self._turn_at = list(self._ready), {}, math.inf
            self.turns += 1
            due = self.consumer.turn(self._world.now, ready)
            self._turn_in(max(due - self._world.now, WAKE_UP))


class Killed(Exception):
    """A job that raises this ends its process at once."""


class Process:
    """A consumer with `workers` loops.

    `job(body)` returns the seconds that the work takes, and whether it succeeds. If that is None,
    the message is neither finished nor requeued.
    """

    def __init__(self, world, job=lambda body: (0, True), workers=1, channel="c", **options):
        self.world, self._job = world, job
        self.ioloop = IOLoop(world)
        self.outcomes = []
        """How each loop has ended: None, or an error."""
        self.left_at_end = 0
        self.is_alive = True
        self._sockets = []
        if "max_attempts" in options:
            options["dead_letter"] = lambda message: world.dead_letters.append(message.body)
        dialer = Client([node.address for node in world.nodes])._dialer
        dialer.subscriber = self._connect
        shared = SimpleNamespace(
            dialer=dialer,
            ioloop=self.ioloop,
            held=Held(self.ioloop),
            poller=LookupdPoller(dialer, self.ioloop),
            connector=SimpleNamespace(submit=self._submit),
        )
        defaults = Client.subscribe.__kwdefaults__
        self.consumer = Consumer(Options("t", channel, **defaults | options), shared, publish=None)
        self.consumer.buffer.quorum = workers
        self.subscription = subscription.Subscription(self.consumer)
        for _ in range(workers):
            self._start_loop()

    def kill(self):
        self.is_alive = False
        self.ioloop.consumer = None
        for sock in self._sockets:
            sock.close()

    def _start_loop(self):
        def resume():
            while self.is_alive:
                try:
                    message = next(loop)
                except (StopIteration, NSQError) as end:
                    self.outcomes.append(end if isinstance(end, NSQError) else None)
                    for node in self.world.nodes:
                        stranded = {each.body for each in node.in_flight.values() if each.excuses}
                        self.left_at_end += len(node.queue) + len(stranded - self.world.done.keys())
                    return None
                if message is None:
                    return None
                self.world.tries[message.body] += 1
                self.world.calls.append((self.world.now, message.body, message.attempts))
                try:
                    seconds, succeeds = self._job(message.body)
                except Killed:
                    return self.kill()
                if seconds:
                    return self.world.after(seconds, partial(go_on, message, succeeds))
                self._acknowledge(message, succeeds)
            return None

        def go_on(message, succeeds):
            if self.is_alive:
                self._acknowledge(message, succeeds)
                resume()

        loop = self.subscription.poll(lambda: self.world.after(WAKE_UP, resume))
        resume()

    def _acknowledge(self, message, succeeds):
        if succeeds:
            self.world.done.setdefault(message.body, self.world.now)
            message.finish()
        elif succeeds is not None:
            message.requeue()

    def _submit(self, address, attempt):
        def run():
            try:
                attempt.report(attempt.connect())
            except NSQError as error:
                attempt.report(error)

        handshake = 3 * self.world.nodes[address.port - 1].link.path.round_trip
        self.world.after(handshake, lambda: self.is_alive and run())

    def _connect(self, address, *details):
        node = self.world.nodes[address.port - 1]
        if not node.is_up:
            raise ConnectError(f"nsqd {address}: connection refused") from ConnectionRefusedError()
        self._sockets.append(Socket(node))
        connection = Transport(address, self._sockets[-1], 1 << 20)
        connection.terms = Terms(node.max_rdy, node.msg_timeout)
        connection.round_trip = node.link.path.round_trip
        return connection


class FixedRdy:
    """The simplest consumer, which sets RDY once on each node. It is what tuning must match."""

    def __init__(self, world, seconds_each):
        self._world, self._seconds_each = world, seconds_each
        self._waiting, self._is_working = deque(), False
        for node in world.nodes:
            world.after(3 * node.link.path.round_trip, partial(self._subscribe, node))

    def _subscribe(self, node):
        sock = Socket(node)
        sock.on_readable = partial(self._read, sock, Stream(1 << 20))
        sock.send(commands.rdy(node.max_rdy // len(self._world.nodes)))

    def _read(self, sock, stream):
        for read in stream.frames(sock.recv(1 << 30)):
            self._waiting += zip(repeat(sock), read.ids, read.bodies)
        self._work()

    def _work(self):
        if self._waiting and not self._is_working:
            self._is_working = True
            self._world.after(self._seconds_each, partial(self._finish, *self._waiting.popleft()))

    def _finish(self, sock, message_id, body):
        self._is_working = False
        self._world.done.setdefault(body, self._world.now)
        sock.send(commands.fin([message_id.decode()]))
        self._work()
