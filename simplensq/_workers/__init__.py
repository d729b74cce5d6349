"""Calling a handler for each message of a subscription, on threads or in processes."""
