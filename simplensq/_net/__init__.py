"""Reaching a server: addresses, sockets, connections to nsqd, and HTTP."""
