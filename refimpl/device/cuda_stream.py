"""CUDA's streams and events behind the common interface."""

from __future__ import annotations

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


class CudaEvent(Event):
    """A ``CUevent``. Making one costs more than recording it, so the device reuses them."""

    def __init__(self, device: CudaDevice, timing: bool) -> None:
        super().__init__(device)
        self._spares: list[Any] = device.spare_events[timing]
        try:
            self.raw = self._spares.pop()
        except IndexError:
            device.make_current()
            flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.raw = check(cu.cuEventCreate(flags))
        #: Until then the ``CUevent`` may still stand for its last user's work.
        self.recorded = False

    def poll(self) -> bool:
        if not self.recorded:
            return True
        result = cu.cuEventQuery(self.raw)
        if result[0] == _NOT_READY:
            return False
        check(result)
        return True

    def seconds_since(self, earlier: Event) -> float:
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
        self._borrowed = handle is not None
        if handle is None:
            device.make_current()
            handle = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.handle = handle
        self.raw = cu.CUstream(handle)
        self._held: deque[tuple[Event, Sequence[Tensor]]] = deque()
        self._releasing = threading.Lock()

    def is_capturing(self) -> bool:
        return self._borrowed and bool(check(cu.cuStreamIsCapturing(self.raw)))

    def release_finished(self) -> None:
        if self._held and not self.is_capturing():
            with self._releasing:
                while self._held and self._held[0][0].poll():
                    self._held.popleft()

    def close(self) -> None:
        # The CUstream lives on until it is collected: tensors are freed in its order.
        if self.device.failure is None:
            self._drain()
            self._held.clear()

    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        self.device.make_current()
        self.release_finished()
        work()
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

    def __del__(self, destroy: Any = cu.cuStreamDestroy) -> None:
        if not self._borrowed and hasattr(self, "raw"):
            destroy(self.raw)
