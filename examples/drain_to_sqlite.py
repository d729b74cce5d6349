"""Move a topic's backlog into SQLite, one transaction for each batch.

NSQLOOKUPD_HTTP_ADDRESSES=127.0.0.1:4161 python drain_to_sqlite.py events events.db
"""

import sqlite3
import sys
from contextlib import closing

import simplensq

topic, path = sys.argv[1:]

with simplensq.Client.from_env() as nsq, closing(sqlite3.connect(path)) as database:
    database.execute("CREATE TABLE IF NOT EXISTS messages (id TEXT PRIMARY KEY, body BLOB)")
    for batch in nsq.subscribe(topic, "sqlite", idle_timeout=0.5).batches(1000, wait=0.2):
        # The commit comes first, and the batch is finished only if it succeeded. A message
        # that is delivered twice has the same id, so the table holds it once.
        with batch, database:
            database.executemany("INSERT OR IGNORE INTO messages VALUES (?, ?)", batch)
