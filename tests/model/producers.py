"""The real producer on the model's clock. Its calls run the world for as long as they block."""

from simplensq import Client
from simplensq._net import sockets
from simplensq._producer import pool
from simplensq._runtime import tasks
from tests.model.network import Socket


def make_producer(world, **options):
    """Return a client of all the nodes. What it would do on another thread, it does at once."""

    def connect(routes, deadline):
        node = world.nodes[routes[0][1][1] - 1]
        world.run(node.link.path.round_trip)
        if not node.is_up:
            raise ConnectionRefusedError
        return Socket(node)

    patch = world.monkeypatch.setattr
    patch(sockets, "connect", connect)
    patch(pool, "sleep", world.run)
    patch(tasks, "spawn", lambda name, target, *args: target(*args))
    return Client([node.address for node in world.nodes], **options)
