"""The tests of the shop. They use a SQLite file, so that worker processes see the same rows.

pytest
"""

import json
import subprocess
import sys
from pathlib import Path

import django
import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.test import Client as Browser


@pytest.fixture(scope="session", autouse=True)
def _django(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
        patch.setenv("SECRET_KEY", "for tests")
        patch.setenv("SQLITE_FILE", str(tmp_path_factory.mktemp("database") / "shop.sqlite3"))
        patch.delenv("PGDATABASE", raising=False)
        django.setup()
        call_command("migrate", verbosity=0)
        yield
        connections.close_all()


@pytest.fixture
def jobs(nsq_env):
    """The module, which can be imported only once Django is set up."""
    from shop import jobs

    return jobs


def test_an_order_is_published_only_when_it_is_committed(jobs, nsq_spy):
    published = nsq_spy("orders")

    with transaction.atomic():
        jobs.place_order("cup")
        transaction.set_rollback(True)
    with transaction.atomic():
        jobs.Order.objects.create(item="It takes the id that was rolled back.")
        order = jobs.place_order("teapot")

    assert published.wait_for(1) == [str(order.id).encode()]


@pytest.mark.parametrize("option", ["--workers=2", "--processes=2"])
def test_the_command_invoices_each_order(jobs, nsq_cluster, nsq_spy, option):
    dead_letters = nsq_spy("orders.dead")
    replies = [Browser().post("/orders", {"item": item}) for item in ("teapot", "piano", "cup")]
    ids = [reply.json()["id"] for reply in replies]

    command = [sys.executable, Path(__file__).with_name("manage.py"), "consume", option]
    with subprocess.Popen(command) as worker:
        try:
            nsq_cluster.wait_drained("orders", "invoices", timeout=30)
        finally:
            worker.terminate()

    assert worker.returncode == 143
    assert [jobs.Order.objects.get(id=each).total for each in ids] == [30, None, 4]
    assert json.loads(dead_letters.wait_for(1)[0])["body"] == str(ids[1])
