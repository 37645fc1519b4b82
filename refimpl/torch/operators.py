"""The passes as custom operators, with fakes that give the shapes of their results.

``refimpl::loss`` and ``refimpl::loss_grad`` serve the whole family. Their last arguments are the
fields of a ``LossCall``, and a tensor of ``floats``: a compiled graph holds an operator's own
floats as constants, so a schedule would otherwise recompile it at each value.
"""

import math
from collections.abc import Sequence
from typing import Any, get_type_hints

import numpy as np
import torch

from refimpl.kernels.cross_entropy.dispatch import PLAIN
from refimpl.kernels.cross_entropy.online_softmax import ALL_COEFFS, NUM_COEFFS
from refimpl.kernels.cross_entropy.options import LossOptions, Objective
from refimpl.ops.loss_arguments import check_settings
from refimpl.torch import calling, groups, passes
from refimpl.torch.passes import Inputs, LossCall

_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    int | None: "SymInt?",
    float | None: "float?",
}
_OPTIONS, _OBJECTIVE = (
    ", ".join(f"{_TYPES[kind]} {name}" for name, kind in get_type_hints(record).items())
    for record in (LossOptions, Objective)
)
_INPUTS = "Tensor logits, Tensor labels, Tensor? class_weight"
_CALL = f"int rank, int ranks, {_OPTIONS}"
#: The schema of what :func:`spread` returns.
CALL_SCHEMA = f"{_CALL}, {_OBJECTIVE}, Tensor? floats"
_FLOATS = ("label_smoothing", "z_loss", "softcap", "logit_scale", "margin1", "margin2", "margin3")


def forward(inputs: Inputs, group: str, call: LossCall) -> tuple[torch.Tensor, ...]:
    """Return the loss and any more results."""
    return tuple(_loss(*inputs, group, *spread(call))[2:])


def spread(call: LossCall) -> tuple[Any, ...]:
    """Turn a call into an operator's last arguments."""
    options, objective = call.options, call.objective
    # The dispatcher would take a tensor for a number, and silently give it no gradient.
    if not _has_symbols(options):
        options, objective = check_settings(options, objective)
    values, floats = options._asdict() | objective._asdict(), None
    if any(_is_dynamic(values[name]) for name in _FLOATS):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        floats = torch.stack([one if values[k] is None else one * values[k] for k in _FLOATS])
        values |= {name: 1.0 for name in _FLOATS if values[name] is not None}
    return call.rank, call.ranks, *values.values(), floats


def backward(
    upstreams: Sequence[torch.Tensor | None],
    inputs: Inputs,
    coeffs: torch.Tensor,
    factor: torch.Tensor | None,
    call: LossCall,
    floats: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the gradient of the logits."""
    numbers = call.rank, call.ranks, *call.options, *call.objective
    three = (*upstreams, None, None)[:3]
    grad: torch.Tensor = _loss_grad(*inputs, *three, coeffs, factor, *numbers, floats)
    return grad


def _has_symbols(options: LossOptions) -> bool:
    """Tell whether a tracer may have put stand-ins for numbers. Those are checked when they run."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return any(isinstance(option, torch.SymInt | torch.SymFloat) for option in options)


def _is_dynamic(option: Any) -> bool:
    """Tell whether ``torch.compile`` has seen this number change, or takes it for an array."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It loads SymPy.

    if isinstance(option, (int, float, torch.SymInt, torch.SymFloat)):
        return not has_static_value(option)
    return isinstance(option, np.ndarray)


def call_of(rank: int, ranks: int, *rest: Any) -> LossCall:
    """Gather an operator's last arguments, of which ``floats`` may be left out."""
    values = dict(zip((*LossOptions._fields, *Objective._fields, "floats"), rest, strict=False))
    if (floats := values.pop("floats", None)) is not None:
        given = zip(_FLOATS, floats.tolist(), strict=True)
        values |= {name: value for name, value in given if values[name] is not None}
    fields, count = [*values.values()], len(LossOptions._fields)
    return LossCall(rank, ranks, LossOptions(*fields[:count]), Objective(*fields[count:]))


def _forward(*arguments: Any) -> list[torch.Tensor]:
    inputs, call = arguments[:4], call_of(*arguments[5:])
    results, coeffs, factor, _ = passes.forward(inputs, groups.named(arguments[4], call.rank), call)
    return [coeffs, coeffs.new_empty(0) if factor is None else factor, *results]


def _forward_fake(logits: Any, target: Any, _: Any, label_weight: Any, *rest: Any) -> Any:
    _, _, options, objective = call_of(*rest[1:-1])
    acc_t, batch = torch.promote_types(logits.dtype, torch.float32), logits.shape[:-1]
    has_label = label_weight is None and not target.is_floating_point()
    count = NUM_COEFFS if has_label and objective.kind != "stats" else ALL_COEFFS
    more = (acc_t, acc_t, torch.int64) if objective.kind == "stats" else ()
    return [
        logits.new_empty((math.prod(batch), count), dtype=acc_t),
        logits.new_empty(() if options.reduction == "mean" else (0,), dtype=acc_t),
        logits.new_empty(batch if options.reduction == "none" else (), dtype=acc_t),
        *(logits.new_empty(batch, dtype=dtype) for dtype in more),
    ]


def _backward(*arguments: Any) -> torch.Tensor:
    inputs, upstreams, (coeffs, factor) = arguments[:4], arguments[4:7], arguments[7:9]
    return passes.backward(upstreams, inputs, coeffs, factor, call_of(*arguments[9:]))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    (coeffs, factor), ctx.call, ctx.count = output[:2], call_of(*inputs[5:-1]), len(inputs)
    ctx.line = calling.line_at(inputs[4], ctx.call.rank)
    ctx.mark_non_differentiable(coeffs, factor, *output[5:])
    factor = factor if ctx.call.options.reduction == "mean" else None
    ctx.save_for_backward(*inputs[:4], coeffs, factor, inputs[-1])


def _differentiate(ctx: Any, upstreams: list[torch.Tensor]) -> Any:
    *inputs, coeffs, factor, floats = ctx.saved_tensors
    with ctx.line:
        grad = backward(upstreams[2:5], tuple(inputs), coeffs, factor, ctx.call, floats)
    return grad, *[None] * (ctx.count - 1)


def refuse_second_derivative(ctx: Any, upstream: Any) -> Any:
    """Stand for the derivative of a gradient."""
    raise NotImplementedError("refimpl's cross-entropy has no second derivative")


_loss = torch.library.custom_op(
    "refimpl::loss",
    _forward,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? label_weight, str group, {CALL_SCHEMA}) -> Tensor[]",
)
_loss_grad = torch.library.custom_op(
    "refimpl::loss_grad",
    _backward,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? label_weight, Tensor upstream, Tensor? entropy_upstream, "
    f"Tensor? logsumexp_upstream, Tensor coeffs, Tensor? factor, {CALL_SCHEMA}) -> Tensor",
)
_loss.register_fake(_forward_fake)
_loss_grad.register_fake(lambda logits, *rest: logits.new_empty(logits.shape))
_loss.register_autograd(_differentiate, setup_context=_save)
_loss_grad.register_autograd(refuse_second_derivative)


# Exported programs may name the plain loss's own operators, which decompose into the two above.


def _plain(logits: Any, labels: Any, class_weight: Any, *rest: Any) -> Any:
    coeffs, factor, loss = _loss(logits, labels, class_weight, None, *rest, *PLAIN, None)
    return loss, coeffs, factor


def _plain_grad(upstream: Any, logits: Any, labels: Any, class_weight: Any, *rest: Any) -> Any:
    return _loss_grad(logits, labels, class_weight, None, upstream, None, None, *rest, *PLAIN, None)


for _name, _function, _schema in (
    ("cross_entropy", _plain, f"({_INPUTS}, str group, {_CALL}) -> (Tensor, Tensor, Tensor)"),
    (
        "cross_entropy_grad",
        _plain_grad,
        f"(Tensor upstream, {_INPUTS}, Tensor slopes, Tensor? factor, {_CALL}) -> Tensor",
    ),
):
    torch.library.define(f"refimpl::{_name}", _schema)
    torch.library.impl(f"refimpl::{_name}", "CompositeImplicitAutograd", _function)
