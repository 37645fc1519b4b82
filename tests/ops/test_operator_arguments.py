"""An operator refuses bad arguments before it enqueues or connects, and its ring stays usable."""

import numpy as np
import pytest

import refimpl
from refimpl import CommMismatchError, ops
from tests.comm.test_bad_arguments import elsewhere, new, refuse_then_reduce
from tests.ops.operator_forms import library

ASIDE = {"use_calc_stream": False}


def ids(x):
    return new(x, 5, "int64")


def in_a_batch(group, x):
    with group.coalesce():
        ops.c_allreduce_sum(x, group)


# The ring has 2 ranks, this is rank 1, and x is float32[4, 3]. Keys are parts of the messages.
BAD_CALLS = {
    "ring 93 is unknown": lambda g, x: ops.c_allreduce_sum(x, 93),
    "a ring id or an ops.Ring, not None": lambda g, x: ops.c_concat(x, None),
    "a ring id or an ops.Ring, not True": lambda g, x: ops.c_wait_comm(True),
    "this is rank 1 of 2 on ring 0": lambda g, x: ops.c_concat(x, ops.Ring(0, 0, 2)),
    "nranks must be an integer from 1 to 2": lambda g, x: ops.c_concat(x, ops.Ring(93, 0, 3)),
    "rank, a rank of this group": lambda g, x: ops.c_concat(x, ops.Ring(93, 2, 2)),
    "cannot be part of a batch": in_a_batch,
    "x must be a refimpl Tensor": lambda g, x: ops.c_identity(np.zeros(3), g),
    "another device context": lambda g, x: ops.c_allgather(elsewhere(x), g),
    "op must be one of": lambda g, x: ops.all_reduce(x.transpose(), g, "mean", **ASIDE),
    "'avg' needs floats": lambda g, x: ops.c_allreduce_avg(ids(x), g),
    "must have the shape of x": lambda g, x: ops.c_allreduce_sum(x, g, out=new(x, 3), **ASIDE),
    "out must be contiguous": lambda g, x: ops.c_broadcast(y := x[:, 1:], g, out=y, **ASIDE),
    "out is int64": lambda g, x: ops.c_reduce_sum(x, g, 0, out=ids(x), **ASIDE),
    "root, a rank of this group": lambda g, x: ops.c_scatter(x, g, 2, **ASIDE),
    "axis 1 of x": lambda g, x: ops.c_split(x, g, **ASIDE),
    "axis 0 of x": lambda g, x: ops.c_reducescatter(x[1:], g, **ASIDE),
    "pad it to a multiple of 2": lambda g, x: ops.alltoall(x[1:], g, **ASIDE),
    "is a scalar": lambda g, x: ops.c_concat(x[0, 0], g, **ASIDE),
    "would wait for itself": lambda g, x: ops.send_v2(x, g, 1, **ASIDE),
    "too small for": lambda g, x: ops.send_v2(new(x, (0, 2**31)), g, 0, dynamic_shape=True),
    "recv_v2 needs a shape": lambda g, x: ops.recv_v2(g, 0),
    "a shape is made of whole numbers": lambda g, x: ops.recv_v2(g, 0, (-1, 3)),
    "complex64 is not supported": lambda g, x: ops.recv_v2(g, 0, (3,), "complex64"),
    "do not divide into 5 chunks": lambda g, x: ops.partial_send(x, g, 0, 5, 0, **ASIDE),
    "id must be an integer from 0 to 2": lambda g, x: ops.partial_recv(x, g, 0, 3, 3, **ASIDE),
    "num must be an integer": lambda g, x: ops.partial_recv(x, g, 0, 0, 0),
    "the 3 elements of x": lambda g, x: ops.partial_allgather(x[0], g, **ASIDE),
    "table must be [rows, width]": lambda g, x: ops.c_embedding(x[0], ids(x), g),
    "ids must be int32 or int64": lambda g, x: ops.c_embedding(x, x, g),
    "hold only 8 rows": lambda g, x: ops.c_embedding(x, ids(x), g, vocab_size=9),
    "vocab_start must be": lambda g, x: ops.c_embedding(x, ids(x), g, vocab_start=-1),
    "the embedding is float32[5, 3]": lambda g, x: ops.c_embedding_grad(x, ids(x), x, g),
    "x must be float16, bfloat16": lambda g, x: ops.p_norm(ids(x), g),
    "porder must be 0, inf": lambda g, x: ops.p_norm(x, g, np.nan),
    "in size, not 'fro'": lambda g, x: ops.p_norm(x, g, "fro"),
    "from -2 to 1, not 2": lambda g, x: ops.p_norm(x, g, axis=2),
    "the norm is float32[8]": lambda g, x: ops.p_norm_grad(x, new(x, 4), g),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call(run, message):
    def bad_call(group, x):
        with library(group, False):  # It may not have connected, and one rank alone must not try.
            BAD_CALLS[message](group, x)

    refuse_then_reduce(run, message, bad_call)


def test_data_where_a_dynamic_shape_was_due_is_not_taken_for_one():
    def body(group):
        if group.rank == 0:
            ops.send_v2(group.device.array([10**9], "int32"), group, 1)
        else:
            ops.recv_v2(group, 0, dynamic_shape=True)

    with pytest.raises(CommMismatchError, match="give its send_v2 dynamic_shape=True too"):
        refimpl.spawn(body, 2, backend="local")
