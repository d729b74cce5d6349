"""gnsq, on gevent."""

import gnsq

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, Job
from benchmarks.contenders.meter import Meter


def consume(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    gnsq.Consumer(
        job.topic,
        CHANNEL,
        job.addresses,
        message_handler=lambda consumer, message: handle(message.body),
        max_in_flight=MAX_IN_FLIGHT,
        tls_options={},
        **job.features,
    ).start()


def publish(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    producer = gnsq.Producer(job.addresses)
    producer.start()
    for body in bodies:
        producer.publish(topic, body)
    meter.stop()


def publish_lists(job: Job, meter: Meter) -> None:
    lists = job.lists()
    meter.start()
    producer = gnsq.Producer(job.addresses)
    producer.start()
    for bodies in lists:
        producer.multipublish(job.topic, bodies)
    meter.stop()
