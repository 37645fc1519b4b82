"""Each collective as a checked call that is ready to be enqueued.

A function here refuses bad arguments, then says what the call reads and writes and which of the
backend's seven primitives carry it out. Nothing is enqueued yet, so a refusal leaves the group
as it was. The process group and the operators both build on these. The calls that are made of
sends and recvs are in ``transfers.py``.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from refimpl import dtypes
from refimpl.comm import checks
from refimpl.comm.primitives import Members, Primitives
from refimpl.device import Stream, Tensor


class Signature(NamedTuple):
    """What the ranks must agree on for their calls to match."""

    name: str
    #: Elements in one rank's contribution; for scatter and gather, in one block. 0 for all_to_all.
    numel: int = 0
    dtype: dtypes.DType | None = None
    #: The shape of those elements; for all_to_all, of a row. Only ``debug=True`` compares it.
    shape: tuple[int, ...] = ()
    op: str | None = None
    #: The root of a collective, or the peer of a send or recv, as a rank of the comm context.
    rank: int | None = None
    #: For all_to_all, the elements sent to and received from each rank.
    sent: tuple[int, ...] = ()
    received: tuple[int, ...] = ()


# A training loop makes the same few calls, and looking one up is quicker than making it.
_signature = functools.lru_cache(maxsize=1024)(Signature)


class Call(NamedTuple):
    """One checked call. ``run`` issues it on a comm context and a stream."""

    signature: Signature
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    run: Callable[[Primitives, Stream], object]
    #: ``(copy, input)`` for each input that must be copied first, on the call's stream.
    snapshots: Sequence[tuple[Tensor, Tensor]] = ()
    #: What an operator makes the call for, in words that a mismatch or a timeout then quotes.
    purpose: str = ""
    #: ``(output, copy)`` for each output that is filled afterwards, on the call's stream.
    deliveries: Sequence[tuple[Tensor, Tensor]] = ()


def all_reduce(members: Members, out: Tensor, x: Tensor, op: str) -> Call:
    """Reduce ``x`` over the ranks, into ``out`` on each."""
    if out is x:
        checks.target("out", out, members.device)
    else:
        checks.source("x", x, members.device)
        checks.same_shape(checks.target("out", out, members.device, x), x)
    vendor_op = checks.reduction(op, x)
    return Call(
        _signature("all_reduce", x.size, x.dtype, x.shape, op),
        (x,),
        (out,),
        lambda comm, stream: comm.all_reduce(out, x, vendor_op, stream),
    )


def reduce(members: Members, out: Tensor | None, x: Tensor, op: str, root: int) -> Call:
    """Reduce ``x`` over the ranks, into the root's ``out``."""
    root = checks.rank("root", root, members.size)
    checks.source("x", x, members.device)
    if members.rank == root or not checks.is_placeholder(out):
        checks.same_shape(checks.target("out", out, members.device, x), x)
    result = out if members.rank == root else None
    vendor_op = checks.reduction(op, x)
    return Call(
        _signature("reduce", x.size, x.dtype, x.shape, op, root),
        (x,),
        () if result is None else (result,),
        lambda comm, stream: comm.reduce(result, x, vendor_op, root, stream),
    )


def reduce_scatter(members: Members, out: Tensor, x: Tensor, op: str) -> Call:
    """Reduce ``x`` over the ranks, and give rank r block r of axis 0."""
    checks.source("x", x, members.device)
    checks.target("out", out, members.device, x)
    checks.holds_blocks("x", x, out, members.size)
    checks.apart(x, out, members.rank * out.nbytes)
    vendor_op = checks.reduction(op, x)
    return Call(
        _signature("reduce_scatter", x.size, x.dtype, x.shape, op),
        (x,),
        (out,),
        lambda comm, stream: comm.reduce_scatter(out, x, vendor_op, stream),
    )


def all_gather(
    members: Members,
    out: Tensor,
    x: Tensor,
    offset: int = 0,
    numel: int | None = None,
    purpose: str = "",
) -> Call:
    """Join every rank's ``x``, or a flat slice of it, along axis 0 and in rank order."""
    mine = checks.flat_slice(checks.source("x", x, members.device), offset, numel)
    checks.target("out", out, members.device, x)
    # A flat slice has no shape for out to follow.
    whole = out if mine is x else checks.flat_view(out, 0, out.size)
    checks.holds_blocks("out", whole, mine, members.size)
    checks.apart(out, mine, members.rank * mine.nbytes)
    return Call(
        _signature("all_gather", mine.size, x.dtype, mine.shape),
        (mine,),
        (out,),
        lambda comm, stream: comm.all_gather(out, mine, stream),
        (),
        purpose,
    )


def broadcast(members: Members, out: Tensor, x: Tensor | None, root: int) -> Call:
    """Put the root's ``x`` in every ``out``."""
    root = checks.rank("root", root, members.size)
    checks.target("out", out, members.device)
    if members.rank == root or not checks.is_placeholder(x):
        checks.same_shape(out, checks.source("x", x, members.device, out))
    given = x if members.rank == root else None
    return Call(
        _signature("broadcast", out.size, out.dtype, out.shape, rank=root),
        () if given is None else (given,),
        (out,),
        lambda comm, stream: comm.broadcast(out, given, root, stream),
    )


def barrier(members: Members) -> Call:
    """An all-reduce of one byte, which no rank can finish before all have begun it."""
    token = members.device.array([0], dtypes.uint8)
    return all_reduce(members, token, token, "sum")._replace(signature=Signature("barrier"))
