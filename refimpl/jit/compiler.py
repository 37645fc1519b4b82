"""From a kernel spec to machine code, with Numba. Nothing here needs a GPU.

This is the only way into Numba's compiler, and is imported only when the cache has no entry.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable
from types import NoneType
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba import types

from refimpl import dtypes
from refimpl.errors import BackendUnavailableError
from refimpl.jit import cpu_math, intrinsics
from refimpl.jit.intrinsics import Builder, Intrinsic
from refimpl.jit.kernel_spec import CType, KernelSpec, c_type
from refimpl.jit.row_loops import entry_point
from refimpl.jit.template import Variant

Capability = tuple[int, int]
I8, I64 = ir.IntType(8), ir.IntType(64)

# numba-cuda looks this name up when it first compiles, and NumPy 2.5 has removed it.
vars(np).setdefault("row_stack", np.vstack)


def to_ptx(spec: KernelSpec, capability: Capability) -> str:
    """Compile a kernel to PTX. Its entry has the kernel's own name, which profilers then show."""
    from numba import cuda
    from numba.cuda import extending
    from numba.cuda.cudadrv.error import NvvmSupportError

    target = _target(extending, spec.variant._replace(flags=None), capability)
    jit = functools.partial(_device_function, capability)
    kernel = entry_point(spec, cuda, target.lower, jit, target.device_functions)
    first, *rest = map(target.numba_type, spec.parameters())
    signature = types.void(first, *([types.Tuple(rest)] if spec.kind == "row" else rest))
    try:
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=spec.max_threads)
    except NvvmSupportError as error:
        raise BackendUnavailableError(
            f"CUDA's compiler is missing ({error}); install refimpl's cu13 or cu12 extra"
        ) from error
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return str(ptx).replace(mangled, spec.symbol)


def _device_function(capability: Capability, function: Any) -> Any:
    """Do ``cuda.jit(device=True)``, for a given GPU. Numba's own asks the driver which it is."""
    from numba import cuda
    from numba.cuda.compiler import compile_cuda

    def compile_device(args: Any, return_type: Any = None) -> Any:
        if args not in dispatcher.overloads:
            options = {"forceinline": True, "nvvm_options": {"opt": 3}, "cc": capability}
            done = dispatcher.overloads[args] = compile_cuda(function, return_type, args, **options)
            done.target_context.insert_user_function(done.entry_point, done.fndesc, [done.library])
        return dispatcher.overloads[args]

    dispatcher = cuda.jit(function, device=True)
    dispatcher.compile_device = compile_device
    return dispatcher


def link(text: str, capability: Capability) -> bytes:
    """Assemble PTX into a cubin, which a driver older than the compiler can still load."""
    from cuda.bindings import nvjitlink

    ptx = text.encode()
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


def to_cpu_llvm(spec: KernelSpec) -> tuple[str, str]:
    """Compile a kernel to the C function ``(start, stop, arguments)``: its name and its IR."""
    target = _target(numba.extending, spec.variant._replace(flags=None), None)
    vectorisable = {"exp2": cpu_math.exp2, "tanh": cpu_math.tanh}

    def lower(value: Any) -> Any:
        is_ours = isinstance(value, Intrinsic)
        return (is_ours and vectorisable.get(value.emit.__name__)) or target.lower(value)

    options = {"error_model": "numpy", "fastmath": {"contract"}}
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)
    kernel = jit(entry_point(spec, None, lower, jit, target.device_functions))
    first, *rest = spec.parameters()
    read = target.struct_reader((first, *([tuple(rest)] if spec.kind == "row" else rest)))

    def entry(start: int, stop: int, arguments: int) -> None:
        kernel(start, stop, *read(arguments))

    compiled = numba.cfunc("void(int64, int64, int64)", **options)(entry)
    return compiled.native_name, compiled.inspect_llvm()


def to_cpu_object(spec: KernelSpec, machine: Any) -> bytes:
    """Compile a kernel to an object file that exports it."""
    name, text = to_cpu_llvm(spec)
    # Left to Python's collector, the context could be freed before its module, which crashes.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        # Drop the rest. It refers to Numba's runtime, which a warm start does not load.
        for item in (*module.functions, *module.global_variables):
            if item.name == name:
                item.name = spec.symbol
            elif not item.is_declaration:
                item.linkage = llvm.Linkage.internal
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


class _Target:
    """Teaches Numba's CUDA or CPU target our types and intrinsics, for one type and layout."""

    def __init__(self, extending: Any, variant: Variant, capability: Capability | None) -> None:
        self._extending, self._variant, self._capability = extending, variant, capability
        self._pointer_type = _pointer_type(extending)
        self._lowered: dict[Intrinsic[..., Any], Any] = {}
        #: Those compiled so far. Most of a kernel's compilation is theirs, and kernels share them.
        self.device_functions: dict[Any, Any] = {}

    def numba_type(self, layout: Any) -> Any:
        """Translate what :func:`c_type` returns."""
        if not isinstance(layout, CType):
            return types.BaseTuple.from_types([*map(self.numba_type, layout)], type(layout))
        return (self._pointer_type if layout.is_pointer else numba.from_dtype)(layout.dtype)

    def lower(self, value: Any) -> Any:
        """Turn one of our intrinsics into one of Numba's. Leave anything else as it is."""
        if not isinstance(value, Intrinsic):
            return value
        *parameters, result = get_type_hints(value.emit, include_extras=True).values()

        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            emitted = value.emit(Builder(builder, self._variant, self._capability), *arguments)
            return context.get_dummy_value() if result is NoneType else emitted

        @functools.wraps(value.emit)
        def typer(_: Any, *given: Any) -> Any:
            wanted = map(self._intrinsic_type, parameters[1:], given)
            return self._intrinsic_type(result, *given[:1])(*wanted), emit

        return self._lowered.setdefault(value, self._extending.intrinsic(typer))

    def _intrinsic_type(self, hint: Any, given: Any = None) -> Any:
        constants = self._variant.constants()
        acc_t = numba.from_dtype(constants["acc_t"])
        special = {
            NoneType: types.none,
            bool: types.boolean,
            Any: given,
            intrinsics.T: given,
            intrinsics.bits_t: types.Integer.from_bitwidth(acc_t.bitwidth),
            intrinsics.Vector: types.UniTuple(acc_t, constants["VEC_SIZE"]),
            intrinsics.Packed: acc_t if constants["STRIDED"] else types.UniTuple(types.uint32, 4),
        }
        return special[hint] if hint in special else self.numba_type(c_type(hint, constants))

    def struct_reader(self, layout: tuple[Any, ...]) -> Any:
        """Make ``read(address)``, which loads a tuple as ``struct.pack`` laid it out."""

        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            start, codes = builder.inttoptr(arguments[0], I8.as_pointer()), ""

            def read(part: Any) -> Any:
                nonlocal codes
                kind = self.numba_type(part)
                if not isinstance(part, CType):
                    return context.make_tuple(builder, kind, [*map(read, part)])
                offset, codes = struct.calcsize(f"{codes}0{part.code}"), codes + part.code
                field = builder.gep(start, [I64(offset)])
                return builder.load(
                    builder.bitcast(field, context.get_value_type(kind).as_pointer())
                )

            return read(layout)

        signature = self.numba_type(layout)(types.int64)
        return self._extending.intrinsic(lambda _, address: (signature, emit))


_target = functools.cache(_Target)


@functools.cache
def _pointer_type(extending: Any) -> Any:
    """Define ``Pointer`` and its operators for one of Numba's targets."""
    capability = None if extending is numba.extending else (0, 0)  # All GPUs load and store alike.

    class PointerType(types.Type):  # type: ignore[misc]
        def __init__(self, element: dtypes.DType) -> None:
            self.element, wide = element, dtypes.compute_dtype(element)
            self.value_type = types.int64 if element.kind == "i" else numba.from_dtype(wide)
            super().__init__(f"Pointer[{element}]")

    def define(function: Any, typer: Any, emit: Callable[..., Any], *operands: Any) -> None:
        """``typer`` gives the result's type. ``emit`` gets the pointer, advanced by any index."""

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = signature.args[0]
            b = Builder(builder, Variant(pointer.element), capability)
            triples = zip(
                values[1:], signature.args[1:], (types.int64, pointer.value_type), strict=False
            )
            index, *stored = [context.cast(builder, *triple) for triple in triples] or [I64(0)]
            return emit(b, b.advance(values[0], index), *stored) or context.get_dummy_value()

        extending.type_callable(function)(lambda context: typer)
        extending.lower_builtin(function, PointerType, *operands)(lower)

    def ours(kind: Any, result: Callable[[], Any]) -> Any:
        return result() if isinstance(kind, PointerType) else None

    model, held_as = extending.models.PrimitiveModel, I64 if capability else I8.as_pointer()
    extending.register_model(PointerType)(lambda manager, kind: model(manager, kind, held_as))
    index, is_not_null = types.Integer, lambda b, p: b.icmp_signed("!=", b.to_integer(p), I64(0))
    define(bool, lambda p: ours(p, lambda: types.boolean), is_not_null)
    define(operator.add, lambda p, n: ours(p, lambda: p), lambda b, p: p, index)
    define(
        operator.getitem, lambda p, n: ours(p, lambda: p.value_type), Builder.load_element, index
    )
    store = operator.setitem, lambda p, n, x: ours(p, lambda: types.none), Builder.store_element
    define(*store, index, types.Number)
    return PointerType
