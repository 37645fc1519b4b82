"""What refimpl's kernel templates need beyond Numba's names: pointers, and each intrinsic."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from refimpl import dtypes
from refimpl.jit import intrinsics
from refimpl.jit.kernel_spec import CType, KernelSpec
from refimpl.jit.row_loops import entry_point
from refimpl.jit.simulator.cuda import cuda, refusal
from refimpl.jit.simulator.memory import Region, dynamic_shared
from refimpl.jit.simulator.races import ATOMIC, LOAD, STORE
from refimpl.jit.simulator.scheduler import Block, current, running
from refimpl.jit.simulator.source import KERNEL_CODE

_GLOBAL = Region("global", "global memory", None)


def bind(spec: KernelSpec, arguments: Sequence[Any]) -> Callable[[], object]:
    """Return what each thread of a launch runs."""

    def mark(function: Any) -> Any:
        function.__globals__[KERNEL_CODE] = True  # These globals are the copy's own.
        return function

    first, *rest = map(_convert, spec.parameters(), arguments)
    kernel = entry_point(spec, cuda, lambda value: value, mark)
    if spec.kind == "row":
        return functools.partial(kernel, first, rest)
    return functools.partial(mark(kernel), first, *rest)


@dataclass(frozen=True, slots=True)
class _SimulatedPointer:
    """A ``Pointer`` to host memory."""

    address: int
    dtype: dtypes.DType
    region: Region = _GLOBAL

    def __bool__(self) -> bool:
        return self.address != 0

    def __add__(self, elements: int) -> "_SimulatedPointer":
        address = self.address + int(elements) * self.dtype.itemsize
        return _SimulatedPointer(address, self.dtype, self.region)

    def __getitem__(self, index: int) -> Any:
        return (self + index).load(1)[0]

    def __setitem__(self, index: int, value: Any) -> None:
        (self + index).store([value])

    def load(self, count: int) -> Sequence[Any]:
        size = self.dtype.itemsize * count
        self.region.touch(running(), LOAD, self.address, size)
        current.device.on_load(self.address, size)
        items = np.frombuffer(ctypes.string_at(self.address, size), self.dtype)
        return tuple(items.tolist() if self.dtype.kind == "i" else items.astype(self._wide))

    def store(self, values: Sequence[Any], kind: str = STORE) -> None:
        data = np.array(values, self._wide).astype(self.dtype).tobytes()
        changes = data != ctypes.string_at(self.address, len(data))
        self.region.touch(running(), kind, self.address, len(data), changes)
        ctypes.memmove(self.address, data, len(data))

    @property
    def _wide(self) -> dtypes.DType:
        return dtypes.int64 if self.dtype.kind == "i" else dtypes.compute_dtype(self.dtype)


def _convert(layout: Any, value: Any) -> Any:
    """Give an argument the types that it has in a compiled kernel."""
    if not isinstance(layout, CType):
        return _tuple_like(layout, map(_convert, layout, value))
    if layout.is_pointer:
        return _SimulatedPointer(int(value), layout.dtype)
    return int(value) if layout.dtype.kind == "i" else layout.dtype.type(value)


def _tuple_like(model: Any, items: Iterable[Any]) -> Any:
    return getattr(model, "_make", tuple)(items)


# The intrinsics


def _fitting(count: int, low: int, high: int) -> int:
    assert low <= count < high, f"{count} does not fit in 32 bits"
    return count


def _fma(x: float, y: float, z: float) -> Any:
    if not np.isfinite((x, y, z, x * y + z)).all():
        return x * y + z
    return current.acc_t(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)))


def _replace(values: Any, index: int, value: float) -> Any:
    return _tuple_like(values, (*values[:index], current.acc_t(value), *values[index + 1 :]))


def _atomic_exch(pointer: Any, value: int) -> Any:
    old = ctypes.c_int64.from_address(pointer.address).value
    pointer.store([value], ATOMIC)
    return old


def _load_vector(pointer: Any, wanted: bool) -> Any:
    return pointer.load(current.VEC_SIZE) if wanted else None


def _shared(block: Block, offset: int, dtype: Any) -> _SimulatedPointer:
    if not 0 <= offset < block.launch.config.shared_bytes:
        raise refusal(f"byte {offset} is outside shared memory")
    region = dynamic_shared(block)
    return _SimulatedPointer(region.start + offset, np.dtype(dtype), region)


def _shared_item(index: int, block: Block | None = None) -> _SimulatedPointer:
    return _shared(block or running().block, index * current.ACC_SIZE, current.acc_t)


def _staged(offset: int) -> Any:
    return _shared(running().block, offset, current.DTYPE)


def _cluster_arrive(release: bool) -> None:
    me, cluster = running(), running().block.cluster
    me.arrived_at = me.launch.arrive(
        me,
        "cluster_arrive()",
        cluster[0],
        lambda: [thread for block in cluster for thread in block.threads],
        orders_stores=release,
    )


def _cluster_wait() -> None:
    me = running()
    if me.arrived_at is None:
        raise refusal("cluster_wait must follow cluster_arrive")
    me.launch.wait(me, me.arrived_at)
    me.arrived_at = None


_SIMULATED: dict[Any, Callable[..., Any]] = {
    intrinsics.exp2: lambda x: np.exp2(current.acc_t(x)),
    intrinsics.log: lambda x: np.log(current.acc_t(x)),
    intrinsics.log1p: lambda x: np.log1p(current.acc_t(x)),
    intrinsics.tanh: lambda x: np.tanh(current.acc_t(x)),
    intrinsics.fmax: np.fmax,
    intrinsics.fma: _fma,
    intrinsics.select: lambda condition, x, y: x if condition else y,
    intrinsics.to_int32: lambda count: _fitting(count, -(2**31), 2**31),
    intrinsics.udiv32: lambda x, y: _fitting(x, 0, 2**32) // _fitting(y, 1, 2**32),
    intrinsics.item: lambda values, index: values[index],
    intrinsics.replace: _replace,
    intrinsics.float_as_int: lambda x: int(current.acc_t(x).view(f"i{current.ACC_SIZE}")),
    intrinsics.as_int32: lambda pointer: _SimulatedPointer(pointer.address, dtypes.int32),
    intrinsics.as_int64: lambda pointer: _SimulatedPointer(pointer.address, dtypes.int64),
    intrinsics.to_address: lambda pointer: pointer.address,
    intrinsics.atomic_exch: _atomic_exch,
    intrinsics.threadfence_system: cuda.threadfence_system,
    intrinsics.load_vector: _load_vector,
    intrinsics.unpack: tuple,
    intrinsics.splat: lambda value: (current.acc_t(value),) * current.VEC_SIZE,
    intrinsics.store_vector: _SimulatedPointer.store,
    intrinsics.shfl_xor_sync: cuda.shfl_xor_sync,
    intrinsics.syncwarp: cuda.syncwarp,
    intrinsics.store_shared: lambda index, x: _shared_item(index).store([x]),
    intrinsics.load_shared: lambda index: _shared_item(index)[0],
    intrinsics.cp_async: lambda offset, source: _staged(offset).store(_load_vector(source, True)),
    intrinsics.cp_async_wait_all: lambda: None,
    intrinsics.load_shared_vector: lambda offset, wanted: (
        wanted and _load_vector(_staged(offset), True)
    ),
    intrinsics.load_cluster_shared: lambda block, index: _shared_item(
        index, running().block.cluster[block]
    )[0],
    intrinsics.cluster_arrive: _cluster_arrive,
    intrinsics.cluster_wait: _cluster_wait,
}
for _intrinsic, _function in _SIMULATED.items():
    _intrinsic.simulated = _function
