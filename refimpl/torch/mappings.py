"""The operators that move a tensor between ranks, with autograd. Megatron calls them mappings.

Each is linear, so its gradient is another of them: its adjoint. :data:`MAPPINGS` says which, and
the rest of this file serves all alike. On one rank each returns ``x`` itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from refimpl import ops
from refimpl.device import Tensor
from refimpl.errors import InvalidArgumentError
from refimpl.torch import calling, groups
from refimpl.torch.devices import as_torch, view
from refimpl.torch.groups import Group


class Mapping(NamedTuple):
    """A row of the table."""

    forward: Callable[..., Tensor]
    adjoint: str
    #: The axis that it cuts or joins, if any, and the power of the number of ranks that scales it.
    axis: int | None = None
    power: int = 0


MAPPINGS = {
    "c_identity": Mapping(ops.c_identity, "mp_allreduce_sum"),
    "mp_allreduce_sum": Mapping(ops.mp_allreduce_sum, "c_identity"),
    "c_concat": Mapping(ops.c_concat, "c_split", -1, +1),
    "c_split": Mapping(ops.c_split, "c_concat", -1, -1),
    "c_allgather": Mapping(ops.c_allgather, "c_reducescatter", 0, +1),
    "c_reducescatter": Mapping(ops.c_reducescatter, "c_allgather", 0, -1),
    "alltoall": Mapping(ops.alltoall, "alltoall", 0),
}


def c_identity(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Return a view of ``x``, which is whole on every rank. Its gradient is summed over them."""
    return apply("c_identity", x, group)


def mp_allreduce_sum(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Sum ``x`` over the ranks. The gradient passes through unchanged."""
    return apply("mp_allreduce_sum", x, group)


def c_concat(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Join every rank's ``x`` along the last axis. The gradient is :func:`c_split`."""
    return apply("c_concat", x, group)


def c_split(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Keep this rank's block of the last axis. The gradient is :func:`c_concat`."""
    return apply("c_split", x, group)


def c_allgather(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Join every rank's ``x`` along axis 0. The gradient is :func:`c_reducescatter`."""
    return apply("c_allgather", x if calling.plain("x", x).ndim else x[None], group)


def c_reducescatter(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Sum ``x``, and keep this rank's block of axis 0. The gradient is :func:`c_allgather`."""
    return apply("c_reducescatter", x, group)


def alltoall(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Send block i of axis 0 to rank i, and join what arrives. So does the gradient."""
    return apply("alltoall", x, group)


def apply(name: str, x: torch.Tensor, group: Group, private: bool = False) -> torch.Tensor:
    """Apply a mapping by the cheapest way that autograd and any tracer can follow.

    ``private`` promises that nothing else uses what is all-reduced, in either pass. It is then
    summed in place.
    """
    ranks = groups.world_size(group)
    if not calling.plain("x", x).ndim and MAPPINGS[name].axis is not None:
        raise InvalidArgumentError("x needs at least one axis, but is a scalar")
    if ranks == 1:
        return x
    if calling.is_traced(x):
        calling.check_inputs(x=x)
        _result_shape(name, x, ranks)
        operator = _identity if name == "c_identity" and _is_compiled() else _OPERATORS[name]
        y: torch.Tensor = operator(x, *groups.address_of(group), ranks)
        return y
    return _Map.apply(x, (name, group, private))  # type: ignore[no-untyped-call, no-any-return]


def _run(name: str, x: torch.Tensor, group: Group, purpose: str, private: bool) -> torch.Tensor:
    with calling.OnDevice("x", x, group, purpose) as ring:
        ours = view("x", x, ring.device)
        if private and name == "mp_allreduce_sum" and ours.is_contiguous:
            return as_torch(ops.mp_allreduce_sum(ours, ring, out=ours)).detach()
        return as_torch(MAPPINGS[name].forward(ours, ring))


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: tuple[str, Group, bool]) -> torch.Tensor:
        name, group, private = ctx.call = call
        ctx.mapping, ctx.line = name, calling.line_for(group)
        return x if name == "c_identity" else _run(name, x, group, name, private)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        name, group, private = ctx.call
        adjoint = MAPPINGS[name].adjoint
        with ctx.line:
            if torch.is_grad_enabled() or calling.is_traced(upstream):
                return apply(adjoint, upstream, group), None
            if adjoint == "c_identity":
                return upstream, None
            return _run(adjoint, upstream, group, f"the gradient of {name}", private), None


# For tracers each is a custom operator, ``refimpl::NAME(x, group, rank, ranks)``.


def _result_shape(name: str, x: torch.Tensor, ranks: int) -> list[int]:
    shape, (_, _, axis, power) = [*x.shape], MAPPINGS[name]
    if axis is not None:
        if power < 1 and shape[axis] % ranks:
            raise InvalidArgumentError(
                f"axis {axis % x.ndim} of x, {shape}, does not divide among {ranks} ranks; pad it "
                f"to a multiple of {ranks}"
            )
        shape[axis] = shape[axis] * ranks ** (power + 1) // ranks
    return shape


def _real(name: str, x: torch.Tensor, group: str, rank: int, ranks: int) -> torch.Tensor:
    return _run(name, x, groups.named(group, rank), name, False)


def _fake(name: str, x: torch.Tensor, group: str, rank: int, ranks: int) -> torch.Tensor:
    return x.new_empty(_result_shape(name, x, ranks))


def _save(name: str, ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mapping, ctx.place = name, inputs[1:]


def _differentiate(adjoint: str, ctx: Any, upstream: torch.Tensor) -> Any:
    if adjoint != "c_identity" or torch.is_grad_enabled():
        upstream = _OPERATORS[adjoint](upstream, *ctx.place)
    return upstream, None, None, None


def _register(name: str) -> Any:
    schema = "(Tensor x, str group, int rank, int ranks) -> Tensor"
    operator = torch.library.custom_op(
        f"refimpl::{name}",
        lambda *arguments: _real(name, *arguments),
        mutates_args=(),
        schema=schema,
    )
    operator.register_fake(lambda *arguments: _fake(name, *arguments))
    backward = functools.partial(_differentiate, MAPPINGS[name].adjoint)
    operator.register_autograd(backward, setup_context=functools.partial(_save, name))
    return operator


_OPERATORS = {name: _register(name) for name in MAPPINGS}


def name_of(node: Any) -> str | None:
    """Name the mapping that made a node of autograd's graph, if one did."""
    return getattr(node, "mapping", None)


def _is_compiled() -> bool:
    return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()


def _identity(x: torch.Tensor, *place: Any) -> torch.Tensor:
    """An operator cannot return a view, so its identity is a copy. Only an export needs that."""
    y: torch.Tensor = _CompiledIdentity.apply(x, *place)  # type: ignore[no-untyped-call]
    _name_identity(y)
    return y


@torch.library.custom_op("refimpl::name_identity", mutates_args=())
def _name_identity(y: torch.Tensor) -> None:
    """The compiler's node for an ``autograd.Function`` has no name. It drops this call later."""


@_name_identity.register_fake
def _(y: Any) -> None:
    if isinstance(y.grad_fn, BackwardCFunction):
        y.grad_fn.mapping = "c_identity"  # type: ignore[attr-defined]


class _CompiledIdentity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: str, rank: int, ranks: int) -> torch.Tensor:
        ctx.place = group, rank, ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        return _OPERATORS["mp_allreduce_sum"](upstream, *ctx.place), None, None, None
