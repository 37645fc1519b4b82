"""Switching the tools on for the life of a rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from refimpl.comm.world import World


@contextmanager
def attach(
    world: World, debug: bool = False, trace: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Watch one rank inside a ``with`` block. Leaving it normally waits for the rank's streams."""
    yield
    world.device.synchronize()
