"""Work on jobs with eight threads until SIGTERM. A job that keeps failing goes to "jobs.dead".

NSQLOOKUPD_HTTP_ADDRESSES=127.0.0.1:4161 MAX_ATTEMPTS=5 python threaded_worker.py
"""

import json
import logging
import os

import simplensq

logging.basicConfig(level=logging.INFO)


def handle(message: simplensq.Message) -> None:
    job = json.loads(message.body)
    logging.info("resized %s", job["image"])


with simplensq.Client.from_env() as nsq:
    attempts = int(os.environ.get("MAX_ATTEMPTS", 5))
    jobs = nsq.subscribe("jobs", "resizer", max_attempts=attempts, dead_letter="jobs.dead")
    jobs.run(handle, workers=8)
