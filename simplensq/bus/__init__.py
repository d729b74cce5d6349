"""JSON events and requests between services."""

from simplensq.bus._bus import Bus

__all__ = ["Bus"]
