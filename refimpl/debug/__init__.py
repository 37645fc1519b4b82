"""Seeing the streams: observers of the device and comm layers."""

from refimpl.debug.session import attach

__all__ = ["attach"]
