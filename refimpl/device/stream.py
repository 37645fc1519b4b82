"""Streams and events, the same on every device.

A stream runs its work in order, and later than the host asks for it. Two streams have no order
between them until one waits for an event that was recorded on the other.

All work passes through one door, :meth:`Stream.enqueue`, which is told what the work reads and
writes. That is all it takes to keep buffers alive, to find races and to draw a timeline.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refimpl.device.context import DeviceContext
    from refimpl.device.tensor import Tensor


class Event(ABC):
    """A point in a stream. Recording it again moves it; one never recorded counts as reached."""

    def __init__(self, device: DeviceContext) -> None:
        self.device = device

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the stream has reached this point."""
        if not self.poll():
            return False
        self.device.after_host_wait(self)
        return True

    def synchronize(self) -> None:
        """Block the host until the stream reaches this point."""
        self.block()
        self.device.after_host_wait(self)

    @abstractmethod
    def poll(self) -> bool:
        """Like :meth:`is_completed`, for bookkeeping: it raises no error and tells no observer."""

    @abstractmethod
    def seconds_since(self, earlier: Event) -> float:
        """Return the time between two completed events that were made with ``timing=True``."""

    @abstractmethod
    def block(self) -> None:
        """Like :meth:`synchronize`, for bookkeeping: it raises no error and tells no observer."""


class Stream(ABC):
    """A queue of work on one device. Make one with ``device.new_stream(name)``."""

    #: The ``CUstream`` as an integer, for libraries that take one. 0 on the CPU.
    handle = 0

    def __init__(self, device: DeviceContext, name: str) -> None:
        self.device = device
        self.name = name

    def enqueue(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> None:
        """Add ``work`` to the stream, and keep its tensors alive until it is done.

        On the CPU the stream's thread calls ``work`` when its turn comes. On a GPU it is called at
        once, and must hand its kernels or copies to :attr:`handle`.
        """
        self.device.check_usable()
        for observer in self.device.observers:
            work = observer.enqueuing(self, name, work, reads, writes)
        self._submit(work, (*reads, *writes))

    def record(self, event: Event | None = None) -> Event:
        """Mark all that was enqueued so far with ``event``, or with a new one, and return it."""
        event = event or self.device.new_event()
        self._record(event)
        for observer in self.device.observers:
            observer.recorded(self, event)
        return event

    def wait(self, event: Event) -> None:
        """Make later work on this stream follow ``event``. The host goes on."""
        self._wait(event)
        for observer in self.device.observers:
            observer.stream_waited(self, event)

    def synchronize(self) -> None:
        """Block the host until all that was enqueued is done."""
        self._drain()
        self.device.after_host_wait(self)

    def is_capturing(self) -> bool:
        """Tell whether work is being recorded into a CUDA graph instead of being run."""
        return False

    def __repr__(self) -> str:
        return f"Stream({self.name!r}, {self.device.name})"

    @abstractmethod
    def release_finished(self) -> None:
        """Let go of the tensors of work that is done."""

    @abstractmethod
    def close(self) -> None:
        """Stop taking work."""

    @abstractmethod
    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def _record(self, event: Event) -> None: ...

    @abstractmethod
    def _wait(self, event: Event) -> None: ...

    @abstractmethod
    def _drain(self) -> None: ...
