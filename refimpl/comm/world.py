"""The world: all that one rank knows about its job.

Paddle keeps the store and the manager in process-wide singletons. Here ranks may be threads, so
each rank has a ``World``, and :func:`current_world` finds the calling rank's.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from refimpl.comm.context import CommContext, CommObserver, Members
from refimpl.comm.manager import CommContextManager
from refimpl.comm.store import DEFAULT_TIMEOUT, Store
from refimpl.comm.watchdog import Watchdog
from refimpl.device import DeviceContext
from refimpl.errors import CommTimeoutError, InvalidArgumentError

#: Seconds for which a wait sleeps before it looks whether this rank has failed.
POLL_SECONDS = 0.05

_current: ContextVar[World] = ContextVar("refimpl world")


class World:
    """One rank's place in the job, with its store, device context and comm contexts."""

    def __init__(
        self,
        rank: int,
        size: int,
        store: Store,
        device: DeviceContext,
        context_type: type[CommContext],
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.rank = rank
        self.size = size
        self.store = store
        self.device = device
        self.context_type = context_type
        self.timeout = timeout
        self.manager = CommContextManager(self)
        self.observers: list[CommObserver] = []
        #: Every open comm context, whoever keeps it.
        self.contexts: list[CommContext] = []
        # A CPU call keeps its own deadline while it blocks. A GPU call has returned by then.
        self._watchdog = Watchdog(self) if device.kind == "cuda" else None

    def members(self, key: str, ranks: Sequence[int] | None = None) -> Members:
        """Describe a communicator among the world's ``ranks`` (default: all), this one included."""
        chosen = tuple(range(self.size) if ranks is None else ranks)
        if (
            self.rank not in chosen
            or len(set(chosen)) < len(chosen)
            or not all(rank in range(self.size) for rank in chosen)
        ):
            raise InvalidArgumentError(
                f"ring {key} needs distinct ranks below {self.size} that include this one, "
                f"{self.rank}, but got {list(chosen)}"
            )
        return Members(key, chosen, chosen.index(self.rank), len(chosen), self.device)

    def connect(self, members: Members, store_key: str) -> CommContext:
        """Make a comm context. Its rank 0 publishes a unique id, and the others wait for that."""
        self.device.check_usable()
        key = f"unique id/{store_key}/from {members.ranks[0]}"
        if members.rank == 0:
            self.store.set(key, self.context_type.new_unique_id())
        unique_id = self.wait_for(key, f"rank {members.ranks[0]} to create ring {members.key}")
        context = self.context_type(self, members, unique_id)
        self.contexts.append(context)
        return context

    def disconnect(self, context: CommContext) -> None:
        """Close a comm context that :meth:`connect` made."""
        context.close()
        self.contexts.remove(context)

    def wait_for(self, key: str, what: str) -> bytes:
        """Wait for a key of the store until the deadline, or until this rank fails."""
        deadline = time.monotonic() + self.timeout
        while (value := self.store.fetch(key, POLL_SECONDS)) is None:
            self.device.check_usable()
            if time.monotonic() > deadline:
                raise CommTimeoutError(f"rank {self.rank} waited {self.timeout:g} s for {what}")
        return value

    def fail(self, error: BaseException) -> None:
        """Give up: abort all communication, and make every later wait raise ``error``."""
        self.device.fail(error)
        for context in list(self.contexts):
            context.abort()

    def close(self) -> None:
        """Disconnect, and stop this rank's threads."""
        # Leaving a communicator can wait for its peers, so all ranks leave in the same order.
        for context in sorted(self.contexts, key=lambda context: context.members.key):
            self.disconnect(context)
        if self._watchdog:
            self._watchdog.stop()
        self.device.close()
        self.store.close()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the calling thread's world inside a ``with`` block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def current_world() -> World:
    """Return the world of the rank that is running."""
    try:
        return _current.get()
    except LookupError:
        raise InvalidArgumentError(
            "this thread is not a rank; run it under refimpl.spawn or refimpl.init"
        ) from None
