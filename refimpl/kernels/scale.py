"""Scaling a matrix by numbers that are on the device, with one rounding. It also fills one."""

from typing import Any

from refimpl.device import Tensor
from refimpl.jit.launch import for_each_row, pointer
from refimpl.jit.template import Pointer, Variant, acc_t, device_function, row_kernel, scalar_t
from refimpl.kernels.rows import Rows, broadcast_rows, row_pointer


@row_kernel
def scale_kernel(
    row: int,
    first: int,
    step: int,
    dst: Rows[scalar_t],
    src: Rows[acc_t],
    factors: Rows[acc_t],
    width: int,
    add: int,
) -> None:
    """``dst[row, :] = src[row, :] * factors[row]``, or ``+=``. A 0 stays 0, whatever the factor."""
    target, source = row_pointer(dst, row), row_pointer(src, row)
    factor = row_pointer(factors, row)[0]
    a = first
    # On a GPU four loads go out before the first store. On a CPU the plain loop is vectorised.
    while step > 1 and a + 3 * step < width:
        b, c, d = a + step, a + 2 * step, a + 3 * step
        loaded = source[a], source[b], source[c], source[d]
        store_scaled(target + a, loaded[0], factor, add)
        store_scaled(target + b, loaded[1], factor, add)
        store_scaled(target + c, loaded[2], factor, add)
        store_scaled(target + d, loaded[3], factor, add)
        a = d + step
    while a < width:
        store_scaled(target + a, source[a], factor, add)
        a += step


@device_function
def store_scaled(target: Pointer[scalar_t], x: acc_t, factor: acc_t, add: int) -> None:
    value = x * factor if x != acc_t(0) else acc_t(0)
    target[0] = target[0] + value if add else value


@row_kernel
def fill_kernel(
    row: int, first: int, step: int, dst: Rows[scalar_t], width: int, value: acc_t
) -> None:
    """``dst[row, :] = value``."""
    for col in range(first, width, step):
        row_pointer(dst, row)[col] = value


def scale_into(dst: Tensor, src: Tensor, factors: Tensor, add: bool = False) -> None:
    """Enqueue ``dst = src * factors``, or ``+=``. ``src`` and ``factors`` are ``acc_t``.

    ``dst`` is a vector, or a matrix with adjacent columns. The rest have its rows, or are scalars.
    """
    rows, width = (*dst.shape, 1)[:2]
    arguments = _rows(dst), _rows(src), _rows(factors), width, int(add)
    reads = (src, factors, dst) if add else (src, factors)
    for_each_row(scale_kernel, Variant(dst.dtype), (rows, width), arguments, reads, (dst,))


def fill(dst: Tensor, value: float) -> None:
    """Enqueue ``dst[...] = value``, for a vector or a matrix with adjacent columns."""
    rows, width = (*dst.shape, 1)[:2]
    arguments = _rows(dst), width, value
    for_each_row(fill_kernel, Variant(dst.dtype), (rows, width), arguments, (), (dst,))


def _rows(x: Tensor) -> Rows[Any]:
    return Rows(pointer(x), x.shape[0], 0, x.strides[0], 1) if x.shape else broadcast_rows(x)
