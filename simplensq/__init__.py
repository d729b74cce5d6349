"""A synchronous NSQ client: messages in a plain ``for`` loop."""
