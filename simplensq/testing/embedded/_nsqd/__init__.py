"""The embedded nsqd, which holds the queues."""
