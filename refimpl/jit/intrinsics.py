"""The instructions that kernels need beyond Numba's, as LLVM IR and inline PTX.

Each function here emits what a GPU runs. Its annotations are its signature in a kernel, which does
not pass the first argument. Those that serve the CPU too emit plain LLVM, and
``simulator/templates.py`` has each in Python. All code at this level is in this file.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

from refimpl import dtypes
from refimpl.jit.template import Pointer, Variant, acc_t, int32_t, scalar_t

P = ParamSpec("P")
T = TypeVar("T")

#: ``VEC_SIZE`` elements as they lie in memory, and the same as a tuple of ``acc_t``.
Packed: TypeAlias = Annotated[Any, "packed"]
Vector: TypeAlias = tuple[float, ...]
#: An integer as wide as ``acc_t``.
bits_t: TypeAlias = Annotated[int, "bits"]


class Builder:
    """LLVM's IR builder, with a variant and a target."""

    def __init__(
        self, builder: Any, variant: Variant, capability: tuple[int, int] | None = None
    ) -> None:
        from llvmlite import ir  # Here, so that only a compilation loads it.

        self._builder, self.ir, self.void = builder, ir, ir.VoidType()
        self.i8, self.i16, self.i32, self.i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
        self.f16, self.f32, self.f64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
        self.on_gpu, self.capability = capability is not None, capability or (0, 0)
        self.dtype, self.strided = variant.dtype, variant.strided
        self.vec_size = variant.constants()["VEC_SIZE"]
        wide = self.dtype == dtypes.float64
        self.acc_t, self.bits_t = (self.f64, self.i64) if wide else (self.f32, self.i32)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def ptx(self, text: str, constraints: str, result: Any, *arguments: Any) -> Any:
        """Emit inline PTX. With ``~{memory}`` it keeps its place among loads and stores."""
        kind = self.ir.FunctionType(result, [argument.type for argument in arguments])
        return self.asm(kind, text, constraints, arguments, side_effect="memory" in constraints)

    def math(self, on_gpu: str, on_cpu: str | None, *arguments: Any) -> Any:
        """Call a function of CUDA's libdevice, or of LLVM. Without LLVM's name, call C's."""
        name = f"{on_gpu}{'f' * (self.acc_t == self.f32)}"
        if self.on_gpu:
            name = f"__nv_{name}"
        elif on_cpu:
            name = f"llvm.{on_cpu}.{self.acc_t.intrinsic_name}"
        kind = self.ir.FunctionType(self.acc_t, [self.acc_t] * len(arguments))
        function = self.module.globals.get(name) or self.ir.Function(self.module, kind, name)
        return self.call(function, arguments)

    def tuple_of(self, items: list[Any]) -> Any:
        result = self.ir.ArrayType(items[0].type, len(items))(self.ir.Undefined)
        for index, item in enumerate(items):
            result = self.insert_value(result, item, index)
        return result

    def items(self, aggregate: Any) -> list[Any]:
        return [self.extract_value(aggregate, n) for n in range(len(aggregate.type.elements))]

    # What a Pointer's operators emit. On a GPU it is an integer, as inline PTX takes it. On the CPU
    # it is LLVM's pointer to bytes: only then does the vectoriser see that offsets are neighbours.

    def pointer(self, address: Any, kind: Any) -> Any:
        if self.on_gpu:
            return self.inttoptr(address, kind.as_pointer(addrspace=1))  # Global memory.
        return self.bitcast(address, kind.as_pointer())

    def advance(self, address: Any, elements: Any) -> Any:
        offset = self.mul(elements, self.i64(self.dtype.itemsize))
        return self.add(address, offset) if self.on_gpu else self.gep(address, [offset])

    def to_integer(self, address: Any) -> Any:
        return address if self.on_gpu else self.ptrtoint(address, self.i64)

    def load_element(self, address: Any) -> Any:
        return self.widen(
            self.load(self.pointer(address, self.ir.IntType(8 * self.dtype.itemsize)))
        )

    def store_element(self, address: Any, value: Any) -> None:
        bits = self.round(value)
        self.store(bits, self.pointer(address, bits.type))

    def widen(self, bits: Any) -> Any:
        """Turn an element's bits into an ``acc_t``, or an int64."""
        if self.dtype == dtypes.bfloat16:  # It is the upper half of a float32.
            return self.bitcast(self.shl(self.zext(bits, self.i32), self.i32(16)), self.f32)
        if self.dtype == dtypes.float16 and self.on_gpu:
            return self.ptx("cvt.f32.f16 $0, $1;", "=f,h", self.f32, bits)
        if self.dtype == dtypes.float16:
            return self.fpext(self.bitcast(bits, self.f16), self.f32)
        return (
            self.sext(bits, self.i64) if self.dtype.kind == "i" else self.bitcast(bits, self.acc_t)
        )

    def round(self, value: Any) -> Any:
        """Turn an ``acc_t``, or an int64, into the nearest element's bits."""
        if self.dtype == dtypes.bfloat16:
            bits = self.bitcast(value, self.i32)
            odd = self.and_(self.lshr(bits, self.i32(16)), self.i32(1))
            nearest_even = self.lshr(self.add(bits, self.add(odd, self.i32(0x7FFF))), self.i32(16))
            is_nan = self.fcmp_unordered("uno", value, value)
            return self.select(is_nan, self.i16(0x7FC0), self.trunc(nearest_even, self.i16))
        if self.dtype == dtypes.float16 and self.on_gpu:
            return self.ptx("cvt.rn.f16.f32 $0, $1;", "=h,f", self.i16, value)
        if self.dtype == dtypes.float16:
            return self.bitcast(self.fptrunc(value, self.f16), self.i16)
        element = self.ir.IntType(8 * self.dtype.itemsize)
        return (self.trunc if self.dtype.kind == "i" else self.bitcast)(value, element)


class Intrinsic(Generic[P, T]):
    """Decorates an emitter. Calling the result from Python runs the simulator's version."""

    simulated: Callable[P, T]

    def __init__(self, emit: Callable[Concatenate[Builder, P], T]) -> None:
        self.emit = emit
        functools.update_wrapper(self, emit)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.simulated(*args, **kwargs)


# Arithmetic


@Intrinsic
def exp2(b: Builder, x: acc_t) -> acc_t:
    """Return 2**x for x <= 0, within 2 ulps. A subnormal may be 0. The CPU's is in ``cpu_math``."""
    if b.acc_t == b.f64:
        return b.math("exp2", "exp2", x)
    return b.ptx("ex2.approx.ftz.f32 $0, $1;", "=f,f", b.f32, x)


@Intrinsic
def log(b: Builder, x: acc_t) -> acc_t:
    """Return the natural logarithm."""
    return b.math("log", "log", x)


@Intrinsic
def log1p(b: Builder, x: acc_t) -> acc_t:
    """Return ``log(1 + x)``, without rounding the sum."""
    return b.math("log1p", None, x)


@Intrinsic
def tanh(b: Builder, x: acc_t) -> acc_t:
    """Return the hyperbolic tangent. The CPU's is in ``cpu_math``."""
    return b.math("tanh", "tanh", x)


@Intrinsic
def fmax(b: Builder, x: acc_t, y: acc_t) -> acc_t:
    """Return the larger number. A NaN is passed over: it shows in the sum of exponentials."""
    return b.math("fmax", "maxnum", x, y)


@Intrinsic
def fma(b: Builder, x: acc_t, y: acc_t, z: acc_t) -> acc_t:
    """Return ``x * y + z``, rounded once."""
    return b.math("fma", "fma", x, y, z)


@Intrinsic
def select(b: Builder, condition: bool, x: acc_t, y: acc_t) -> acc_t:
    """Return ``x if condition else y`` with no branch, at which a warp could diverge."""
    if not b.on_gpu or b.acc_t == b.f64:
        return b.select(condition, x, y)
    text = "{ .reg .pred p; setp.ne.u32 p, $3, 0; selp.f32 $0, $1, $2, p; }"
    return b.ptx(text, "=f,f,f,r", b.f32, x, y, b.zext(condition, b.i32))


@Intrinsic
def to_int32(b: Builder, count: int) -> int32_t:
    """Truncate a count. Numba widens all integers to 64 bits, which take a GPU two instructions."""
    return b.trunc(count, b.i32)


@Intrinsic
def udiv32(b: Builder, x: int, y: int) -> int:
    """Return ``x // y`` for counts below 2**32. In 64 bits a GPU would call a subroutine."""
    return b.zext(b.udiv(b.trunc(x, b.i32), b.trunc(y, b.i32)), b.i64)


@Intrinsic
def item(b: Builder, values: Any, index: int) -> acc_t:
    """Return ``values[index]`` through a local array. That stands for ``#pragma unroll``.

    NVVM unrolls even a long loop to be rid of such an array, but not to be rid of Numba's switch.
    """
    with b.goto_entry_block():
        array = b.alloca(values.type)
    b.store(values, array)
    return b.load(b.gep(array, [b.i64(0), index]))


@Intrinsic
def replace(b: Builder, values: T, index: int, value: acc_t) -> T:
    """Return a tuple with one item changed. A tuple lives in registers; an array might not."""
    items = enumerate(b.items(values))
    return b.tuple_of([b.select(b.icmp_signed("==", index, b.i64(n)), value, x) for n, x in items])


# Bits, and the CPU's vectoriser


@Intrinsic
def reassociable_add(b: Builder, x: acc_t, y: acc_t) -> acc_t:
    """Add, with leave to keep several partial sums of a loop, one for each SIMD lane."""
    return b.fadd(x, y, flags=("reassoc", "nsz"))


@Intrinsic
def float_as_int(b: Builder, x: acc_t) -> bits_t:
    return b.bitcast(x, b.bits_t)


@Intrinsic
def int_as_float(b: Builder, bits: bits_t) -> acc_t:
    return b.bitcast(bits, b.acc_t)


# Global memory


@Intrinsic
def as_int64(b: Builder, pointer: Any) -> Pointer[int]:
    """Reinterpret a pointer, as ``reinterpret_cast<int64_t*>`` does."""
    return pointer


@Intrinsic
def as_int32(b: Builder, pointer: Any) -> Pointer[int32_t]:
    """Reinterpret a pointer, as ``reinterpret_cast<int32_t*>`` does."""
    return pointer


@Intrinsic
def to_address(b: Builder, pointer: Any) -> int:
    """Return a pointer's address in bytes."""
    return b.to_integer(pointer)


@Intrinsic
def atomic_exch(b: Builder, pointer: Pointer[int], value: int) -> int:
    """Store a value and return the one that it replaced, in one step."""
    return b.atomic_rmw("xchg", b.pointer(pointer, b.i64), value, "monotonic")


@Intrinsic
def threadfence_system(b: Builder) -> None:
    """Make this thread's earlier stores visible to the host before its later ones."""
    if b.on_gpu:
        b.ptx("membar.sys;", "~{memory}", b.void)
    else:
        b.fence("release")


# Vectorised loads and stores. From here on, everything is for GPUs only.


@Intrinsic
def load_vector(b: Builder, pointer: Pointer[scalar_t], wanted: bool) -> Packed:
    """Load ``VEC_SIZE`` elements at once if ``wanted``, without a branch. Else return anything."""
    if not b.strided:
        return _load_16_bytes(b, "global", pointer, wanted)
    before = b.block
    with b.if_then(wanted):
        value, loaded = b.load_element(pointer), b.block
    result = b.phi(b.acc_t)
    result.add_incoming(b.acc_t(0), before)
    result.add_incoming(value, loaded)
    return result


def _load_16_bytes(b: Builder, space: str, address: Any, wanted: Any) -> Any:
    load = f"@p ld.{space}.v4.u32 {{$0, $1, $2, $3}}, [$4];"
    text = f"{{ .reg .pred p; setp.ne.u32 p, $5, 0; {load} }}"
    constraints = f"=r,=r,=r,=r,{'l' if space == 'global' else 'r'},r,~{{memory}}"
    result = b.ir.LiteralStructType([b.i32] * 4)
    return b.tuple_of(b.items(b.ptx(text, constraints, result, address, b.zext(wanted, b.i32))))


@Intrinsic
def unpack(b: Builder, packed: Packed) -> Vector:
    """Widen the elements that were loaded."""
    if b.strided:
        return b.tuple_of([packed])
    words = b.items(packed)
    if b.dtype == dtypes.bfloat16:
        halves = [(b.shl(w, b.i32(16)), b.and_(w, b.i32(0xFFFF0000))) for w in words]
        return b.tuple_of([b.bitcast(half, b.f32) for pair in halves for half in pair])
    if b.dtype == dtypes.float16:
        split = ("mov.b32 {$0, $1}, $2;", "=h,=h,r", b.ir.LiteralStructType([b.i16, b.i16]))
        return b.tuple_of([b.widen(half) for w in words for half in b.items(b.ptx(*split, w))])
    if b.dtype == dtypes.float64:
        join = ("mov.b64 $0, {$1, $2};", "=d,r,r", b.f64)
        return b.tuple_of([b.ptx(*join, *words[n : n + 2]) for n in (0, 2)])
    return b.tuple_of([b.bitcast(word, b.f32) for word in words])


@Intrinsic
def splat(b: Builder, value: acc_t) -> Vector:
    """Return ``VEC_SIZE`` copies of a value."""
    return b.tuple_of([value] * b.vec_size)


@Intrinsic
def store_vector(b: Builder, pointer: Pointer[scalar_t], values: Vector) -> None:
    """Round ``VEC_SIZE`` values to elements, and store them at once."""
    items = b.items(values)
    if b.strided:
        b.store_element(pointer, items[0])
    elif b.dtype == dtypes.float64:
        b.ptx("st.global.v2.f64 [$0], {$1, $2};", "l,d,d,~{memory}", b.void, pointer, *items)
    else:
        if b.dtype == dtypes.float32:
            words = [b.bitcast(item, b.i32) for item in items]
        else:
            words = [_pack_pair(b, *items[n : n + 2]) for n in range(0, 8, 2)]
        text = "st.global.v4.u32 [$0], {$1, $2, $3, $4};"
        b.ptx(text, "l,r,r,r,r,~{memory}", b.void, pointer, *words)


def _pack_pair(b: Builder, low: Any, high: Any) -> Any:
    if b.capability < (8, 0):
        return b.ptx("mov.b32 $0, {$1, $2};", "=r,h,h", b.i32, b.round(low), b.round(high))
    pair = "bf16x2" if b.dtype == dtypes.bfloat16 else "f16x2"
    return b.ptx(f"cvt.rn.{pair}.f32 $0, $1, $2;", "=r,f,f", b.i32, high, low)


# Warps


@Intrinsic
def shfl_xor_sync(b: Builder, mask: int, value: acc_t, lane_mask: int) -> acc_t:
    """Swap values with the lane ``lane ^ lane_mask``. All the lanes in ``mask`` must call this."""
    text, bits = "shfl.sync.bfly.b32 $0, $1, $2, 31, $3;", b.bitcast(value, b.bits_t)
    how, result = (b.trunc(lane_mask, b.i32), b.trunc(mask, b.i32)), b.bits_t(0)
    for shift in map(b.bits_t, range(0, b.bits_t.width, 32)):
        word = b.ptx(text, "=r,r,r,r,~{memory}", b.i32, b.trunc(b.lshr(bits, shift), b.i32), *how)
        result = b.or_(result, b.shl(b.zext(word, b.bits_t), shift))
    return b.bitcast(result, b.acc_t)


@Intrinsic
def syncwarp(b: Builder, mask: int) -> None:
    """Wait for the lanes in ``mask``, and order their memory accesses."""
    b.ptx("bar.warp.sync $0;", "r,~{memory}", b.void, b.trunc(mask, b.i32))


# Dynamic shared memory, as an array of acc_t or by byte offsets


@Intrinsic
def store_shared(b: Builder, index: int, value: acc_t) -> None:
    address, kind, register = _shared_item(b, index)
    b.ptx(f"st.shared.{kind} [$0], $1;", f"r,{register},~{{memory}}", b.void, address, value)


@Intrinsic
def load_shared(b: Builder, index: int) -> acc_t:
    address, kind, register = _shared_item(b, index)
    return b.ptx(f"ld.shared.{kind} $0, [$1];", f"={register},r,~{{memory}}", b.acc_t, address)


@Intrinsic
def cp_async(b: Builder, offset: int, pointer: Pointer[scalar_t]) -> None:
    """Begin to copy 16 bytes to shared memory. They pass through no register."""
    text = "cp.async.cg.shared.global [$0], [$1], 16;"
    b.ptx(text, "r,l,~{memory}", b.void, _shared_address(b, offset), pointer)


@Intrinsic
def cp_async_wait_all(b: Builder) -> None:
    """Wait for the copies that this thread began."""
    b.ptx("cp.async.wait_all;", "~{memory}", b.void)


@Intrinsic
def load_shared_vector(b: Builder, offset: int, wanted: bool) -> Packed:
    """Like :func:`load_vector`, from shared memory."""
    return _load_16_bytes(b, "shared", _shared_address(b, offset), wanted)


def _shared_address(b: Builder, offset: Any) -> Any:
    memory = b.module.globals.get("shared_memory")
    if memory is None:
        memory = b.ir.GlobalVariable(
            b.module, b.ir.ArrayType(b.i8, 0), "shared_memory", addrspace=3
        )
        memory.linkage, memory.align = "external", 128
    return b.add(b.ptrtoint(memory, b.i32), b.trunc(offset, b.i32))


def _shared_item(b: Builder, index: Any) -> tuple[Any, str, str]:
    """Return an item's address, its PTX type and its register class."""
    address = _shared_address(b, b.mul(index, b.i64(b.bits_t.width // 8)))
    return (address, "f64", "d") if b.acc_t == b.f64 else (address, "f32", "f")


# Thread block clusters. Before compute capability 9.0 there are none, and a block is alone.


@Intrinsic
def load_cluster_shared(b: Builder, block: int, index: int) -> acc_t:
    """Load from the shared memory of a block in this cluster: distributed shared memory."""
    if b.capability < (9, 0):
        return load_shared.emit(b, index)
    address, kind, register = _shared_item(b, index)
    there = b.ptx(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", b.i32, address, b.trunc(block, b.i32)
    )
    text = f"ld.shared::cluster.{kind} $0, [$1];"
    return b.ptx(text, f"={register},r,~{{memory}}", b.acc_t, there)


@Intrinsic
def cluster_arrive(b: Builder, release: bool) -> None:
    """Arrive at the cluster's barrier. With ``release``, this thread's stores come along."""
    if b.capability >= (9, 0):
        with b.if_else(release) as branches:
            for branch, order in zip(branches, ("release", "relaxed"), strict=True):
                with branch:
                    b.ptx(f"barrier.cluster.arrive.{order};", "~{memory}", b.void)


@Intrinsic
def cluster_wait(b: Builder) -> None:
    """Wait until every thread of the cluster has arrived."""
    if b.capability >= (9, 0):
        b.ptx("barrier.cluster.wait.acquire;", "~{memory}", b.void)
