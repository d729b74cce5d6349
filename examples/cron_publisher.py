"""Report free disk space: silent if nsqd confirms it, one line for cron to mail if not.

*/5 * * * * NSQD_TCP_ADDRESSES=nsq1,nsq2 python cron_publisher.py / /var
"""

import json
import shutil
import sys

import simplensq

reports = [
    json.dumps({"path": path, "free": shutil.disk_usage(path).free}) for path in sys.argv[1:]
]

try:
    with simplensq.Client.from_env() as nsq:
        nsq.publish_many("disk_space", reports)
except simplensq.PublishError as error:
    sys.exit(f"disk space was not reported: {error}")
