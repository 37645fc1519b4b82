"""Every operator, as ``call(ring, x, **keywords)``, beside its definition in ``spec``.

``ring`` is an ``ops.Ring`` or a group. Both the first and the last axis of ``x`` divide among the
ranks.
"""

from contextlib import contextmanager
from functools import partial

import numpy as np

from refimpl import ops
from refimpl.comm.checks import REDUCTIONS
from refimpl.comm.manager import UNIFIED_COMM
from refimpl.ops.ring import resolve
from refimpl.spec import collectives
from refimpl.spec import operators as spec
from tests.comm.forms import Form, rooted
from tests.comm.values import BLANK, blank

#: The operators that take one tensor and a group, and give each rank one tensor.
PLAIN = [
    "alltoall", "c_allgather", "c_concat", "c_identity", "c_reducescatter", "c_split",
    "mp_allreduce_sum",
]  # fmt: skip


@contextmanager
def library(group, flag):
    """Set the flag for one test. Ranks that are processes go on to serve the next."""
    before = group.world.manager.unified
    ops.set_flags({UNIFIED_COMM: flag})
    try:
        yield
    finally:
        ops.set_flags({UNIFIED_COMM: before})


def plain(name, **given):
    return lambda ring, x, **how: getattr(ops, name)(x, ring, **given, **how)


def from_last_rank(name, **given):
    return lambda ring, x, **how: plain(name, root=resolve(ring).size - 1, **given)(ring, x, **how)


def in_place(call):
    def overwrite(ring, x, **how):
        assert call(ring, x, out=x, **how) is x
        return x

    return overwrite


def chain(ring, x, dynamic_shape=False, **how):
    """Each rank but the last sends to the next."""
    rank, size, received = resolve(ring).rank, resolve(ring).size, None
    if rank > 0:
        shape = None if dynamic_shape else x.shape
        received = ops.recv_v2(ring, rank - 1, shape, x.dtype, dynamic_shape=dynamic_shape, **how)
    if rank < size - 1:
        ops.send_v2(x, ring, rank + 1, dynamic_shape=dynamic_shape, **how)
    return received


def chain_definition(xs):
    return [None, *map(spec.recv_v2, xs[:-1])]


def partial_chain(ring, x, **how):
    """Each rank but the last sends its chunk of the flattened tensor to the next."""
    rank, size, out = resolve(ring).rank, resolve(ring).size, blank(x)
    ops.c_wait_compute(ring)  # The calc stream fills the blank.
    if rank > 0:
        ops.partial_recv(out, ring, rank - 1, size, rank - 1, **how)
    if rank < size - 1:
        ops.partial_send(x, ring, rank + 1, size, rank, **how)
    return out


def partial_chain_definition(xs):
    untouched = np.full_like(xs[0], BLANK)
    received = (spec.partial_recv(x, untouched, len(xs), rank) for rank, x in enumerate(xs[:-1]))
    return [collectives.exact(untouched), *received]


OPERATORS = {
    **{
        name: Form(plain(name), getattr(spec, name))
        for name in (*PLAIN, *(f"{name}_grad" for name in PLAIN), "partial_allgather")
    },
    **{
        f"c_allreduce_{op}": Form(
            plain(f"c_allreduce_{op}"), getattr(spec, f"c_allreduce_{op}"), op
        )
        for op in REDUCTIONS
    },
    **{
        name: Form(from_last_rank(name), rooted(getattr(spec, name)), name.split("_")[-1])
        for name in ("c_reduce_sum", "c_reduce_max", "c_reduce_min", "c_reduce_prod")
    },
    "c_broadcast": Form(from_last_rank("c_broadcast"), rooted(spec.c_broadcast)),
    "c_scatter": Form(from_last_rank("c_scatter"), rooted(spec.c_scatter)),
    "all_reduce": Form(plain("all_reduce", op="min"), spec.c_allreduce_min),
    "reduce": Form(from_last_rank("reduce", op="avg"), rooted(collectives.reduce, op="avg"), "avg"),
    "reduce_scatter": Form(
        plain("reduce_scatter", op="max"), partial(collectives.reduce_scatter, op="max")
    ),
    "c_allreduce_sum in place": Form(in_place(plain("c_allreduce_sum")), spec.c_allreduce_sum),
    "c_broadcast in place": Form(in_place(from_last_rank("c_broadcast")), rooted(spec.c_broadcast)),
    "partial_allgather in place": Form(
        in_place(plain("partial_allgather")), spec.partial_allgather
    ),
    "send_v2 recv_v2": Form(chain, chain_definition),
    "send_v2 recv_v2 dynamic_shape": Form(partial(chain, dynamic_shape=True), chain_definition),
    "partial_send partial_recv": Form(partial_chain, partial_chain_definition),
}
