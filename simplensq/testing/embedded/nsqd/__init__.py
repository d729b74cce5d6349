"""The stand-in for nsqd, which holds the queues."""
