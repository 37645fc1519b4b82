"""Streams and events, the same on every device.

A stream runs its work in order, and later than the host asks for it. Two streams have no order
between them until one waits for an event that was recorded on the other.

All work passes through one door, :meth:`Stream.enqueue`, which is told what the work reads and
writes. That is all it takes to keep buffers alive, to find races and to draw a timeline.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refimpl.errors import InvalidArgumentError

if TYPE_CHECKING:
    from refimpl.device.context import DeviceContext
    from refimpl.device.tensor import Tensor


class Event(ABC):
    """A point in a stream. Recording it again moves it; one never recorded counts as reached."""

    __slots__ = ("__weakref__", "device", "recorded", "timing")

    def __init__(self, device: DeviceContext, timing: bool) -> None:
        self.device = device
        self.timing = timing
        self.recorded = False

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the stream has reached this point."""
        if not self.poll():
            for observer in self.device.observers:
                observer.host_polled(self)
            return False
        self.device.after_host_wait(self)
        return True

    def synchronize(self) -> None:
        """Block the host until the stream reaches this point."""
        for observer in self.device.observers:
            observer.host_waiting(self)
        self.block()
        self.device.after_host_wait(self)

    def settle(self) -> None:
        """Like :meth:`synchronize`, for cleaning up: it leaves any error to a later wait."""
        for observer in self.device.observers:
            observer.host_waiting(self)
        self.block()
        self.device.report_finished(self)

    def seconds_since(self, earlier: Event) -> float:
        """Return the time between two completed events that were made with ``timing=True``."""
        for event in (_check_event(earlier, self.device), self):
            if not (event.timing and event.recorded and event.poll()):
                raise InvalidArgumentError(
                    "to measure time, make both events with timing=True, record them, "
                    "and synchronize them"
                )
        return self._seconds_since(earlier)

    @abstractmethod
    def poll(self) -> bool:
        """Like :meth:`is_completed`, for bookkeeping: it raises no error and tells no observer."""

    @abstractmethod
    def block(self) -> None:
        """Like :meth:`synchronize`, for bookkeeping: it raises no error and tells no observer."""

    @abstractmethod
    def _seconds_since(self, earlier: Any) -> float: ...


class Stream(ABC):
    """A queue of work on one device. Make one with ``device.new_stream(name)``."""

    #: The ``CUstream`` as an integer, for libraries that take one. 0 on the CPU.
    handle = 0

    def __init__(self, device: DeviceContext, name: str) -> None:
        self.device = device
        self.name = name
        self._observers = device.observers  # The same list, one lookup nearer to every call.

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
        if self._observers:  # Asking is cheaper than a loop over none.
            for observer in self._observers:
                work = observer.enqueuing(self, name, work, reads, writes)
        self._submit(work, (*reads, *writes))

    def enqueue_marked(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> Event:
        """Do :meth:`enqueue`, then :meth:`record`. The event must not be recorded again."""
        self.enqueue(name, work, reads, writes)
        return self.record()

    def record(self, event: Event | None = None) -> Event:
        """Mark all that was enqueued so far with ``event``, or with a new one, and return it."""
        event = self.device.new_event() if event is None else _check_event(event, self.device)
        self._record(event)
        if self._observers:
            for observer in self._observers:
                observer.recorded(self, event)
        return event

    def stamp(self) -> Event:
        """Record a new event with timing, for bookkeeping: it tells no observer."""
        event = self.device.new_event(timing=True)
        self._record(event)
        return event

    def wait(self, event: Event) -> None:
        """Make later work on this stream follow ``event``. The host goes on."""
        self._wait(_check_event(event, self.device))
        if self._observers:
            for observer in self._observers:
                observer.stream_waited(self, event)

    def synchronize(self) -> None:
        """Block the host until all that was enqueued is done."""
        for observer in self._observers:
            observer.host_waiting(self)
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
        """Let the work finish, unless the device has failed, and release what it held."""

    @abstractmethod
    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def _record(self, event: Any) -> None: ...

    @abstractmethod
    def _wait(self, event: Any) -> None: ...

    @abstractmethod
    def _drain(self) -> None: ...


def check_stream(stream: object, device: DeviceContext) -> Stream:
    """Return ``stream`` if it is one of ``device``."""
    if not isinstance(stream, Stream) or stream.device is not device:
        raise InvalidArgumentError(
            f"stream must be this device context's calc_stream or come from its new_stream, "
            f"but is {stream!r}"
        )
    return stream


def _check_event(event: Any, device: DeviceContext) -> Event:
    # No isinstance: on an abstract class it costs more than the rest of a wait.
    try:
        if event.recorded is not None and event.device.kind == device.kind:
            return event  # type: ignore[no-any-return]
    except AttributeError:
        pass
    raise InvalidArgumentError(
        f"this needs an event of a {device.kind} device, not {event!r}; "
        f"stream.record() marks a stream's work with one"
    )
