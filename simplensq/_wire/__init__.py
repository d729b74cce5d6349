"""The NSQ protocol as bytes in and bytes out: no socket, thread or clock."""
