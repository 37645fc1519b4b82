"""The fused head's passes on torch's tensors, as custom operators with autograd.

For a sum or a mean, ``refimpl::head`` finds the gradients too, for an upstream gradient of 1. It
returns them unrounded, and the backward pass only scales and rounds them (``refimpl::scale_grad``).
Otherwise the backward pass is ``refimpl::head_grad``, which computes the logits again.
``refimpl::head_and_grad`` is both passes, with no autograd.
"""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from refimpl import dtypes
from refimpl.comm import ProcessGroup
from refimpl.device import DeviceContext, Tensor
from refimpl.kernels.copy import contiguous
from refimpl.kernels.cross_entropy.online_softmax import ALL_COEFFS, NUM_COEFFS
from refimpl.kernels.matmul import blas_gemm
from refimpl.kernels.scale import scale_into
from refimpl.ops.head import algorithm, plan
from refimpl.ops.head.arguments import Operands, Settings, check, check_weight_grad
from refimpl.ops.head.chunks import Head
from refimpl.ops.head.sums import Gradients, Wanted
from refimpl.torch import calling, groups, operators
from refimpl.torch.devices import as_torch, raise_faults, view
from refimpl.torch.passes import LossCall

_OPERANDS = ", ".join(f"Tensor{'?' * (at > 2)} {name}" for at, name in enumerate(Operands._fields))
_LAYOUT = "bool[] needs, ScalarType? autocast, SymInt? workspace_bytes, bool sequence_parallel"
_COMMON = f"{_OPERANDS}, {_LAYOUT}, str group, {operators.CALL_SCHEMA}"
_COUNT = len(Operands._fields)
_REST = "the hidden states"
_PURPOSE = "the fused head; all ranks must pass the same hidden states, and freeze the same inputs"
#: What ``refimpl::head`` returns: the coefficients and a mean's factor; the unrounded gradients of
#: ``hidden``, ``weight`` and ``bias``; and the loss with any more results.
_SAVED, _EARLY, _RESULTS = slice(2), slice(2, 5), slice(5, None)
_NARROW_SUMS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
_SETTINGS_LOCK = threading.Lock()


class HeadCall(NamedTuple):
    """An operator's arguments, sorted."""

    operands: Operands
    #: Whether ``hidden``, ``weight`` and ``bias`` need a gradient.
    needs: Sequence[bool]
    autocast: torch.dtype | None
    workspace_bytes: int | None
    sequence_parallel: bool
    group: str
    call: LossCall

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "HeadCall":
        """Gather what :meth:`spread` returned. A tracer leaves out the last, a tensor's floats."""
        layout, call = arguments[_COUNT : _COUNT + 5], operators.call_of(*arguments[_COUNT + 5 :])
        return cls._make((Operands(*arguments[:_COUNT]), *layout, call))

    def spread(self) -> tuple[Any, ...]:
        """Return the arguments as an operator takes them."""
        return *self.operands, *self[1:-1], *operators.spread(self.call)

    def layer(self) -> tuple[Any, Any, Any]:
        """Return the tensors that may have a gradient."""
        return self.operands.hidden, self.operands.weight, self.operands.bias

    def dtype_of(self, x: torch.Tensor) -> torch.dtype:
        """Return the type in which one of those is multiplied. Autocast leaves float64 alone."""
        casts = x.is_floating_point() and x.dtype != torch.float64
        return self.autocast if casts and self.autocast is not None else x.dtype

    def acc_t(self) -> torch.dtype:
        """Return the type of the sums and the results."""
        return torch.float64 if self.operands.hidden.dtype == torch.float64 else torch.float32

    def has_soft_labels(self) -> bool:
        return self.operands.label_weight is not None or self.operands.labels.is_floating_point()

    def is_early(self) -> bool:
        """Tell whether the forward pass finds the gradients, for three products in all."""
        if self.call.options.reduction == "none" or not any(self.needs):
            return False
        hidden, weight, _ = self.layer()
        shard = _ours(self.dtype_of(hidden)), weight.shape[1], weight.shape[0], self.call.ranks
        how = self.workspace_bytes, self.call.objective.batch_invariant, self.has_soft_labels()
        sizes = plan.Sizes("cpu", *shard, self.call.options, *how)  # Either device would do.
        return bool(plan.chunk_rows(sizes, self.needs[1]) > 0)


def _ours(dtype: torch.dtype) -> dtypes.DType:
    return dtypes.as_dtype(str(dtype).removeprefix("torch."))


def _gemm(out: Tensor, a: Tensor, b: Tensor, add: bool) -> Callable[[], object]:
    """``torch.addmm``. On the CPU that has no float32 sum of 16-bit operands, but NumPy serves."""
    if out.dtype != a.dtype and out.device.kind == "cpu":
        return blas_gemm(out, a, b, add)

    @torch.inference_mode()  # A debugging tool may run this on another thread.
    def work() -> None:
        total, left, right = map(_matrix, (out, a, b))
        wider: Any = {} if out.dtype == a.dtype else {"out_dtype": total.dtype}
        with _wide_sums(total):
            if add:
                torch.addmm(total, left, right, **wider, out=total)
            else:
                torch.mm(left, right, **wider, out=total)

    return work


@contextlib.contextmanager
def _wide_sums(total: torch.Tensor) -> Iterator[None]:
    """By default torch lets cuBLAS split a product's sums, and add the parts in 16 bits."""
    flag, settings = _NARROW_SUMS.get(total.dtype), torch.backends.cuda.matmul
    if flag is None or not total.is_cuda:
        yield
        return
    with _SETTINGS_LOCK, contextlib.ExitStack() as stack:
        if getattr(settings, flag):
            setattr(settings, flag, False)
            stack.callback(setattr, settings, flag, True)
        yield


def _matrix(x: Tensor) -> torch.Tensor:
    owner = as_torch(x)
    offset = owner.storage_offset() + (x.address - owner.data_ptr()) // x.dtype.itemsize
    return owner.detach().as_strided(x.shape, x.strides, offset)


@contextlib.contextmanager
def _head(given: HeadCall) -> Iterator[Head]:
    """Check a call and view its tensors, for a ``with`` block that runs a pass."""
    call, group = given.call, groups.named(given.group, given.call.rank)
    hidden, weight, bias = (None if x is None else x.to(given.dtype_of(x)) for x in given.layer())
    cast = given.operands._replace(hidden=hidden, weight=weight, bias=bias)
    settings = Settings(*call[2:], given.workspace_bytes, given.sequence_parallel)
    with calling.OnDevice("hidden", cast.hidden, group, _PURPOSE) as ring:
        operands = Operands(*(_view(name, x, ring.device) for name, x in cast._asdict().items()))
        checked = check(operands, settings, call.rank, call.ranks, ring.device)
        checked.whole.debug = isinstance(group, ProcessGroup) and bool(group.world.observers)
        yield Head(checked, ring, _gemm)
    raise_faults(ring.device)  # Only now, so that no peer is left waiting in a collective.


def _view(name: str, x: torch.Tensor | None, device: DeviceContext) -> Tensor | None:
    return None if x is None else view(name, x, device, _REST)


def _wanted(given: HeadCall, dtype: dtypes.DType | None = None) -> Wanted:
    """Ask for each gradient that is needed, in ``dtype`` or else in its own tensor's type."""
    types = zip(given.layer(), given.needs, strict=True)
    hidden, weight, bias = ((dtype or _ours(x.dtype)) if need else None for x, need in types)
    return Wanted(hidden, weight, bias)


def _shaped(x: Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Hand torch a new tensor of ours. A view would forbid later writes in place."""
    return as_torch(x).view(shape).detach()


def _gradients(given: HeadCall, found: Gradients, like: torch.Tensor) -> list[torch.Tensor]:
    """An operator cannot return ``None``, so an empty tensor stands for a missing gradient."""
    pairs = zip(found, given.layer(), strict=True)
    return [like.new_empty(0) if grad is None else _shaped(grad, x.shape) for grad, x in pairs]


def _forward(*arguments: Any) -> list[torch.Tensor]:
    given, early = HeadCall.of(arguments), Gradients(None, None, None)
    with _head(given) as head:
        if given.is_early():
            wanted = _wanted(given, head.acc_t)
            loss, saved, early = algorithm.forward_backward(head, None, wanted, given.needs[1])
            results = [loss]
        else:
            results, saved = algorithm.forward(head)
    coeffs = as_torch(saved.coeffs)
    factor = coeffs.new_empty(0) if saved.mean_factor is None else as_torch(saved.mean_factor)
    shaped = (_shaped(x, head.as_batch(x).shape) for x in results)
    return [coeffs, factor, *_gradients(given, early, coeffs), *shaped]


def _forward_fake(*arguments: Any) -> list[torch.Tensor]:
    given = HeadCall.of(arguments[:-1])
    hidden, (_, ranks, options, objective) = given.operands.hidden, given.call
    batch, is_stats = list(hidden.shape[:-1]), objective.kind == "stats"
    if given.sequence_parallel and batch:
        batch[0] *= ranks
    early = given.needs if given.is_early() else (False,) * 3
    shapes = [  # In the order of _SAVED, _EARLY and _RESULTS.
        (math.prod(batch), ALL_COEFFS if is_stats or given.has_soft_labels() else NUM_COEFFS),
        () if options.reduction == "mean" else (0,),
        *(x.shape if need else (0,) for x, need in zip(given.layer(), early, strict=True)),
        *[batch if options.reduction == "none" else ()] * (3 if is_stats else 1),
    ]
    argmax = [hidden.new_empty(batch, dtype=torch.int64)] if is_stats else []
    return [*(hidden.new_empty(shape, dtype=given.acc_t()) for shape in shapes), *argmax]


def _backward(*arguments: Any) -> list[torch.Tensor]:
    upstreams, (coeffs, factor), given = arguments[:3], arguments[3:5], HeadCall.of(arguments[5:])
    with _head(given) as head:
        device, count = head.device, 3 if given.call.objective.kind == "stats" else 1
        checked = [head.upstream("upstream", _view("upstream", x, device)) for x in upstreams]
        mean_factor = _view("factor", factor if factor.numel() else None, device)
        saved = algorithm.Saved(view("coeffs", coeffs.contiguous(), device), mean_factor)
        found = algorithm.backward(head, saved, checked[:count], _wanted(given))
    return _gradients(given, found, coeffs)


def _backward_fake(*arguments: Any) -> list[torch.Tensor]:
    given = HeadCall.of(arguments[5:-1])
    pairs = zip(given.layer(), given.needs, strict=True)
    return [x.new_empty(x.shape) if need else arguments[3].new_empty(0) for x, need in pairs]


def _both(*arguments: Any) -> tuple[torch.Tensor, ...]:
    upstream, weight_grad, given = *arguments[:2], HeadCall.of(arguments[2:])
    with _head(given) as head:
        out = _view("weight_grad", weight_grad, head.device)
        if out is not None:
            check_weight_grad(out, head.operands)
        checked = head.upstream("upstream", _view("upstream", upstream, head.device))
        wanted = _wanted(given)._replace(weight_grad=out)
        loss, _, found = algorithm.forward_backward(head, checked, wanted)
    if out is not None:  # An operator may not return one of its arguments.
        found = found._replace(weight=None)
    return _shaped(loss, head.as_batch(loss).shape), *_gradients(given, found, as_torch(loss))


def _both_fake(upstream: Any, weight_grad: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    (loss,) = _forward_fake(*arguments)[_RESULTS]
    hidden, weight, bias = HeadCall.of(arguments[:-1]).layer()
    made = hidden, weight if weight_grad is None else None, bias
    return loss, *(loss.new_empty(0) if x is None else x.new_empty(x.shape) for x in made)


def _scale(
    total: torch.Tensor, upstream: torch.Tensor, dtype: torch.dtype, layer: list[torch.Tensor]
) -> torch.Tensor:
    """Return ``total * upstream``, rounded once to ``dtype``, with no temporary.

    ``total`` depends on ``layer``. Autograd must know that, or a second derivative would be 0.
    """
    with calling.OnDevice("gradient", total, None) as alone:
        device, shape = alone.device, (math.prod(total.shape[:-1]), total.shape[-1])
        source = contiguous(view("gradient", total, device)).reshape(shape)
        out = device.empty(tuple(total.shape), _ours(dtype))
        scale_into(out.reshape(shape), source, view("upstream", upstream, device))
    return as_torch(out)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    given = HeadCall.of(inputs[:-1])
    # A program that was exported with a frozen input may be run with one that is not.
    needs = [x is not None and x.requires_grad for x in given.layer()]
    ctx.is_early = given.is_early() and all(map(operator.ge, given.needs, needs))
    ctx.needs, ctx.rest = needs, (needs, *inputs[_COUNT + 1 : -1])
    ctx.line = calling.line_at(given.group, given.call.rank)
    ctx.mark_non_differentiable(*output[_SAVED], *output[_EARLY], *output[_RESULTS][3:])
    ctx.set_materialize_grads(False)  # Zeros for the early gradients would be as large as they are.
    if ctx.is_early:
        ctx.save_for_backward(*output[_EARLY], *given.layer())
    else:
        ctx.save_for_backward(*output[_SAVED], *given.operands, inputs[-1])


def _differentiate(ctx: Any, upstreams: Sequence[torch.Tensor | None]) -> Any:
    saved, (upstream, *more) = list(ctx.saved_tensors), (*upstreams[_RESULTS], None, None)[:3]
    if upstream is None:
        upstream = saved[0].new_zeros(())
    with ctx.line:
        if ctx.is_early:
            ctx.maybe_clear_saved_tensors()  # So that `saved` alone holds the sums.
            grads = _round(saved, upstream, ctx.needs)
        else:
            grads = _head_grad(upstream, *more, *saved[:-1], *ctx.rest, saved[-1])
    hidden, weight, bias = (x if need else None for x, need in zip(grads, ctx.needs, strict=True))
    return hidden, weight, None, bias, *[None] * (len(ctx.rest) + 4)


def _round(saved: list[Any], upstream: torch.Tensor, needs: Sequence[bool]) -> list[Any]:
    """Replace each early gradient in ``saved`` by its rounding, which frees it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads SymPy.

    layer = [x for x in saved[3:] if x is not None]
    # The peak is lowest if the largest comes last, when the others have shrunk.
    hidden_is_largest = statically_known_true(layer[0].numel() > layer[1].numel())
    for at in (2, 1, 0) if hidden_is_largest else (2, 0, 1):
        if needs[at]:
            saved[at] = _scale_grad(saved[at], upstream, layer[at].dtype, layer)
    return saved[:3]


_head_op = torch.library.custom_op(
    "refimpl::head", _forward, mutates_args=(), schema=f"({_COMMON}) -> Tensor[]"
)
_head_grad = torch.library.custom_op(
    "refimpl::head_grad",
    _backward,
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor? entropy_upstream, Tensor? logsumexp_upstream, "
    f"Tensor coeffs, Tensor factor, {_COMMON}) -> Tensor[]",
)
_head_and_grad = torch.library.custom_op(
    "refimpl::head_and_grad",
    _both,
    mutates_args=("weight_grad",),
    schema=f"(Tensor? upstream, Tensor(a!)? weight_grad, {_COMMON}) -> "
    f"(Tensor, Tensor, Tensor, Tensor)",
)
_scale_grad = torch.library.custom_op("refimpl::scale_grad", _scale, mutates_args=())
_head_op.register_fake(_forward_fake)
_head_grad.register_fake(_backward_fake)
_head_and_grad.register_fake(_both_fake)
_scale_grad.register_fake(lambda total, _, dtype, layer: total.new_empty(total.shape, dtype=dtype))
_head_op.register_autograd(_differentiate, setup_context=_save)
_head_grad.register_autograd(operators.refuse_second_derivative)
_scale_grad.register_autograd(operators.refuse_second_derivative)


class _EagerHead(torch.autograd.Function):
    """``refimpl::head`` without the dispatcher, for which the first product would have to wait."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        _save(ctx, arguments, output := _forward(*arguments))
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstreams: torch.Tensor | None) -> Any:
        return _differentiate(ctx, upstreams)


def _is_traced(*tensors: torch.Tensor | None) -> bool:
    return any(x is not None and calling.is_traced(x) for x in tensors)


def forward(given: HeadCall) -> tuple[torch.Tensor, ...]:
    """Return the loss and any more results, with autograd."""
    head: Any = _head_op if _is_traced(*given.operands) else _EagerHead.apply
    return tuple(head(*given.spread())[_RESULTS])


def forward_backward(
    given: HeadCall, upstream: torch.Tensor | None, weight_grad: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    """Return the loss and three gradients. One that is absent, or was added in place, is empty."""
    if _is_traced(upstream, weight_grad, *given.operands):
        return tuple(_head_and_grad(upstream, weight_grad, *given.spread()))
    if weight_grad is not None:
        torch.autograd.graph.increment_version(weight_grad)
    return _both(upstream, weight_grad, *given.spread())
