"""CUDA's streams and events behind the common interface."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from refimpl.device.driver import check, cu
from refimpl.device.stream import Event, Stream
from refimpl.device.tensor import Tensor

if TYPE_CHECKING:
    from refimpl.device.cuda import CudaDevice

_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


class Spares:
    """The handles of one GPU that nobody is using. They are reused, and never destroyed.

    That is quicker than making new ones. It is also the only safe way: Python's collector ends
    the objects of a cycle in any order, so a tensor may be freed on a stream that has gone.
    """

    def __init__(self) -> None:
        #: Events without timing, and those with.
        self.events: tuple[list[Any], list[Any]] = ([], [])
        self.streams: deque[Any] = deque()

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


class CudaEvent(Event):
    """A ``CUevent``. Until it is recorded, the handle may still stand for its last user's work."""

    def __init__(self, device: CudaDevice, timing: bool) -> None:
        super().__init__(device, timing)
        self._spares = device.spares.events[timing]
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
        if result[0] == _NOT_READY:
            return False
        check(result)
        return True

    def _seconds_since(self, earlier: Event) -> float:
        return float(check(cu.cuEventElapsedTime(cast(CudaEvent, earlier).raw, self.raw))) / 1000

    def block(self) -> None:
        if self.recorded:
            check(cu.cuEventSynchronize(self.raw))

    def __del__(self) -> None:
        if hasattr(self, "raw"):
            self._spares.append(self.raw)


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
        self._held: deque[tuple[Event, Sequence[Tensor]]] = deque()
        self._releasing = threading.Lock()

    def is_capturing(self) -> bool:
        return self.borrowed and bool(check(cu.cuStreamIsCapturing(self.raw)))

    def release_finished(self) -> None:
        if self._held and not self.is_capturing():
            with self._releasing:
                while self._held and self._held[0][0].poll():
                    self._held.popleft()

    def close(self) -> None:
        if self.device.failure is None:
            self._drain()
            self._held.clear()
        self.free_kept_blocks()

    def free_kept_blocks(self, free: Any = cu.cuMemFreeAsync) -> None:
        """Hand the memory that this stream has kept back to the pool."""
        kept, self.kept_blocks = self.kept_blocks, {}
        for addresses in kept.values():
            while addresses:
                free(addresses.pop(), self.raw)

    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        self.device.make_current()
        if self._held:
            self.release_finished()
        work()
        if not self.borrowed:
            self.device.busy_streams.add(self)
        # Memory that is freed in this stream's order outlasts the work by itself. Any other
        # could be reused while the work still runs, so hold it until an event says otherwise.
        for tensor in tensors:
            if tensor.storage.home is not self:
                if not self.is_capturing():
                    done = CudaEvent(self.device, timing=False)
                    self._record(done)
                    self._held.append((done, tensors))
                break

    def _record(self, event: Event) -> None:
        mark = cast(CudaEvent, event)
        check(cu.cuEventRecord(mark.raw, self.raw))
        mark.recorded = True

    def _wait(self, event: Event) -> None:
        mark = cast(CudaEvent, event)
        if mark.recorded:
            check(cu.cuStreamWaitEvent(self.raw, mark.raw, 0))

    def _drain(self) -> None:
        self.device.make_current()
        check(cu.cuStreamSynchronize(self.raw))

    def __del__(self) -> None:
        if hasattr(self, "raw") and not self.borrowed:
            self.free_kept_blocks()
            self.device.spares.streams.append(self.raw)
