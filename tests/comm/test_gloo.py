"""A second opinion: ``torch.distributed`` over gloo, for every collective that it has.

Each rank makes a gloo group of its own, on the loopback interface, so they can all be threads.
"""

import datetime

import numpy as np
import pytest

import refimpl
from tests.comm.forms import FORMS, uneven_splits
from tests.comm.values import BLANK, apply, assert_results, per_rank

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
c10d = torch._C._distributed_c10d

NRANKS, SHAPE = 3, (6, 5)
ROOT = NRANKS - 1


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def reduction(op):
    return getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(op, op.upper()))


def all_reduce(gloo, x, op):
    gloo.allreduce([x], options(c10d.AllreduceOptions, reduceOp=reduction(op))).wait()
    return x


def reduce(gloo, x, op):
    gloo.reduce([x], options(c10d.ReduceOptions, reduceOp=reduction(op), rootRank=ROOT)).wait()
    return x if gloo.rank() == ROOT else None


def reduce_scatter(gloo, x, op):
    out = torch.empty_like(x.chunk(NRANKS)[0])
    how = options(c10d.ReduceScatterOptions, reduceOp=reduction(op))
    gloo.reduce_scatter([out], [list(x.chunk(NRANKS))], how).wait()
    return out


def all_gather(gloo, x, _):
    out = torch.cat([x] * NRANKS)
    gloo.allgather([list(out.chunk(NRANKS))], [x]).wait()
    return out


def broadcast(gloo, x, _):
    gloo.broadcast([x], options(c10d.BroadcastOptions, rootRank=ROOT)).wait()
    return x


def scatter(gloo, x, _):
    out = torch.empty_like(x.chunk(NRANKS)[0])
    blocks = [list(x.chunk(NRANKS))] if gloo.rank() == ROOT else []
    gloo.scatter([out], blocks, options(c10d.ScatterOptions, rootRank=ROOT)).wait()
    return out


def gather(gloo, x, _):
    out = torch.cat([x] * NRANKS) if gloo.rank() == ROOT else None
    blocks = [] if out is None else [list(out.chunk(NRANKS))]
    gloo.gather(blocks, [x], options(c10d.GatherOptions, rootRank=ROOT)).wait()
    return out


def all_to_all(gloo, x, _, splits=((), ())):
    out = torch.empty_like(x)
    gloo.alltoall_base(out, x, *map(list, splits), c10d.AllToAllOptions()).wait()
    return out


def all_to_all_uneven(gloo, x, op):
    splits, rank = uneven_splits(len(x), NRANKS), gloo.rank()
    return all_to_all(gloo, x, op, (splits[:, rank].tolist(), splits[rank].tolist()))


def chain(gloo, x, _):
    out, rank = torch.full_like(x, BLANK), gloo.rank()
    if rank > 0:
        gloo.recv([out], rank - 1, 0).wait()
    if rank < ROOT:
        gloo.send([x], rank + 1, 0).wait()
    return out


THEIRS = {
    **{
        f"{call.__name__} {op}": call
        for call in (all_reduce, reduce, reduce_scatter)
        for op in ("sum", "max", "min", "prod", "avg")
    },
    **{call.__name__: call for call in (all_gather, broadcast, scatter, gather, all_to_all)},
    "all_to_all splits": all_to_all_uneven,
    "send and recv": chain,
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64"])
def test_gloo_gives_the_same(dtype):
    store = dist.HashStore()
    names = [name for name in THEIRS if "float" in dtype or "avg" not in name]
    inputs = {name: per_rank(NRANKS, SHAPE, dtype, FORMS[name].op) for name in names}

    def body(group):
        how = dist.ProcessGroupGloo._Options()
        how._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        how._timeout = datetime.timedelta(seconds=60)
        gloo = dist.ProcessGroupGloo(store, group.rank, NRANKS, how)
        results = {}
        for name, xs in inputs.items():
            theirs = THEIRS[name](gloo, torch.tensor(xs[group.rank]), FORMS[name].op)
            theirs = None if theirs is None else np.array(theirs.tolist())
            results[name] = apply(group, FORMS[name].call, xs), theirs
        gloo.barrier().wait()
        group.barrier()
        return results

    results = refimpl.spawn(body, NRANKS, backend="local")
    for name, xs in inputs.items():
        ours, theirs = zip(*(result[name] for result in results), strict=True)
        assert_results(ours, theirs, xs, FORMS[name].op)
