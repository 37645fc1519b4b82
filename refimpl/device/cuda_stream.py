"""CUDA's streams and events behind the common interface."""

from __future__ import annotations

import bisect
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refimpl.device.driver import check, cu
from refimpl.device.stream import Event, Stream
from refimpl.device.tensor import Tensor

if TYPE_CHECKING:
    from refimpl.device.cuda import CudaDevice

_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
# Asking whether work is done costs a call of the driver. A stream asks once it has taken hold of
# this many more elements, or of 16 more pieces of work, and at every host wait.
_RELEASE_AFTER = 1 << 16


class Spares:
    """The handles of one GPU that nobody is using. They are reused, and never destroyed.

    That is quicker than making new ones. It is also the only safe way: Python's collector ends
    the objects of a cycle in any order, so a tensor may be freed on a stream that has gone.
    """

    def __init__(self) -> None:
        #: Events without timing, and those with.
        self.events: tuple[list[Any], list[Any]] = ([], [])
        self.streams: deque[Any] = deque()
        #: A context's pool and pinned words. Freeing the words would wait for the whole GPU, and
        #: destroying a pool while its last frees are queued can crash the driver.
        self.memory: list[tuple[Any, int]] = []

    def take_stream(self) -> Any:
        """Return a ``CUstream`` with no work on it."""
        try:
            oldest = self.streams.popleft()
        except IndexError:
            pass
        else:
            if is_idle(oldest):
                return oldest
            self.streams.append(oldest)
        return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


@functools.cache
def spares_of(index: int) -> Spares:
    """Return the unused handles of GPU ``index``."""
    return Spares()


def is_idle(raw: Any) -> bool:
    """Tell whether a ``CUstream`` has finished all its work."""
    return not cu.cuStreamQuery(raw)[0]


def _is_running(hold: tuple[Event, object]) -> bool:
    return not hold[0].poll()


class CudaEvent(Event):
    """A ``CUevent``. Until it is recorded, the handle may still stand for its last user's work."""

    __slots__ = ("_spares", "raw")

    def __init__(self, device: CudaDevice, timing: bool) -> None:
        # Each collective makes one, so this spares the call of the base class.
        self.device, self.timing, self.recorded = device, timing, False
        self._spares = device.spares.events[1 if timing else 0]
        try:
            self.raw = self._spares.pop()
        except IndexError:
            device.make_current()
            flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.raw = check(cu.cuEventCreate(flags))

    def poll(self) -> bool:
        if not self.recorded:
            return True
        result = cu.cuEventQuery(self.raw)
        if result[0] and result[0] != _NOT_READY:
            check(result)
        return not result[0]

    def _seconds_since(self, earlier: CudaEvent) -> float:
        return float(check(cu.cuEventElapsedTime(earlier.raw, self.raw))) / 1000

    def block(self) -> None:
        if self.recorded:
            check(cu.cuEventSynchronize(self.raw))

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._spares.append(self.raw)
        except AttributeError:  # The driver refused to make it.
            pass


class CudaStream(Stream):
    """A ``CUstream``: a new one, or another library's if ``handle`` is given."""

    device: CudaDevice

    def __init__(self, device: CudaDevice, name: str, handle: int | None = None) -> None:
        super().__init__(device, name)
        self.borrowed = handle is not None
        #: Addresses of freed memory, by its size: see :mod:`refimpl.device.cuda_memory`.
        self.kept_blocks: dict[int, list[int]] = {}
        if handle is None:
            device.make_current()
            handle = int(device.spares.take_stream())
        self.handle = handle
        self.raw = cu.CUstream(handle)
        self._held: list[tuple[Event, Sequence[Tensor]]] = []
        self._held_lately = 0
        self._releasing = threading.Lock()

    def is_capturing(self) -> bool:
        return self.borrowed and bool(check(cu.cuStreamIsCapturing(self.raw)))

    def release_finished(self) -> None:
        if self._held and not self.is_capturing():
            with self._releasing:
                self._held_lately, held = 0, self._held
                # A stream finishes in order, so a few questions find the first that has not.
                done = len(held)
                if done and not held[done - 1][0].poll():
                    done = bisect.bisect_left(held, True, hi=done - 1, key=_is_running)
                del held[:done]

    def close(self) -> None:
        if self.device.failure is None:
            self.device.make_current()
            self.record().settle()
            self._held.clear()
        self.free_kept_blocks()

    def free_kept_blocks(self, free: Any = cu.cuMemFreeAsync) -> None:
        """Hand the memory that this stream has kept back to the pool."""
        kept, self.kept_blocks = self.kept_blocks, {}
        for addresses in kept.values():
            while addresses:
                free(addresses.pop(), self.raw)

    def enqueue_marked(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> Event:
        if self.device.observers:
            return super().enqueue_marked(name, work, reads, writes)
        # The event that holds the tensors can serve the caller too.
        self.device.check_usable()
        return self._launch(work, (*reads, *writes)) or self.record()

    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        self._launch(work, tensors)

    def _launch(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> Event | None:
        """Call ``work``. If its tensors must be held, return the event that ends the hold."""
        self.device.make_current()
        if self._held_lately >= _RELEASE_AFTER:
            self.release_finished()
        work()
        if not self.borrowed:
            self.device.busy_streams.add(self)
        elif self.is_capturing():
            return None
        # Memory that is freed in this stream's order outlasts the work by itself. Any other
        # could be reused while the work still runs, so hold it until an event says otherwise.
        elements = 0
        for tensor in tensors:
            if tensor.storage.home is not self:
                elements += tensor.size
        if not elements:
            return None
        done = CudaEvent(self.device, False)
        self._record(done)
        self._held.append((done, tensors))
        self._held_lately += elements + _RELEASE_AFTER // 16
        return done

    def _record(self, event: CudaEvent) -> None:
        result = cu.cuEventRecord(event.raw, self.raw)
        if result[0]:
            check(result)
        event.recorded = True

    def _wait(self, event: CudaEvent) -> None:
        if event.recorded and (result := cu.cuStreamWaitEvent(self.raw, event.raw, 0))[0]:
            check(result)

    def _drain(self) -> None:
        self.device.make_current()
        check(cu.cuStreamSynchronize(self.raw))

    def __del__(self) -> None:
        if hasattr(self, "raw") and not self.borrowed:
            self.free_kept_blocks()
            self.device.spares.streams.append(self.raw)
