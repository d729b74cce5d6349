"""Both ends of the topic "orders". A message is the id of an order."""

from django.db import close_old_connections, transaction

import simplensq
from shop.models import Order

nsq = simplensq.Client.from_env()


def place_order(item: str) -> Order:
    """A message that was sent before the commit could reach a worker before its row exists."""
    order = Order.objects.create(item=item)
    transaction.on_commit(lambda: nsq.publish("orders", str(order.id)))
    return order


def invoice(message: simplensq.Message) -> None:
    """Like a request, a job begins and ends by dropping connections that are broken or old."""
    close_old_connections()
    try:
        Order.objects.get(id=int(message.body)).set_total()
    finally:
        close_old_connections()
