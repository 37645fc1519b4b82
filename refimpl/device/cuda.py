"""An NVIDIA GPU as a device, driven through cuda-python.

Memory comes from a pool in stream order: allocating and freeing are steps of a stream, like
kernels, so neither makes the host wait.
"""

from __future__ import annotations

import weakref
from typing import Any, cast

import numpy as np

from refimpl import dtypes
from refimpl.device import driver, faults, interop
from refimpl.device.context import DeviceContext
from refimpl.device.cuda_stream import CudaEvent, CudaStream
from refimpl.device.driver import check, cu
from refimpl.device.layout import collapse, dense_strides
from refimpl.device.stream import Event, Stream
from refimpl.device.tensor import Storage, Tensor
from refimpl.dtypes import Array
from refimpl.errors import InvalidArgumentError

_POOL = cu.CUmemPool_attribute
_MAX_PITCH = 2**31 - 1


class _Allocation:
    """Goes back to the pool, in its stream's order, when the last tensor lets go of it."""

    __slots__ = ("pointer", "stream")

    def __init__(self, pointer: Any, stream: CudaStream) -> None:
        self.pointer = pointer
        self.stream = stream

    def __del__(self, free: Any = cu.cuMemFreeAsync) -> None:
        free(self.pointer, self.stream.raw)


class CudaDevice(DeviceContext):
    """GPU ``index``, in the primary CUDA context that PyTorch and NCCL use too."""

    kind = "cuda"

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self.gpu = driver.describe(index)
        self._context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
        self.make_current()
        #: Unused ``CUevent`` handles: those without timing, and those with.
        self.spare_events: tuple[list[Any], list[Any]] = ([], [])
        self._pool = _create_pool(index)
        # Pinned host memory has the same address on the GPU.
        pinned = int(check(cu.cuMemHostAlloc(8 * faults.WORDS, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.fault_words = interop.array_at(pinned, dtypes.int64, (faults.WORDS,), (1,), None)
        self.fault_words[:] = 0
        self.calc_stream = self.new_stream("calc")
        weakref.finalize(self, _destroy, self._pool, pinned, self.spare_events).atexit = False

    def make_current(self) -> None:
        cu.cuCtxSetCurrent(self._context)

    def new_event(self, timing: bool = False) -> Event:
        return CudaEvent(self, timing)

    def borrow_stream(self, name: str, handle: int) -> Stream:
        """Use another library's ``CUstream`` as a stream of this context."""
        stream = CudaStream(self, name, handle)
        self._streams.add(stream)
        return stream

    def bytes_in_use(self) -> int:
        """Return the bytes that this context's tensors take."""
        return self._pool_attribute(_POOL.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)

    def take_peak_bytes(self) -> int:
        """Return the most that :meth:`bytes_in_use` has been since the last call."""
        peak = self._pool_attribute(_POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        zero = cu.cuuint64_t(0)
        check(cu.cuMemPoolSetAttribute(self._pool, _POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH, zero))
        return peak

    def close(self) -> None:
        super().close()
        cu.cuMemPoolTrimTo(self._pool, 0)

    def _pool_attribute(self, attribute: Any) -> int:
        return int(check(cu.cuMemPoolGetAttribute(self._pool, attribute)))

    def _dlpack_stream(self) -> int:
        return self.calc_stream.handle or 1  # DLPack calls CUDA's default stream 1.

    def _new_stream(self, name: str) -> Stream:
        return CudaStream(self, name)

    def _allocate(self, nbytes: int, stream: Stream) -> tuple[Storage, int]:
        if nbytes == 0:
            return Storage(None, stream), 0
        if nbytes > self.gpu.memory_bytes:
            raise MemoryError(f"{nbytes} bytes do not fit on a GPU with {self.gpu.memory_bytes}")
        home = cast(CudaStream, stream)
        self.make_current()
        pointer = check(cu.cuMemAllocFromPoolAsync(nbytes, self._pool, home.raw))
        return Storage(_Allocation(pointer, home), home), int(pointer)

    def _copy(self, dst: Tensor, src: Tensor, stream: Stream) -> None:
        _enqueue_copy("copy", dst, src.address, src.strides, [src], stream)

    def _upload(self, dst: Tensor, host: Array, stream: Stream) -> None:
        # The driver stages pageable memory before it returns, so the caller may reuse it. Pinned
        # memory would be read later, and an array that we did not allocate may be pinned.
        if not (host.flags.c_contiguous and host.flags.owndata):
            host = host.copy()
        strides = dense_strides(host.shape)
        _enqueue_copy("copy from host", dst, host.ctypes.data, strides, [], stream)

    def _download(self, tensor: Tensor) -> Array:
        start, stop = tensor.byte_range()
        span = np.empty(stop - start, np.uint8)
        if tensor.size:
            check(cu.cuMemcpyDtoHAsync(span.ctypes.data, start, span.size, self.calc_stream.handle))
            check(cu.cuStreamSynchronize(self.calc_stream.handle))
        first = span.ctypes.data + tensor.address - start
        host = interop.array_at(first, tensor.dtype, tensor.shape, tensor.strides, span)
        return host if tensor.is_contiguous else host.copy()


def _enqueue_copy(
    name: str, dst: Tensor, source: int, strides: tuple[int, ...], reads: list[Tensor], on: Stream
) -> None:
    """Copy with the GPU's copy engine, which moves one run of bytes or evenly spaced runs."""
    if dst.size == 0:
        return
    size = dst.dtype.itemsize
    axes = collapse(dst.shape, dst.strides, strides)
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    if not axes:
        on.enqueue(
            name,
            lambda: check(cu.cuMemcpyAsync(dst.address, source, run * size, on.handle)),
            reads,
            [dst],
        )
        return
    if len(axes) > 1 or not all(run <= pitch <= _MAX_PITCH // size for pitch in axes[0][1:]):
        raise InvalidArgumentError(
            f"device.copy takes contiguous tensors or evenly spaced rows, not strides {strides} "
            f"into {dst}; use ops.contiguous(x)"
        )
    plan = cu.CUDA_MEMCPY2D()
    plan.dstMemoryType, plan.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, dst.address
    if reads:
        plan.srcMemoryType, plan.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, source
    else:
        plan.srcMemoryType, plan.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, source
    plan.WidthInBytes, plan.Height = run * size, axes[0][0]
    plan.dstPitch, plan.srcPitch = axes[0][1] * size, axes[0][2] * size
    on.enqueue(name, lambda: check(cu.cuMemcpy2DAsync(plan, on.handle)), reads, [dst])


def _create_pool(index: int) -> Any:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    pool = check(cu.cuMemPoolCreate(properties))
    # By default a pool hands its free memory back at every host wait, and must map it again.
    keep_all = cu.cuuint64_t(2**64 - 1)
    check(cu.cuMemPoolSetAttribute(pool, _POOL.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep_all))
    # It may also make one stream wait for another to reuse its memory: an order that nobody
    # asked for, and that can deadlock two streams which wait for different peers.
    no_hidden_waits = _POOL.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES
    check(cu.cuMemPoolSetAttribute(pool, no_hidden_waits, 0))
    return pool


def _destroy(pool: Any, pinned: int, spare_events: tuple[list[Any], list[Any]]) -> None:
    for event in (*spare_events[0], *spare_events[1]):
        cu.cuEventDestroy(event)
    cu.cuMemPoolDestroy(pool)
    cu.cuMemFreeHost(pinned)
