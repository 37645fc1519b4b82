"""Loading a cubin and launching it with ``cuLaunchKernelEx``, at a fraction of Numba's cost."""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from refimpl.device.cuda import CudaDevice
from refimpl.device.driver import check, cu
from refimpl.errors import BackendUnavailableError
from refimpl.jit import cache
from refimpl.jit.kernel_spec import KernelSpec, LaunchConfig

_FUNCTION = cu.CUfunction_attribute


def prepare(
    spec: KernelSpec, device: CudaDevice, launch: LaunchConfig, arguments: tuple[Any, ...]
) -> Callable[[], None]:
    """Return the work of launching the kernel on the calc stream."""
    function = _loaded.get((spec, device.index))
    if function is None:
        function = _loaded[spec, device.index] = cache.uninterrupted(_load, spec, device)
    config = _config(launch, device.calc_stream.handle)
    return functools.partial(function.launch, config, arguments)


class _LoadedKernel:
    """A loaded kernel, and a buffer for its arguments. The driver copies that at each launch."""

    def __init__(self, handle: Any, spec: KernelSpec) -> None:
        self._handle = handle
        layout, self._pack = spec.packer()
        codes = layout.format
        self._buffer = ctypes.create_string_buffer(layout.size)
        base = ctypes.addressof(self._buffer)
        offsets = (struct.calcsize(f"{codes[:n]}0{code}") for n, code in enumerate(codes))
        self._pointers = (ctypes.c_void_p * len(codes))(*(base + offset for offset in offsets))
        self._parameters = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()

    def launch(self, config: Any, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            self._buffer.raw = self._pack(arguments)
            status = cu.cuLaunchKernelEx(config, self._handle, self._parameters, 0)
        if status[0]:
            check(status)


#: Kernels by spec and GPU. They live in the GPU's primary context, which lasts.
_loaded: dict[tuple[KernelSpec, int], _LoadedKernel] = {}


def _load(spec: KernelSpec, device: CudaDevice) -> _LoadedKernel:
    device.make_current()
    gpu = device.gpu

    def build() -> bytes:
        from refimpl.jit import compiler

        return compiler.link(compiler.to_ptx(spec, gpu.capability), gpu.capability)

    key = repr((spec.fingerprint(), _versions(), gpu.capability))
    cubin = cache.get_or_build("{}-sm{}{}".format(spec.symbol, *gpu.capability), key, build)
    module = check(cu.cuModuleLoadData(cubin))
    handle = check(cu.cuModuleGetFunction(module, spec.symbol.encode()))
    limit = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    static = check(cu.cuFuncGetAttribute(_FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))
    check(cu.cuFuncSetAttribute(handle, limit, gpu.shared_bytes - static))
    if gpu.capability >= (9, 0):
        large_clusters = _FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        check(cu.cuFuncSetAttribute(handle, large_clusters, 1))
    return _LoadedKernel(handle, spec)


@functools.lru_cache(maxsize=1024)
def _config(launch: LaunchConfig, stream: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = cu.CUstream(stream)
    if launch.clustered:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.blocks[0], 1, 1
        config.attrs, config.numAttrs = [cluster], 1
    return config


@functools.cache
def _versions() -> tuple[object, ...]:
    try:
        paths = [load_nvidia_dynamic_lib(name).abs_path for name in ("nvvm", "nvJitLink")]
    except DynamicLibNotFoundError as error:
        raise BackendUnavailableError(
            "CUDA's compiler libraries are missing; install refimpl's cu13 or cu12 extra"
        ) from error
    # Their own version calls leave out the patch level, but no two builds have the same size.
    return version("numba"), version("numba-cuda"), *map(os.path.getsize, paths)
