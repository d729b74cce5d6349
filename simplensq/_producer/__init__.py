"""Publishing messages, and waiting for nsqd to confirm them."""
