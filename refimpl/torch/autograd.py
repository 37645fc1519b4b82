"""The passes joined to autograd.

``torch.compile`` and other tracers need the custom operators of ``operators.py``. Their dispatch
costs more host time than both launches do, so eager calls go round it, through a plain
``autograd.Function``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from refimpl.errors import InvalidArgumentError
from refimpl.kernels.cross_entropy.options import LossOptions, Objective
from refimpl.torch import calling, groups, operators, passes

_ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def differentiable_loss(
    inputs: passes.Inputs,
    group: groups.Group,
    options: LossOptions,
    objective: Objective,
    in_place: bool,
) -> tuple[torch.Tensor, ...]:
    """Return the loss and any more results, by the cheapest way that a tracer can follow."""
    call = passes.LossCall(*groups.place_in(group), options, objective)
    if not _is_traced(inputs[0], inputs[1:]):
        if in_place:
            _refuse_expanded(inputs[0])
            in_place = not _has_hooks()  # Autograd would then not notice that they are gone.
        results: tuple[torch.Tensor, ...] = _Loss.apply(inputs[0], (inputs, group, call, in_place))  # type: ignore[no-untyped-call]
        return results
    # An operator would drop a tangent silently.
    if forward_ad.unpack_dual(inputs[0]).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError("refimpl's cross-entropy has no forward-mode derivative")
    return operators.forward(inputs, groups.name_of(group), call)


def _has_hooks() -> bool:
    """Tell whether hooks, such as checkpointing's, may drop or move the tensors that are saved."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _refuse_expanded(logits: torch.Tensor) -> None:
    axes = zip(logits.shape, logits.stride(), strict=True)
    if logits.numel() and any(size > 1 and not step for size, step in axes):
        raise InvalidArgumentError(
            "inplace_backward needs memory for every logit, but these are expanded; leave it off"
        )


def _is_traced(logits: torch.Tensor, others: Sequence[torch.Tensor | None]) -> bool:
    """Tell whether torch must see the call, or a tensor may have no memory of its own."""
    return calling.is_traced(logits) or not _ORDINARY.issuperset(map(type, others))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, arguments: Any) -> tuple[torch.Tensor, ...]:
        # Autograd spends time on each argument, so those with no gradient come as one.
        inputs, group, ctx.call, ctx.in_place = arguments
        ctx.line = calling.line_for(group)
        results, coeffs, factor, kernels = passes.forward(inputs, group, ctx.call)
        ctx.kernels = None if _has_hooks() else kernels
        ctx.save_for_backward(*inputs, coeffs, factor)
        if len(results) > 1:
            ctx.mark_non_differentiable(results[-1])  # The argmax.
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor | None, *more: torch.Tensor | None) -> Any:
        saved = ctx.saved_tensors
        kernels, ctx.kernels = ctx.kernels, None  # The loss outlives this, and the logits must not.
        inputs, (coeffs, factor) = saved[:4], saved[4:]
        upstreams = coeffs.new_zeros(()) if upstream is None else upstream, *more[:2]
        with ctx.line:
            # With create_graph=True the operator joins the graph, to refuse a second derivative.
            if torch.is_grad_enabled() or _is_traced(inputs[0], upstreams):
                grad = operators.backward(upstreams, inputs, coeffs, factor, ctx.call)
            else:
                call = ctx.call, ctx.in_place, kernels
                grad = passes.backward(upstreams, inputs, coeffs, factor, *call)
        return grad, None
