"""The operators, under their Paddle names, from every rank's input to every rank's result.

The four stream operators change no value, and so have no definition here.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from refimpl.dtypes import Array
from refimpl.spec import collectives
from refimpl.spec.collectives import PerRank, exact

c_allreduce_sum = partial(collectives.all_reduce, op="sum")
c_allreduce_max = partial(collectives.all_reduce, op="max")
c_allreduce_min = partial(collectives.all_reduce, op="min")
c_allreduce_prod = partial(collectives.all_reduce, op="prod")
c_allreduce_avg = partial(collectives.all_reduce, op="avg")
c_reduce_sum = partial(collectives.reduce, op="sum")
c_reduce_max = partial(collectives.reduce, op="max")
c_reduce_min = partial(collectives.reduce, op="min")
c_reduce_prod = partial(collectives.reduce, op="prod")
c_broadcast = collectives.broadcast
c_scatter = collectives.scatter
c_allgather = c_reducescatter_grad = collectives.all_gather
c_reducescatter = c_allgather_grad = collectives.reduce_scatter
alltoall = alltoall_grad = collectives.all_to_all


def c_concat(xs: PerRank) -> list[Array]:
    """Every rank gets the inputs joined along the last axis."""
    return [np.concatenate([exact(x) for x in xs], axis=-1) for _ in xs]


def c_split(xs: PerRank) -> list[Array]:
    """Rank r keeps block r of the last axis of its own input."""
    return [np.split(exact(x), len(xs), axis=-1)[rank] for rank, x in enumerate(xs)]


def c_identity(xs: PerRank) -> list[Array]:
    """Every rank keeps its input."""
    return [exact(x) for x in xs]


c_concat_grad = c_split
c_split_grad = c_concat
mp_allreduce_sum = c_identity_grad = c_allreduce_sum
mp_allreduce_sum_grad = c_identity


def recv_v2(x: ArrayLike) -> Array:
    """The receiver gets what the peer gave to ``send_v2``."""
    return exact(x)


def partial_recv(x: ArrayLike, out: ArrayLike, num: int, id: int) -> Array:
    """Chunk ``id`` of the receiver's ``out`` becomes that of the ``x`` of ``partial_send``."""
    numel = np.size(x) // num
    return collectives.send_recv(x, out, id * numel, numel, id * numel)


def partial_allgather(xs: PerRank) -> list[Array]:
    """Every rank gets a tensor whose flat chunk i is that of rank i's input."""
    chunks = [np.split(exact(x).reshape(-1), len(xs))[rank] for rank, x in enumerate(xs)]
    return [np.concatenate(chunks).reshape(np.shape(x)) for x in xs]


def c_embedding(tables: PerRank, ids: ArrayLike) -> list[Array]:
    """Each rank looks the ids up in the whole table, with every other rank's rows set to 0."""
    results = []
    for rank in range(len(tables)):
        parts = [exact(t) if i == rank else np.zeros(np.shape(t)) for i, t in enumerate(tables)]
        results.append(np.concatenate(parts)[np.asarray(ids)])
    return results


def c_embedding_grad(tables: PerRank, ids: ArrayLike, upstream: ArrayLike) -> list[Array]:
    """Each row of the whole table gets the sum of ``upstream`` over the positions with its id."""
    grad = np.zeros_like(collectives.all_gather(tables)[0])
    np.add.at(grad, np.asarray(ids), exact(upstream))
    return _like_shards(grad, tables)


def p_norm(
    xs: PerRank, porder: float = 2.0, axis: int | None = -1, keepdim: bool = False
) -> list[Array]:
    """Every rank gets the norm of the inputs joined along axis 0."""
    size = np.abs(collectives.all_gather(xs)[0])
    with np.errstate(all="ignore"):
        if porder == 0:
            norm = (size != 0).sum(axis, keepdims=keepdim)
        elif porder == np.inf:
            norm = size.max(axis, keepdims=keepdim, initial=0)
        elif porder == -np.inf:
            norm = size.min(axis, keepdims=keepdim, initial=np.inf)
        else:
            norm = (size**porder).sum(axis, keepdims=keepdim) ** (1 / porder)
    return [np.array(norm, np.float64) for _ in xs]


def p_norm_grad(
    xs: PerRank, upstream: ArrayLike, porder: float = 2.0, axis: int | None = -1
) -> list[Array]:
    """Each rank gets its rows of the whole gradient, which is 0 where the norm has no slope."""
    x, norm = collectives.all_gather(xs)[0], p_norm(xs, porder, axis, keepdim=True)[0]
    with np.errstate(all="ignore"):
        if np.isinf(porder):
            slope = (np.abs(x) == norm) / (np.abs(x) == norm).sum(axis, keepdims=True)
        else:
            slope = (np.abs(x) / norm) ** (porder - 1)
        slope = np.where((x == 0) | (norm == 0) | (porder == 0), 0.0, np.sign(x) * slope)
    return _like_shards(exact(upstream).reshape(norm.shape) * slope, xs)


def _like_shards(whole: Array, shards: Sequence[ArrayLike]) -> list[Array]:
    return np.split(whole, np.cumsum([np.shape(shard)[0] for shard in shards])[:-1])
