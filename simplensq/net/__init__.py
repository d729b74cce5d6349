"""Reaching servers: addresses, connections, dialling and discovery."""
