"""Talk to an nsqd that has a certificate from your own CA, and wants a secret.

NSQD_TCP_ADDRESSES=nsq1 NSQ_AUTH_SECRET=... python tls_and_auth.py ca.pem [client.pem client.key]
"""

import ssl
import sys

import simplensq

ca_file, *client_files = sys.argv[1:]
context = ssl.create_default_context(cafile=ca_file)
if client_files:
    context.load_cert_chain(client_files[0], client_files[1])

with simplensq.Client.from_env(tls=context, compression="snappy") as nsq:
    nsq.publish("payments", b"for your eyes only")
    for message_id, body in nsq.subscribe("payments", "ledger", limit=1):
        print(body.decode())
        nsq.finish(message_id)
