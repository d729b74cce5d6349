"""The tests of billing.py. They never sleep, and they pass on every backend.

pytest
pytest --nsq-backend=compose
"""

import json
import subprocess
import sys
from unittest import mock

import billing
import pytest

from simplensq.testing import make_message


def order(order_id, item="cup", count=1):
    return json.dumps({"id": order_id, "item": item, "count": count})


@pytest.fixture
def service(nsq_env):
    """The real program. It finds NSQ through the environment variables that nsq_env sets."""
    with subprocess.Popen([sys.executable, billing.__file__]) as process:
        yield
        process.terminate()


def test_each_order_gets_an_invoice(service, nsq, nsq_spy):
    invoices = nsq_spy("invoices")

    nsq.publish_many("orders", [order(1, "teapot"), order(2, "cup", 6)])

    totals = {each["order"]: each["total"] for each in map(json.loads, invoices.wait_for(2))}
    assert totals == {1: 30, 2: 24}


def test_an_empty_order_gets_no_invoice(service, nsq, nsq_spy, nsq_cluster):
    invoices = nsq_spy("invoices")

    nsq.publish("orders", order(3, count=0))

    nsq_cluster.wait_drained("orders", "billing")
    assert invoices.bodies == []  # The invoices of the previous test are gone too.


def test_an_order_for_an_unknown_item_is_a_dead_letter(service, nsq_spy):
    dead_letters = nsq_spy("orders.dead")

    command = [sys.executable, "-m", "simplensq", "pub", "orders", order(4, "piano")]
    subprocess.run(command, check=True)

    assert dead_letters.wait_for(1) == [order(4, "piano").encode()]


# The next two tests call the handler directly, and need no server.


def test_an_unknown_item_is_rejected():
    message = make_message(order(5, "piano"))

    billing.handle(message, publish=mock.Mock())

    assert message.outcome == "rejected"


def test_an_order_is_requeued_if_its_invoice_cannot_be_published():
    message = make_message(order(6))

    with pytest.raises(OSError, match="network"):
        billing.handle(message, publish=mock.Mock(side_effect=OSError("the network is down")))

    assert message.outcome == "requeued"
