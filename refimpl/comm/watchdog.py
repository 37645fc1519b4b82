"""Deadlines for collectives on a GPU.

A collective's kernel spins until its peers come, however long that takes, and a host that waits
for the stream is stuck with it. This thread notices, and aborts the communicators so that the
streams drain and the host's wait can raise.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from refimpl.errors import PeerFailedError, RefimplError

if TYPE_CHECKING:
    from refimpl.comm.context import CommContext
    from refimpl.comm.world import World

_PERIOD_SECONDS = 0.1


class Watchdog:
    """Watches the comm contexts of one rank until :meth:`stop`."""

    def __init__(self, world: World) -> None:
        self._world = world
        # For each context: the call at the head of its queue, and when it was first seen there.
        self._heads: dict[CommContext, tuple[int, float]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="refimpl watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread."""
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        from refimpl.device.driver import cu

        # Otherwise asking about an event here would break a graph capture on another thread.
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            while not self._stopping.wait(_PERIOD_SECONDS):
                for context in list(self._world.contexts):
                    self._check(context)
        except RefimplError as error:
            self._world.fail(error)

    def _check(self, context: CommContext) -> None:
        head = None if context.closed else context.oldest_pending()
        if head is None:
            self._heads.pop(context, None)
            return
        if problem := context.async_error():
            raise PeerFailedError(
                f"{head.name} (sequence number {head.sequence} on ring {context.members.key}) "
                f"failed on rank {self._world.rank}: {problem}"
            )
        sequence, since = self._heads.get(context, (0, 0.0))
        if sequence != head.sequence:
            self._heads[context] = head.sequence, time.monotonic()
        elif time.monotonic() - since > self._world.timeout:
            raise context.timeout_error(head.name, head.sequence)
