"""simplensq, with default options."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import simplensq
from benchmarks.contenders.job import CHANNEL, LIST_LENGTH, Job
from benchmarks.contenders.meter import Meter

_LAZY_IMPORTS = simplensq.Subscription, simplensq.Bus, simplensq.Spool


def _client(job: Job) -> simplensq.Client:
    if job.transport == "plain":
        return simplensq.Client(job.addresses)
    if job.transport == "tls":
        import ssl

        return simplensq.Client(job.addresses, tls=ssl.create_default_context(cafile=job.ca_file))
    return simplensq.Client(job.addresses, compression=job.transport)


def consume(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        for message_id, body in nsq.subscribe(job.topic, CHANNEL):
            handle(body)
            nsq.finish(message_id)


def batches(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        for batch in nsq.subscribe(job.topic, CHANNEL).batches(LIST_LENGTH):
            with batch:
                for message in batch:
                    handle(message.body)


def run(job: Job, meter: Meter, workers: int = 1) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        nsq.subscribe(job.topic, CHANNEL).run(lambda message: handle(message.body), workers=workers)


def run4(job: Job, meter: Meter) -> None:
    run(job, meter, workers=4)


def publish(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    with _client(job) as nsq:
        for body in bodies:
            nsq.publish(topic, body)
        meter.stop()


def pipeline(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    with _client(job) as nsq:
        with nsq.pipeline() as pipe:
            for body in bodies:
                pipe.publish(topic, body)
        meter.stop()


def publish_lists(job: Job, meter: Meter) -> None:
    lists = job.lists()
    meter.start()
    with _client(job) as nsq:
        for bodies in lists:
            nsq.publish_many(job.topic, bodies)
        meter.stop()


def generator(job: Job, meter: Meter) -> None:
    bodies = job.bodies()
    meter.start()
    with _client(job) as nsq:
        nsq.publish_many(job.topic, (body for body in bodies))
        meter.stop()


@contextmanager
def _spool_path() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield os.path.join(folder, "spool.db")


@contextmanager
def _in_an_outage(spool: str) -> Iterator[simplensq.Client]:
    """Yield a client whose only node refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with simplensq.Client(address, spool=spool, timeout=0.01) as nsq:
            yield nsq


def with_spool(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    with _spool_path() as spool:
        meter.start()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            for body in bodies:
                nsq.publish(topic, body)
        meter.pause()
    meter.report()


def into_spool(job: Job, meter: Meter) -> None:
    lists = job.lists()
    with _spool_path() as spool:
        with _in_an_outage(spool) as nsq:
            meter.start()
            for bodies in lists:
                nsq.publish_many(job.topic, bodies)
            meter.pause()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            nsq.spool.flush()
    meter.report()


def flush_spool(job: Job, meter: Meter) -> None:
    with _spool_path() as spool:
        with _in_an_outage(spool) as nsq:
            nsq.publish_many(job.topic, job.bodies())
        meter.start()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            nsq.spool.flush()
        meter.pause()
    meter.report()


def request(job: Job, meter: Meter) -> None:
    values = (body.decode() for body in job.bodies())
    with _client(job) as nsq:
        bus = simplensq.Bus(nsq)
        meter.start()
        for value in values:
            if bus.request(job.topic, value) != value:
                raise ValueError("a request got another's reply")
        meter.stop()
        bus.close()


def listen(job: Job, meter: Meter) -> None:
    with _client(job) as nsq:
        bus = simplensq.Bus(nsq)
        bus.listen(job.topic, lambda value: value)
        bus.run()


def bus(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq, simplensq.Bus(nsq, group=CHANNEL) as bus:
        for subject in job.topic_names:
            bus.process(subject, lambda value, subject: handle(value))
        bus.run()
