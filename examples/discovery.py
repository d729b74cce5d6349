"""Empty every topic under "orders.", on whichever nodes lookupd knows.

python discovery.py 127.0.0.1:4161
"""

import sys

import simplensq


def show(event: simplensq.Event) -> None:
    print(event.kind, event.error or event.address, file=sys.stderr)


with simplensq.Client(lookupd=sys.argv[1:], on_event=show) as nsq:
    for message in nsq.subscribe("orders.>", "audit", idle_timeout=0.5):
        with message:
            print(message.topic, message.nsqd, message.body)
