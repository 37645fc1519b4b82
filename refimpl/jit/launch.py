"""Enqueueing a kernel on the calc stream of whichever device the tensors are on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVarTuple

from refimpl.device import DeviceContext, Tensor
from refimpl.jit.cache import uninterrupted
from refimpl.jit.kernel_spec import MAX_BLOCKS_YZ, KernelSpec, LaunchConfig, ceil_div, power_of_two
from refimpl.jit.simulator import SimulatedGpu
from refimpl.jit.template import Pointer, Variant

Arguments = TypeVarTuple("Arguments")
Work = Callable[[], None]


def pointer(tensor: Tensor | None) -> Pointer[Any]:
    """Return what the host passes for a pointer to a tensor's first element."""
    return 0 if tensor is None else tensor.address  # type: ignore[return-value]


def fault_pointer(device: DeviceContext) -> Pointer[int]:
    """Return the pointer through which a kernel reports bad data."""
    return device.fault_address  # type: ignore[return-value]


def runs_cuda_kernels(device: DeviceContext) -> bool:
    """Tell whether ``device`` is a GPU, real or simulated."""
    return device.kind == "cuda" or isinstance(device, SimulatedGpu)


def cuda_work(device: Any, spec: KernelSpec, config: LaunchConfig, *arguments: Any) -> Work:
    """Return the work of launching a CUDA kernel, to pass to ``Stream.enqueue``."""
    if device.kind != "cuda":
        return lambda: device.simulate(spec, config, arguments)
    return _launcher("cuda")(spec, device, config, arguments)


def cpu_work(device: Any, spec: KernelSpec, rows: int, width: int, *arguments: Any) -> Work:
    """Return the work of running a CPU kernel on all rows."""
    return _launcher("cpu")(spec, device, rows, rows * width, arguments)


@functools.cache
def _launcher(kind: str) -> Callable[..., Work]:
    """Import a launcher at its first use: one loads the CUDA driver, and the other LLVM."""
    return uninterrupted(_import_launcher, kind)


def _import_launcher(kind: str) -> Callable[..., Work]:
    if kind == "cuda":
        from refimpl.jit import launch_cuda

        return launch_cuda.prepare
    from refimpl.jit import launch_cpu

    return launch_cpu.prepare


def for_each_row(
    kernel: Callable[[int, int, int, *Arguments], None],
    variant: Variant,
    shape: tuple[int, int],
    arguments: tuple[*Arguments],
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
) -> None:
    """Enqueue ``kernel(row, first, step, *arguments)`` for each row of a ``[rows, width]`` grid.

    The kernel handles the columns ``first``, ``first + step``, and so on. On a GPU many threads
    share a row; on the CPU one takes all of it. So a kernel that needs no cooperation between
    threads is written once, for both.
    """
    rows, width = shape
    if rows == 0:
        return
    device, spec = (writes or reads)[0].device, KernelSpec(kernel, variant)
    if runs_cuda_kernels(device):
        work = cuda_work(device, spec, _row_config(rows, width), rows, *arguments)
    else:
        work = cpu_work(device, spec, rows, width, rows, *arguments)
    device.calc_stream.enqueue(kernel.__name__.removesuffix("_kernel"), work, reads, writes)


@functools.lru_cache(maxsize=1024)
def _row_config(rows: int, width: int) -> LaunchConfig:
    across = power_of_two(width, 1, 256)
    # A thread for each of a few thousand rows would leave most multiprocessors with no block.
    down = power_of_two(rows, 1, 32 if width == 1 and rows <= 1 << 15 else 256 // across)
    # Once there are threads to spare, each takes more columns, which repays its start.
    columns = 16 if rows * width >= 1 << 24 else 4
    blocks = ceil_div(max(width, 1), columns * across), min(ceil_div(rows, down), MAX_BLOCKS_YZ), 1
    return LaunchConfig(blocks, (across, down, 1))
