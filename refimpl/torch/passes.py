"""The two passes on torch's tensors, without autograd.

All that the backward pass needs is in tensors: the inputs, a few numbers for each row, and a mean's
factor. So checkpointing, offloading and compilers may move or recompute them as they like.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from refimpl.comm import ProcessGroup
from refimpl.device import DeviceContext, Tensor
from refimpl.device.core import check_writable
from refimpl.kernels.cross_entropy.dispatch import Gradient, ShardKernels
from refimpl.kernels.cross_entropy.options import LossOptions, Objective
from refimpl.ops import checks, loss
from refimpl.ops.loss_arguments import prepare
from refimpl.torch.devices import as_torch, device_of, raise_faults, view
from refimpl.torch.groups import Group, all_gather_for

_ALREADY_CURRENT = contextlib.nullcontext()

#: The logits; the labels or the teacher's logits; ``class_weight``; and ``label_weight``.
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]


class LossCall(NamedTuple):
    """The arguments that are no tensors."""

    rank: int
    ranks: int
    options: LossOptions
    objective: Objective


def forward(
    inputs: Inputs, group: Group, call: LossCall
) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor | None, ShardKernels | None]:
    """Return the loss and any more results, each row's coefficients, and the factor of a mean.

    Last come the kernels, if they hold nothing but the inputs. They spare :func:`backward` its
    checks, but keep the inputs alive.
    """
    with _on_device_of(inputs[0]):
        device = device_of(inputs[0])
        kernels = _kernels(device, inputs, call)
        kernels.debug = isinstance(group, ProcessGroup) and bool(group.world.observers)
        result = loss.forward(kernels, all_gather_for(kernels, group))
    raise_faults(device)  # Only now, so that no peer is left waiting in the collective.
    factor = None if result._factor is None else as_torch(result._factor)
    results = [as_torch(result.loss), *map(as_torch, kernels.more_results)]
    return results, as_torch(result._coeffs), factor, kernels if _fit(kernels, inputs) else None


def backward(
    upstreams: Sequence[torch.Tensor | None],
    inputs: Inputs,
    coeffs: torch.Tensor,
    factor: torch.Tensor | None,
    call: LossCall,
    in_place: bool = False,
    kernels: ShardKernels | None = None,
) -> torch.Tensor:
    """Return the gradient of the logits. It is contiguous, unless it takes their place."""
    with _on_device_of(inputs[0]):
        device = device_of(inputs[0])
        if kernels is None or kernels.device is not device or not _fit(kernels, inputs):
            kernels = _kernels(device, inputs, call)
        logits = kernels.logits
        first, *more = [_upstream(x, logits) for x in upstreams]
        if in_place:  # A teacher may be a view of the same logits.
            others = first, *more, *kernels.inputs[1:]
            in_place = not any(x is not None and logits.overlaps(x) for x in others)
        if in_place:
            check_writable("logits", out := logits)
            torch.autograd.graph.increment_version(inputs[0])  # So autograd refuses a later use.
        else:
            out = device.empty(logits.shape, logits.dtype)
        mean_factor = None if factor is None else view("factor", factor, device)
        gradient = Gradient(out, first, mean_factor, tuple(more))
        kernels.backward(view("coeffs", coeffs.contiguous(), device), gradient)
    raise_faults(device)
    return as_torch(out).detach() if in_place else as_torch(out)


def _fit(kernels: ShardKernels, inputs: Inputs) -> bool:
    """Tell whether the kernels hold just these two inputs, and where their memory lies now."""
    ours = kernels.inputs
    if len(ours) > 2 or kernels.more_results:
        return False
    return ours[0].address == inputs[0].data_ptr() and ours[1].address == inputs[1].data_ptr()


def _upstream(x: torch.Tensor | None, logits: Tensor) -> Tensor | None:
    if x is None:
        return None
    return checks.floats("upstream", view("upstream", x, logits.device), logits)


def _kernels(device: DeviceContext, inputs: Inputs, call: LossCall) -> ShardKernels:
    logits, target, class_weight, label_weight = inputs
    name = "teacher_logits" if call.objective.kind in ("kl", "reverse") else "labels"
    return prepare(
        view("logits", logits, device),
        view(name, target, device),
        None if class_weight is None else view("class_weight", class_weight, device),
        call.options,
        call.rank,
        call.ranks,
        device,
        call.objective,
        None if label_weight is None else view("label_weight", label_weight, device),
    )


def _on_device_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A launch makes its GPU the thread's current one, which torch's caller must not notice."""
    if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        return torch.cuda.device(x.get_device())
    return _ALREADY_CURRENT
