"""The comm context manager: a rank's comm contexts by key, and how its peers agree on each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from refimpl.comm.context import CommContext
from refimpl.errors import InvalidArgumentError

if TYPE_CHECKING:
    from refimpl.comm.world import World


class CommContextManager:
    """Maps a key, which is a ring id as text, to a comm context. Each rank has its own."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._contexts: dict[str, CommContext] = {}
        self._created: Counter[str] = Counter()

    def has(self, key: str) -> bool:
        """Tell whether ``key`` has a context."""
        return key in self._contexts

    def get(self, key: str) -> CommContext:
        """Return the context of ``key``."""
        if key not in self._contexts:
            raise InvalidArgumentError(f"ring {key} has no comm context; create it first")
        return self._contexts[key]

    def create(self, key: str, ranks: Sequence[int] | None = None) -> CommContext:
        """Connect the world's ``ranks`` (default: all) under ``key``, unless that is done."""
        if key not in self._contexts:
            members = self._world.members(key, ranks)
            # A key that was released and is used again must not find its old unique id.
            self._contexts[key] = self._world.connect(members, f"{key}/{self._created[key]}")
            self._created[key] += 1
        return self._contexts[key]

    def release(self, key: str) -> None:
        """Close the context of ``key``, and forget it."""
        self._world.disconnect(self.get(key))
        del self._contexts[key]
