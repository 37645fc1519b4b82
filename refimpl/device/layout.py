"""Arithmetic on shapes and strides. Strides count elements, not bytes."""

from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    """Return the strides of a C-ordered tensor with no gaps."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length or 1
    return tuple(reversed(strides))


def collapse(shape: Shape, *strides: Shape) -> list[Shape]:
    """Describe one walk over several tensors with as few axes as possible.

    Each axis comes back as ``(length, its stride in each tensor...)``. Axes of length 1 go, and
    neighbours join where every tensor steps evenly across both.
    """
    axes: list[Shape] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if axes and list(axes[-1][1:]) == [step * length for step in steps]:
            length *= axes.pop()[0]
        axes.append((length, *steps))
    return axes


def extent(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Return the half-open range of element offsets that a tensor touches."""
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1


def may_repeat(shape: Shape, strides: Shape) -> bool:
    """Tell whether two indices might name the same element, as in a broadcast."""
    reach = 0
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride <= reach:
            return 0 not in shape
        reach += (length - 1) * stride
    return False
