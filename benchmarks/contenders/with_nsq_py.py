"""nsq-py, a select loop in the caller's thread."""

from nsq.client import Client
from nsq.reader import Reader

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, Job
from benchmarks.contenders.meter import Meter


def consume(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    for message in Reader(
        job.topic.encode(),
        CHANNEL.encode(),
        nsqd_tcp_addresses=job.addresses,
        max_in_flight=MAX_IN_FLIGHT,
        **job.features,
    ):
        handle(message.body)
        message.fin()


def publish(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic.encode(), job.bodies()
    meter.start()
    client = Client(nsqd_tcp_addresses=job.addresses)
    for body in bodies:
        client.pub(topic, body)
    meter.stop()


def publish_lists(job: Job, meter: Meter) -> None:
    topic, lists = job.topic.encode(), job.lists()
    meter.start()
    client = Client(nsqd_tcp_addresses=job.addresses)
    for bodies in lists:
        client.mpub(topic, *bodies)
    meter.stop()
