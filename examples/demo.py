"""Start a small cluster, publish to both its nodes, and consume through lookupd."""

from simplensq.testing import Cluster

with Cluster(nsqds=2) as cluster, cluster.client() as nsq:
    print(f"Started nsqlookupd and two nsqd, on the {cluster.backend} backend.")

    for number in range(1, 7):
        nsq.publish("orders", f"order {number}")
    for node in cluster.nsqds:
        print(f"{node.tcp_address} holds {node.admin.stats().topics[0].depth} messages.")

    for message_id, body in nsq.subscribe("orders", "billing", limit=6):
        print(f"Received {body.decode()!r} as {message_id}")
        nsq.finish(message_id)
