"""An NVIDIA GPU as a device, driven through cuda-python."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, cast

import numpy as np

from refimpl import dtypes
from refimpl.device import driver, faults, interop
from refimpl.device.core import DeviceContext, Event, Storage, Stream, Tensor
from refimpl.device.cuda_memory import CachingAllocator, PoolAllocator
from refimpl.device.cuda_stream import CudaEvent, CudaStream, HandlePool, handle_pool, is_idle
from refimpl.device.driver import check, cu
from refimpl.device.layout import Shape, dense_strides, plan_copy
from refimpl.dtypes import Array
from refimpl.errors import InvalidArgumentError, RefimplError

#: The most calls of the driver that one copy may take. Past that, a kernel is far quicker.
MAX_COPY_BLOCKS = 4096
_MAX_PITCH = 2**31 - 1


class _ExportedStorage:
    """Another library's reference to a tensor's memory, which it got by DLPack."""

    def __init__(self, storage: Storage, home: CudaStream) -> None:
        self.storage = storage
        self._home = home
        self._released = cast(CudaEvent, home.device.new_event())

    def __del__(self, driver: Any = cu) -> None:
        # The consumer may drop it while its kernels are queued, as in ``from_dlpack(x).clone()``.
        # They are on CUDA's default stream unless it chose another, so the memory waits for that.
        self._home.device.make_current()
        driver.cuEventRecord(self._released.raw, 0)
        driver.cuStreamWaitEvent(self._home.raw, self._released.raw, 0)


class CudaDevice(DeviceContext):
    """GPU ``index``, in the primary CUDA context that PyTorch and NCCL use too."""

    kind = "cuda"

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self.gpu = driver.describe(index)
        self.max_queued_bytes = self.gpu.memory_bytes // 8
        self._context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
        self.make_current()
        self._handles = handle_pool(index)
        self._busy: set[CudaStream] = set()
        self._allocator, pinned = self._take_memory()
        self.fault_words = interop.array_at(pinned, dtypes.int64, (faults.WORDS,), (1,), None)
        self.fault_words[:] = 0
        self.calc_stream = self.new_stream("calc")
        # A clean close fills this. The last tensor may go later, and keeps the context until then.
        self._reusable: list[tuple[Any, int]] = []
        recycle = weakref.finalize(self, _recycle, self._allocator, self._handles, self._reusable)
        recycle.atexit = False

    def make_current(self) -> None:
        """``cuCtxSetCurrent``."""
        cu.cuCtxSetCurrent(self._context)

    def attach_monitor(self) -> None:
        """``cuThreadExchangeStreamCaptureMode``. By default, any thread's query ends a capture."""
        self.make_current()
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def new_event(self, timing: bool = False) -> Event:
        return CudaEvent(self, self._handles, timing)

    def borrow_stream(self, name: str, handle: int) -> Stream:
        """Use another library's ``CUstream`` as a stream of this context."""
        stream = CudaStream(self, name, self._handles, self._busy, handle)
        self._streams.add(stream)
        return stream

    def export(self, storage: Storage) -> object:
        home = storage.home
        return _ExportedStorage(storage, home) if isinstance(home, CudaStream) else storage

    def bytes_in_use(self) -> int:
        """Return the bytes that this context's tensors take."""
        self._empty_caches()
        return self._allocator.bytes_in_use()

    def take_peak_bytes(self) -> int:
        """Return the most that :meth:`bytes_in_use` has been since the last call."""
        peak = self._allocator.peak_bytes()
        self._empty_caches()
        self._allocator.reset_peak()
        return peak

    def close(self) -> None:
        super().close()
        if self.failure is None:
            self._busy.clear()
            self._reusable[:] = [(self._allocator, self.fault_address)]
        self._allocator.trim()

    def _take_memory(self) -> tuple[PoolAllocator | CachingAllocator, int]:
        """Return an allocator, and fault words from ``cuMemHostAlloc``, which the GPU can reach."""
        try:
            allocator, pinned = self._handles.memory.pop()
        except IndexError:
            has_pools = driver.attribute(self.index, "MEMORY_POOLS_SUPPORTED")
            allocator = PoolAllocator(self.index) if has_pools else CachingAllocator(self._handles)
            pinned = int(check(cu.cuMemHostAlloc(8 * faults.WORDS, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        allocator.keep_free_memory(True)
        allocator.reset_peak()
        return allocator, pinned

    def _empty_caches(self) -> None:
        for stream in list(self._streams):
            if isinstance(stream, CudaStream):
                stream.empty_cache()

    def _dlpack_stream(self) -> int:
        return self.calc_stream.handle or 1  # DLPack calls CUDA's default stream 1.

    def _new_stream(self, name: str) -> Stream:
        self.make_current()
        self._busy -= {stream for stream in list(self._busy) if is_idle(stream.raw)}
        return CudaStream(self, name, self._handles, self._busy)

    def _allocate(self, nbytes: int, stream: Stream) -> tuple[Storage, int]:
        if nbytes == 0:
            return Storage(None, stream), 0
        if nbytes > self.gpu.memory_bytes:
            raise MemoryError(f"{nbytes} bytes do not fit on a GPU with {self.gpu.memory_bytes}")
        block = self._allocator.allocate(nbytes, stream)  # type: ignore[arg-type]
        return block, block.address

    def _copy(self, dst: Tensor, src: Tensor, stream: Stream) -> None:
        _enqueue_copy("copy", dst, src.address, src.strides, [src], stream)

    def _upload(self, dst: Tensor, host: Array, stream: Stream) -> None:
        if not dst.is_contiguous:
            # Lay the host's copy out like dst, so that the runs are long and all move forwards.
            order = sorted(range(dst.ndim), key=lambda axis: -abs(dst.strides[axis]))
            upwards = tuple(slice(None, None, -1 if step < 0 else 1) for step in dst.strides)
            dst, host = dst[upwards].transpose(*order), host[upwards].transpose(order)
        # The driver stages pageable memory before it returns, so the caller may reuse it. Pinned
        # memory would be read later, and an array that we did not allocate may be pinned.
        if not (host.flags.c_contiguous and host.flags.owndata):
            host = host.copy()
        strides = dense_strides(host.shape)
        _enqueue_copy("copy from host", dst, host.ctypes.data, strides, [], stream)

    def _download(self, tensor: Tensor) -> Array:
        """``cuMemcpyDtoHAsync`` of the tensor's whole range, then ``cuStreamSynchronize``."""
        start, stop = tensor.byte_range()
        span = np.empty(stop - start, np.uint8)
        if tensor.size:
            check(cu.cuMemcpyDtoHAsync(span.ctypes.data, start, span.size, self.calc_stream.handle))
            check(cu.cuStreamSynchronize(self.calc_stream.handle))
        first = span.ctypes.data + tensor.address - start
        host = interop.array_at(first, tensor.dtype, tensor.shape, tensor.strides, span)
        return host if tensor.is_contiguous else host.copy()


def _enqueue_copy(
    name: str, dst: Tensor, source: int, strides: Shape, reads: list[Tensor], on: Stream
) -> None:
    """Copy by ``cuMemcpyAsync`` if contiguous, and otherwise by ``cuMemcpy2DAsync``."""
    if dst.size == 0:
        return
    size = dst.dtype.itemsize
    if dst.is_contiguous and strides == dst.strides:
        on.enqueue(
            name,
            lambda: check(cu.cuMemcpyAsync(dst.address, source, dst.nbytes, on.handle)),
            reads,
            [dst],
        )
        return
    plan = plan_copy(dst.shape, dst.strides, strides, _MAX_PITCH // size)
    if plan.blocks > MAX_COPY_BLOCKS:
        raise InvalidArgumentError(
            f"copying strides {strides} into {dst} takes {plan.blocks} moves of the GPU's copy "
            f"engine, and the limit is {MAX_COPY_BLOCKS}; use ops.contiguous(x)"
        )
    block = cu.CUDA_MEMCPY2D()
    block.WidthInBytes, block.Height = plan.run * size, plan.rows[0]
    block.dstPitch, block.srcPitch = plan.rows[1] * size, plan.rows[2] * size
    block.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    block.srcMemoryType = block.dstMemoryType if reads else cu.CUmemorytype.CU_MEMORYTYPE_HOST

    def work() -> None:
        for to, start in plan.offsets():
            target, origin = dst.address + to * size, source + start * size
            if block.Height == 1:  # One run may be longer than any pitch that the engine takes.
                check(cu.cuMemcpyAsync(target, origin, block.WidthInBytes, on.handle))
            else:
                block.dstDevice = target
                setattr(block, "srcDevice" if reads else "srcHost", origin)
                check(cu.cuMemcpy2DAsync(block, on.handle))

    on.enqueue(name, work, reads, [dst])


def _recycle(allocator: Any, handles: HandlePool, reusable: list[tuple[Any, int]]) -> None:
    with contextlib.suppress(RefimplError):  # After a kernel's fault, every call fails.
        allocator.keep_free_memory(False)
    handles.memory += reusable
