"""The process group's calls. Each takes a list of every rank's input, and returns their results.

Floats are computed in float64. Integers keep their type, so they wrap as they do on a device, and
a sum or product of bools is their "or" or "and". A rank that gets no result has ``None``.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refimpl import dtypes
from refimpl.dtypes import Array

PerRank: TypeAlias = Sequence[ArrayLike]


def exact(x: ArrayLike) -> Array:
    """Return a copy in which floats are float64."""
    array = np.array(x)
    return array.astype(np.float64) if array.dtype in dtypes.FLOATS else array


def all_reduce(xs: PerRank, op: str = "sum") -> list[Array]:
    """Every rank gets the elementwise sum, max, min, prod or avg."""
    stack = np.stack([exact(x) for x in xs])
    with np.errstate(all="ignore"):
        result = getattr(stack, "mean" if op == "avg" else op)(axis=0)
    return [np.array(result).astype(stack.dtype) for _ in xs]


def reduce(xs: PerRank, op: str = "sum", root: int = 0) -> list[Array | None]:
    """Only the root gets the reduction."""
    return _only(root, all_reduce(xs, op))


def reduce_scatter(xs: PerRank, op: str = "sum") -> list[Array]:
    """Rank r gets block r of axis 0 of the reduction."""
    return np.split(all_reduce(xs, op)[0], len(xs))


def all_gather(xs: PerRank, offset: int = 0, numel: int | None = None) -> list[Array]:
    """Every rank gets the inputs, or their flat slices, joined along axis 0."""
    blocks = [np.atleast_1d(exact(x)) for x in xs]
    if offset or numel is not None:
        blocks = [block.reshape(-1)[offset:][:numel] for block in blocks]
    return [np.concatenate(blocks) for _ in xs]


def broadcast(xs: PerRank, root: int = 0) -> list[Array]:
    """Every rank gets the root's input."""
    return [exact(xs[root]) for _ in xs]


def scatter(xs: PerRank, root: int = 0) -> list[Array]:
    """Rank r gets block r of axis 0 of the root's input."""
    return np.split(exact(xs[root]), len(xs))


def gather(xs: PerRank, root: int = 0) -> list[Array | None]:
    """Only the root gets the inputs joined along axis 0."""
    return _only(root, all_gather(xs))


def all_to_all(xs: PerRank, in_splits: Sequence[Sequence[int]] | None = None) -> list[Array]:
    """Rank r gets every rank's block r. Rank i's block r has ``in_splits[i][r]`` rows."""
    blocks = [
        np.split(exact(x), len(xs) if in_splits is None else np.cumsum(in_splits[rank])[:-1])
        for rank, x in enumerate(xs)
    ]
    return [np.concatenate(column) for column in zip(*blocks, strict=True)]


def send_recv(
    x: ArrayLike, out: ArrayLike, offset: int = 0, numel: int | None = None, out_offset: int = 0
) -> Array:
    """Return what the receiver's ``out`` becomes, when a flat slice of ``x`` is sent into it."""
    message, result = exact(x).reshape(-1)[offset:][:numel], exact(out)
    result.flat[out_offset : out_offset + message.size] = message
    return result


def barrier(arrivals: Sequence[float]) -> list[float]:
    """Given when each rank's earlier work ends, return the earliest that each may go on."""
    return [max(arrivals)] * len(arrivals)


def _only(root: int, results: list[Array]) -> list[Array | None]:
    return [result if rank == root else None for rank, result in enumerate(results)]
