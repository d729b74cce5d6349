"""A test of your own code. The fixtures come with simplensq, and need no conftest.py.

pytest test_shouting.py
"""


def shout(nsq, source, destination):
    """The code under test: it copies one topic's backlog to another, in capitals."""
    for message in nsq.subscribe(source, "shouter", idle_timeout=0.1):
        with message:
            nsq.publish(destination, message.body.upper())


def test_shouting(nsq, nsq_topic):
    nsq.publish(nsq_topic, b"hello")

    shout(nsq, nsq_topic, f"{nsq_topic}.loud")

    with nsq.subscribe(f"{nsq_topic}.loud", "test", idle_timeout=5) as messages:
        assert next(messages).body == b"HELLO"
