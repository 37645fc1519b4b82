"""What is compiled and launched: a kernel in one variant, its arguments' layout, and its grid.

A kernel's parameters are annotated as numbers, pointers, or tuples of those. They travel as
one C struct.
"""

import functools
import hashlib
import inspect
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from refimpl import dtypes
from refimpl.jit.template import Pointer, Variant, globals_read, is_template

Kernel = Callable[..., None]

#: CUDA's limit on the y and z axes of a grid.
MAX_BLOCKS_YZ = 65535
#: CUDA's limit on the threads of a block.
MAX_THREADS = 1024


class LaunchConfig(NamedTuple):
    """The shape of one launch, as in ``kernel<<<blocks, threads, shared_bytes>>>``."""

    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int = 0
    #: The blocks along x are a cluster: they run together, and can read each other's shared memory.
    clustered: bool = False


def ceil_div(a: int, b: int) -> int:
    """Divide, and round up."""
    return -(-a // b)


def power_of_two(at_least: int, low: int, high: int) -> int:
    """Return the first power of two from ``at_least`` up, held between ``low`` and ``high``."""
    return max(low, min(high, 1 << max(at_least - 1, 0).bit_length()))


@dataclass(frozen=True)
class CType:
    """The type of one argument: a number of ``dtype``, or a pointer to such numbers."""

    dtype: dtypes.DType
    is_pointer: bool = False

    @property
    def code(self) -> str:
        """Its character in a ``struct`` format."""
        return "q" if self.is_pointer or self.dtype == dtypes.int64 else self.dtype.char


def c_type(hint: Any, constants: Mapping[str, Any]) -> Any:
    """Turn an annotation into a :class:`CType`, or into a tuple that holds its fields'."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint in (int, float):
        return CType(dtypes.int64 if hint is int else dtypes.as_dtype(constants["acc_t"]))
    if origin is Annotated and isinstance(arguments[1], int):  # A tuple, with its length.
        return (c_type(get_args(arguments[0])[0], constants),) * arguments[1]
    if origin is Annotated:  # With a type, or the name of the template parameter that is one.
        return CType(constants.get(arguments[1], arguments[1]))
    if origin is Pointer:
        return CType(c_type(arguments[0], constants).dtype, is_pointer=True)
    fields = (f[arguments] if getattr(f, "__parameters__", ()) else f for f in _hints(origin))
    return origin(*(c_type(field, constants) for field in fields))


class KernelSpec(NamedTuple):
    """One kernel in one variant."""

    kernel: Kernel
    variant: Variant
    #: Its ``__launch_bounds__``. So many threads must fit into 65,536 registers: 64 each, or more.
    max_threads: int = MAX_THREADS

    @property
    def kind(self) -> str:
        """``"cuda"``, ``"cpu"`` or ``"row"``, after its decorator."""
        return getattr(self.kernel, "template_kind", "cuda")

    @property
    def symbol(self) -> str:
        """The name of its machine code."""
        return re.sub(r"\W", "_", f"refimpl_{self.kernel.__name__}", flags=re.ASCII)

    def parameters(self) -> list[Any]:
        """Return the types of what the host passes. A row kernel gets the number of rows first."""
        hints = _hints(self.kernel)
        passed = {"cuda": hints, "cpu": hints[2:], "row": [int, *hints[3:]]}[self.kind]
        return [c_type(hint, self.variant.constants()) for hint in passed]

    def packer(self) -> tuple[struct.Struct, Callable[[Any], bytes]]:
        """Return the arguments' struct, and a function that packs them into it."""
        flatten = _flattener(parameters := tuple(self.parameters()))
        layout = struct.Struct("".join(leaf.code for leaf in flatten(parameters)))

        @functools.lru_cache(maxsize=64)  # A training loop passes the same few addresses again.
        def pack(arguments: Any) -> bytes:
            return layout.pack(*flatten(arguments))

        return layout, pack

    def fingerprint(self) -> str:
        """Return text that changes whenever the compiler, the source or the variant does."""
        facts = {_digest(str(file)) for file in Path(__file__).parent.glob("*.py")}
        functions: list[Any] = [self.kernel]
        for function in functions:  # The list grows as calls are found.
            facts.add(_digest(inspect.getfile(function)))
            for name in globals_read(function.__code__):
                value = function.__globals__.get(name)
                if isinstance(value, int | float | tuple):
                    facts.add(f"{function.__name__}: {name} = {value}")
                elif is_template(value) and value not in functions:
                    functions.append(value)
        return repr((self.kernel.__name__, *self[1:], self.parameters(), sorted(facts)))


def _flattener(layout: Sequence[Any]) -> Callable[[Any], list[Any]]:
    """Plan the walk over nested tuples once: looking at each number would cost a launch's time."""
    parts, tuples_at = [*layout], []
    for index, _ in enumerate(parts):  # The list grows as tuples are opened.
        while isinstance(parts[index], tuple):
            tuples_at.append(index)
            parts[index : index + 1] = parts[index]
    splices = [(slice(index, index + 1), index) for index in tuples_at]

    def flatten(values: Any) -> list[Any]:
        flat = [*values]
        for place, index in splices:
            flat[place] = flat[index]
        return flat

    return flatten


def _hints(annotated: Any) -> list[Any]:
    hints = get_type_hints(annotated, include_extras=True)
    return [hint for name, hint in hints.items() if name != "return"]


@functools.cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
