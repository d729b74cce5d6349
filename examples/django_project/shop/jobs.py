"""Both ends of the topic "orders". A message is the id of an order."""

from django.db import close_old_connections, transaction

import simplensq
from shop.models import Order

PRICES = {"teapot": 30, "cup": 4}

nsq = simplensq.Client.from_env()


def place_order(item):
    """A message that was sent before the commit could reach a worker before its row exists."""
    order = Order.objects.create(item=item)
    transaction.on_commit(lambda: nsq.publish("orders", str(order.id)))
    return order


def invoice(message):
    """Like a request, a job begins and ends by dropping connections that are broken or old."""
    close_old_connections()
    try:
        order = Order.objects.get(id=int(message.body))
        if order.item not in PRICES:
            raise simplensq.Reject(f"we do not sell {order.item!r}")
        order.total = PRICES[order.item]
        order.save(update_fields=["total"])
    finally:
        close_old_connections()
