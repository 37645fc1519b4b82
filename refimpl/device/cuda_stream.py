"""CUDA's streams and events behind the common interface."""

from __future__ import annotations

import bisect
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from refimpl.device.core import DeviceContext, Event, Stream, Tensor
from refimpl.device.driver import check, cu

_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
# Asking whether work is done costs a call of the driver. A stream asks once it has taken hold of
# this many more elements, or of 16 more pieces of work, and at every host wait.
_RELEASE_AFTER = 1 << 16


class HandlePool:
    """One GPU's unused events, streams and memory pools. They are reused, and never destroyed.

    That is quicker than making new ones. It is also the only safe way: Python's collector ends
    the objects of a cycle in any order, so a tensor may be freed on a stream that has gone.
    """

    def __init__(self) -> None:
        #: Events without timing, and those with.
        self.events: tuple[list[Any], list[Any]] = ([], [])
        self.streams: deque[Any] = deque()
        #: A context's allocator and pinned words. Freeing the words would wait for the whole GPU,
        #: and destroying a pool while its last frees are queued can crash the driver.
        self.memory: list[tuple[Any, int]] = []
        #: On a GPU with no memory pools: the addresses of freed blocks, by ``CUstream`` and size.
        self.free_blocks: dict[tuple[int, int], list[int]] = defaultdict(list)

    def take_stream(self) -> Any:
        """Return an idle ``CUstream``: an old one, or one from ``cuStreamCreate``."""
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
def handle_pool(index: int) -> HandlePool:
    """Return the unused handles of GPU ``index``."""
    return HandlePool()


def is_idle(raw: Any) -> bool:
    """Tell whether a ``CUstream`` has finished all its work (``cuStreamQuery``)."""
    return not cu.cuStreamQuery(raw)[0]


def _is_running(hold: tuple[Event, object]) -> bool:
    return not hold[0].poll()


class CudaEvent(Event):
    """A ``CUevent``. Until it is recorded, the handle may still stand for its last user's work."""

    __slots__ = ("_free_list", "raw")

    def __init__(self, device: DeviceContext, handles: HandlePool, timing: bool) -> None:
        # Each collective makes one, so this handles the call of the base class.
        self.device, self.timing, self.recorded = device, timing, False
        self._free_list = handles.events[1 if timing else 0]
        try:
            self.raw = self._free_list.pop()
        except IndexError:
            device.make_current()
            flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.raw = check(cu.cuEventCreate(flags))

    def poll(self) -> bool:
        """``cuEventQuery``."""
        if not self.recorded:
            return True
        result = cu.cuEventQuery(self.raw)
        if result[0] and result[0] != _NOT_READY:
            check(result)
        return not result[0]

    def _seconds_since(self, earlier: CudaEvent) -> float:
        """``cuEventElapsedTime``."""
        return float(check(cu.cuEventElapsedTime(earlier.raw, self.raw))) / 1000

    def block(self) -> None:
        """``cuEventSynchronize``."""
        if self.recorded:
            check(cu.cuEventSynchronize(self.raw))

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._free_list.append(self.raw)
        except AttributeError:  # The driver refused to make it.
            pass


class CudaStream(Stream):
    """A ``CUstream``: one from ``handles``, or another library's if ``handle`` is given.

    It adds itself to ``busy`` when it has work, so that it holds its tensors even if dropped.
    """

    def __init__(
        self,
        device: DeviceContext,
        name: str,
        handles: HandlePool,
        busy: set[CudaStream],
        handle: int | None = None,
    ) -> None:
        super().__init__(device, name)
        self._handles, self._busy = handles, busy
        self.borrowed = handle is not None
        #: Addresses of freed memory, by its size: see :mod:`refimpl.device.cuda_memory`.
        self.cached_blocks: dict[int, list[int]] = {}
        if handle is None:
            device.make_current()
            handle = int(handles.take_stream())
        self.handle = handle
        self.raw = cu.CUstream(handle)
        self._held: list[tuple[Event, Sequence[Tensor]]] = []
        self._held_lately = 0
        self._releasing = threading.Lock()

    def is_idle(self) -> bool:
        return self.is_capturing() or is_idle(self.raw)  # A query would break the capture.

    def is_capturing(self) -> bool:
        """``cuStreamIsCapturing``. Only another library starts a capture."""
        return self.borrowed and bool(check(cu.cuStreamIsCapturing(self.raw)))

    def release_finished(self) -> None:
        if self._held and not self.is_capturing():
            with self._releasing:
                self._held_lately, held = 0, self._held
                # A stream finishes in order, so a binary search finds the first that has not.
                done = len(held)
                if done and not held[done - 1][0].poll():
                    done = bisect.bisect_left(held, True, hi=done - 1, key=_is_running)
                del held[:done]

    def close(self) -> None:
        if self.device.failure is None:
            self.device.make_current()
            self.record().settle()
            self._held.clear()
        self.empty_cache()

    def empty_cache(self, free: Any = cu.cuMemFreeAsync) -> None:
        """Return this stream's cached blocks to the pool (``cuMemFreeAsync``)."""
        cached, self.cached_blocks = self.cached_blocks, {}
        for addresses in cached.values():
            while addresses:
                free(addresses.pop(), self.raw)

    def enqueue_marked(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> Event:
        if self._observers:
            return super().enqueue_marked(name, work, reads, writes)
        # As `enqueue`, but the event that holds the tensors can serve the caller too.
        device = self.device
        if device.failure is not None or device.closed:
            device.check_usable()
        if self.unmarked_bytes > self._mark_bytes:
            self._throttle()
        for tensor in writes:
            if tensor.storage.write_log is not None:
                tensor.log_write(name)
        done = self._submit(work, (*reads, *writes))
        if done is None:  # As `record`, less two calls on every collective's host path.
            self._record(done := CudaEvent(device, self._handles, False))
        return done

    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> Event | None:
        """Call ``work``. If its tensors must be held, return the event that ends the hold."""
        self.device.make_current()
        if self._held_lately >= _RELEASE_AFTER:
            self.release_finished()
        work()
        if not self.borrowed:
            self._busy.add(self)
        elif self.is_capturing():
            return None
        # Memory that is freed in this stream's order outlasts the work by itself. Any other
        # could be reused while the work still runs, so hold it until an event says otherwise.
        elements = 0
        for tensor in tensors:
            storage = tensor.storage
            if storage.home is not self:
                elements += tensor.size
                if not storage.counted_by & self._bit:
                    storage.counted_by |= self._bit
                    self.unmarked_bytes += storage.nbytes
        if not elements:
            return None
        done = CudaEvent(self.device, self._handles, False)
        self._record(done)
        self._held.append((done, tensors))
        self._held_lately += elements + _RELEASE_AFTER // 16
        return done

    def _record(self, event: CudaEvent) -> None:
        """``cuEventRecord``."""
        result = cu.cuEventRecord(event.raw, self.raw)
        if result[0]:
            check(result)
        event.recorded = True

    def _wait(self, event: CudaEvent) -> None:
        """``cuStreamWaitEvent``."""
        if event.recorded and (result := cu.cuStreamWaitEvent(self.raw, event.raw, 0))[0]:
            check(result)

    def _drain(self) -> None:
        """``cuStreamSynchronize``."""
        self.device.make_current()
        check(cu.cuStreamSynchronize(self.raw))

    def __del__(self) -> None:
        if hasattr(self, "raw") and not self.borrowed:
            self.empty_cache()
            self._handles.streams.append(self.raw)
