"""JSON events and requests between services. It uses a client only through its public API."""

from simplensq.bus._bus import Bus

__all__ = ["Bus"]
