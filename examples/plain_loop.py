"""Publish three messages and read them back.

NSQD_TCP_ADDRESSES=127.0.0.1:4150 python plain_loop.py
"""

import simplensq

with simplensq.Client.from_env() as nsq:
    nsq.publish_many("greetings", ["hello", "bonjour", "hola"])

    for message_id, body in nsq.subscribe("greetings", "printer", limit=3):
        print(body.decode())
        nsq.finish(message_id)
