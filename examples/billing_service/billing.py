"""A service that reads orders and publishes an invoice for each. Its topic names are fixed.

NSQLOOKUPD_HTTP_ADDRESSES=localhost:4161 python billing.py
"""

import json

import simplensq

PRICES = {"teapot": 30, "cup": 4}


def handle(message, publish):
    with message:
        order = json.loads(message.body)
        if order["item"] not in PRICES:
            raise simplensq.Reject(f"we do not sell {order['item']!r}")
        if order["count"] > 0:
            total = PRICES[order["item"]] * order["count"]
            publish("invoices", json.dumps({"order": order["id"], "total": total}))


def main():
    with simplensq.Client.from_env() as nsq:
        orders = nsq.subscribe("orders", "billing", dead_letter="orders.dead", all_nodes=True)
        orders.run(lambda message: handle(message, nsq.publish))


if __name__ == "__main__":
    main()
