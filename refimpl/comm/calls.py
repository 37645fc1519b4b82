"""Each collective as a checked call that is ready to be enqueued.

A function here refuses bad arguments, then says what the call reads and writes and which of the
back end's seven primitives carry it out. Nothing is enqueued yet, so a refusal leaves the group
as it was. The process group and the operators both build on these.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from refimpl import dtypes
from refimpl.device.stream import Stream
from refimpl.device.tensor import Tensor, check_tensor, check_writable
from refimpl.errors import InvalidArgumentError

if TYPE_CHECKING:
    from refimpl.comm.context import CommContext, Members

REDUCTIONS = ("sum", "max", "min", "prod", "avg")


class Signature(NamedTuple):
    """What the ranks must agree on for their calls to match."""

    name: str
    #: Elements in one rank's contribution.
    numel: int = 0
    dtype: dtypes.DType | None = None
    op: str | None = None
    #: The root of a collective, or the peer of a send or recv, as a rank of the comm context.
    rank: int | None = None
    #: For all_to_all, the elements sent to and received from each rank.
    sent: tuple[int, ...] = ()
    received: tuple[int, ...] = ()


class Call(NamedTuple):
    """One checked call. ``run`` issues it on a comm context and a stream."""

    signature: Signature
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    run: Callable[[CommContext, Stream], object]


def all_reduce(members: Members, out: Tensor, x: Tensor, op: str) -> Call:
    """Reduce ``x`` over the ranks, into ``out`` on each."""
    _check_pair(members, out, x)
    if out is not x:
        if out.shape != x.shape:
            raise InvalidArgumentError(f"out is {out}, but must have the shape of x, {x}")
        _check_apart(out, x, 0)
    vendor_op = _reduction(op, x)
    return Call(
        Signature("all_reduce", x.size, x.dtype, op),
        (x,),
        (out,),
        lambda comm, stream: comm.all_reduce(out, x, vendor_op, stream),
    )


def all_gather(members: Members, out: Tensor, x: Tensor) -> Call:
    """Join every rank's ``x`` along axis 0, in rank order."""
    _check_pair(members, out, x)
    if out.size != members.size * x.size:
        raise InvalidArgumentError(f"out is {out}, but must hold {members.size} of x, {x}")
    _check_apart(out, x, members.rank * x.nbytes)
    return Call(
        Signature("all_gather", x.size, x.dtype),
        (x,),
        (out,),
        lambda comm, stream: comm.all_gather(out, x, stream),
    )


def barrier(members: Members) -> Call:
    """An all-reduce of one byte, which no rank can finish before all have begun it."""
    token = members.device.array([0], dtypes.uint8)
    return all_reduce(members, token, token, "sum")._replace(signature=Signature("barrier"))


def _check_pair(members: Members, out: Tensor, x: Tensor) -> None:
    for name, tensor in (("out", out), ("x", x)):
        if not check_tensor(name, tensor, members.device).is_contiguous:
            raise InvalidArgumentError(f"{name} must be contiguous, but is {tensor}")
    check_writable("out", out)
    if out.dtype != x.dtype:
        raise InvalidArgumentError(f"out is {out.dtype}, but x is {x.dtype}")


def _check_apart(whole: Tensor, part: Tensor, in_place_offset: int) -> None:
    if part.address != whole.address + in_place_offset and whole.overlaps(part):
        raise InvalidArgumentError("out and x overlap, but not as the in-place form of this call")


def _reduction(op: str, x: Tensor) -> str:
    if op not in REDUCTIONS:
        raise InvalidArgumentError(f"op must be one of {', '.join(REDUCTIONS)}, not {op!r}")
    if op == "avg" and x.dtype not in dtypes.FLOATS:
        raise InvalidArgumentError(f"op 'avg' needs floats, but x is {x.dtype}")
    if x.dtype == dtypes.bool_:
        # As in NumPy, a sum of bools is their "or" and a product their "and".
        return {"sum": "max", "prod": "min"}.get(op, op)
    return op
