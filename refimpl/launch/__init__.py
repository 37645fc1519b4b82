"""Starting ranks, and choosing their back end."""

from refimpl.launch.spawn import spawn

__all__ = ["spawn"]
