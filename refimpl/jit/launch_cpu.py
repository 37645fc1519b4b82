"""Loading a compiled CPU kernel, and running it on a stream's threads."""

import ctypes
import functools
import threading
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import llvmlite.binding as llvm

from refimpl.device.cpu import CpuDevice
from refimpl.jit import cache
from refimpl.jit.kernel_spec import KernelSpec

#: Fewer elements than this are not worth waking another thread for.
_ELEMENTS_PER_THREAD = 1 << 17
# ctypes lets go of the GIL for the call.
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)

#: A kernel, what packs its arguments, and the engine that owns its code.
Loaded = tuple[Any, Callable[[Any], bytes], object]
_loaded: dict[KernelSpec, Loaded] = {}
_loading = threading.Lock()


def prepare(
    spec: KernelSpec, device: CpuDevice, rows: int, elements: int, arguments: tuple[Any, ...]
) -> Callable[[], None]:
    """Return the work of calling ``kernel(start, stop, *arguments)`` over all ``rows``."""
    entry, pack, _ = _loaded.get(spec) or cache.uninterrupted(_load_once, spec)
    packed = pack(arguments)
    threads = elements // _ELEMENTS_PER_THREAD
    if threads < 2:
        return lambda: entry(0, rows, packed)
    return lambda: device.run_split(lambda start, stop: entry(start, stop, packed), rows, threads)


def _load_once(spec: KernelSpec) -> Loaded:
    with _loading:
        if spec not in _loaded:
            _loaded[spec] = _load(spec)
        return _loaded[spec]


def _load(spec: KernelSpec) -> Loaded:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = target.create_target_machine(cpu, features, opt=3, jit=True)

    def build() -> bytes:
        from refimpl.jit import compiler

        return compiler.to_cpu_object(spec, machine)

    key = repr((spec.fingerprint(), _versions(), target.triple, cpu, features))
    code = cache.get_or_build(f"{spec.symbol}-cpu", key, build)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = _Entry(engine.get_function_address(spec.symbol))
    return entry, spec.packer()[1], engine


@functools.cache
def _versions() -> tuple[str, ...]:
    return version("numba"), version("llvmlite")
