"""Strided copies and casts on the device, and the copies that make a tensor fit a kernel."""

import itertools
import math
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from refimpl import dtypes
from refimpl.device import Tensor
from refimpl.device.layout import collapse
from refimpl.errors import InvalidArgumentError
from refimpl.jit.launch import for_each_row, pointer
from refimpl.jit.template import Variant, row_kernel, scalar_t
from refimpl.kernels.rows import LabelRows, Rows, as_rows, broadcast_rows, col_stride, row_pointer

#: A kernel numbers its rows in 32 bits, so a copy of more elements than this goes in halves.
MAX_ELEMENTS = 2**32 - 1
#: The types in which bits are moved, by their size.
WORDS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}

source_t: TypeAlias = Annotated[float, "SOURCE"]


class CopyFlags(NamedTuple):
    """The template argument of :func:`copy_kernel`."""

    source: dtypes.DType


@row_kernel
def copy_kernel(
    row: int, first: int, step: int, dst: Rows[scalar_t], src: Rows[source_t], width: int
) -> None:
    """``dst[row, :] = src[row, :]``: a cast between float types, or a move of integer words."""
    target, source = row_pointer(dst, row), row_pointer(src, row)
    to, by, a = col_stride(dst), col_stride(src), first
    # On a GPU four loads go out before the first store. On a CPU the plain loop is vectorised.
    while step > 1 and a + 3 * step < width:
        b, c, d = a + step, a + 2 * step, a + 3 * step
        loaded = source[a * by], source[b * by], source[c * by], source[d * by]
        target[a * to], target[b * to], target[c * to], target[d * to] = loaded
        a = d + step
    while a < width:
        target[a * to] = source[a * by]
        a += step


def copy_into(dst: Tensor, src: Tensor) -> None:
    """Enqueue ``dst[...] = src``. They have one shape, and one type unless both are floats."""
    if dst.size == 0:
        return
    if dst.size > MAX_ELEMENTS:
        axis = dst.shape.index(length := max(dst.shape))
        for half in (slice(length // 2), slice(length // 2, None)):
            part = (*[slice(None)] * axis, half)
            copy_into(dst[part], src[part])
        return
    # Each axis is (length, stride in dst, stride in src).
    axes = collapse(dst.shape, dst.strides, src.strides)
    *leading, columns = [(1, 0, 0)] * (3 - len(axes)) + axes
    size, word = dst.dtype.itemsize, dst.dtype.itemsize
    dense = dst.dtype == src.dtype and columns[1:] == (1, 1)
    if dense:
        steps = [stride * size for axis in leading for stride in axis[1:]]
        word = widest_word(columns[0] * size, dst.address, src.address, *steps)
        leading = [(n, a * size // word, b * size // word) for n, a, b in leading]
        columns = (columns[0] * size // word, 1, 1)
    kinds = (WORDS[word],) * 2 if dst.dtype == src.dtype else (dst.dtype, src.dtype)
    variant = Variant(kinds[0], not dense, CopyFlags(kinds[1]))

    # A kernel walks three axes. Any others take a launch for each index, so they are the shortest.
    *outer, batches, rows = leading if len(leading) == 2 else sorted(leading)
    for index in itertools.product(*(range(axis[0]) for axis in outer)):
        sides = []
        for side, tensor, kind in zip((1, 2), (dst, src), kinds, strict=True):
            offset = sum(i * axis[side] for i, axis in zip(index, outer, strict=True))
            start = pointer(tensor) + offset * kind.itemsize  # On the host it counts bytes.
            sides.append(Rows(start, rows[0], batches[side], rows[side], columns[side]))
        shape, arguments = (batches[0] * rows[0], columns[0]), (sides[0], sides[1], columns[0])
        for_each_row(copy_kernel, variant, shape, arguments, (src,), (dst,))


def widest_word(*byte_counts: int) -> int:
    """Return the bytes in the widest word that divides all these addresses, steps and lengths."""
    return math.gcd(8, *byte_counts)


def copy_of(x: Tensor, dtype: dtypes.DType | None = None) -> Tensor:
    """Return a contiguous copy of ``x``, of type ``dtype`` if that is given."""
    result = x.device.empty(x.shape, x.dtype if dtype is None else dtype)
    copy_into(result, x)
    return result


def contiguous(x: Tensor, dtype: dtypes.DType | None = None) -> Tensor:
    """Return ``x`` if it is contiguous and of type ``dtype``, else a copy that is."""
    return x if x.is_contiguous and (dtype is None or x.dtype == dtype) else copy_of(x, dtype)


def rows_of(x: Tensor, may_copy: bool = True) -> tuple[Tensor, Rows[Any]]:
    """Describe ``x`` to a kernel, or a contiguous copy if its rows are too scattered for that."""
    rows = as_rows(x)
    if rows is not None:
        return x, rows
    if not may_copy:
        raise InvalidArgumentError(f"out has more than two unevenly spaced leading axes: {x}")
    return rows_of(contiguous(x))


def adjacent_rows(x: Tensor) -> tuple[Tensor, Rows[Any]]:
    """Like :func:`rows_of`, for a kernel that needs the columns of a row to be adjacent."""
    x, rows = rows_of(x)
    return (x, rows) if rows.col_stride == 1 else rows_of(contiguous(x))


def per_row(x: Tensor) -> tuple[Tensor, Rows[Any]]:
    """Like :func:`rows_of`, for one item a row. A single item stands for every row."""
    rows = broadcast_rows(x) if x.size == 1 else as_rows(x, has_columns=False)
    return per_row(contiguous(x)) if rows is None else (x, rows)


def label_rows(x: Tensor) -> tuple[Tensor, LabelRows]:
    """Like :func:`rows_of`, for one int32 or int64 id a row."""
    rows = as_rows(x, False, x.dtype.itemsize // 4)
    return label_rows(contiguous(x)) if rows is None else (x, rows)
