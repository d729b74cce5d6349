"""A shop takes orders, and asks a warehouse to reserve the goods.

Each would be a program of its own; they share this one to keep the example short.

NSQLOOKUPD_HTTP_ADDRESSES=127.0.0.1:4161 python two_services.py
"""

from typing import Any

from simplensq import Bus, Client, RemoteError

stock = {"teapot": 1}


def reserve(item: str) -> int:
    if not stock.get(item):
        raise LookupError(f"no {item} left")
    stock[item] -= 1
    return stock[item]


def take_order(order: Any, subject: str) -> None:
    try:
        left = shop.request("stock.reserve", order["item"])
        print(f"sold a {order['item']}; {left} left")
    except RemoteError as error:
        print(f"turned an order down: {error}")
        shop.stop()


with Client.from_env() as nsq, Bus(nsq) as warehouse, Bus(nsq, group="shop") as shop:
    warehouse.listen("stock.reserve", reserve)
    warehouse.start()

    shop.process("order.placed", take_order)
    for _ in range(2):
        shop.publish("order.placed", {"item": "teapot"})
    shop.run()
