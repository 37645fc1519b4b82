"""The vocabulary-parallel softmax cross-entropy: one collective forward, and none backward.

``refimpl/simple.py`` takes the same steps in one file.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from refimpl.comm import ProcessGroup, calls
from refimpl.device import Tensor
from refimpl.dtypes import DType
from refimpl.errors import InvalidArgumentError
from refimpl.kernels.cross_entropy.dispatch import PLAIN, Gradient, ShardKernels
from refimpl.kernels.cross_entropy.options import LossOptions, Objective
from refimpl.ops import checks
from refimpl.ops.loss_arguments import prepare
from refimpl.ops.ring import GroupLike, resolve

#: ``all_gather(out, x)``, in the order of the calc stream.
AllGather = Callable[[Tensor, Tensor], object]


@dataclass(slots=True)
class CrossEntropyResult:
    """The loss, and what :func:`cross_entropy_grad` needs. It keeps the logits alive."""

    #: One number for each row, or their sum or mean. The same bits on every rank.
    loss: Tensor
    _kernels: ShardKernels = field(repr=False)
    _coeffs: Tensor = field(repr=False)
    _factor: Tensor | None = field(repr=False)
    #: The version counter of each input, when the forward pass read it.
    _versions: list[int] = field(repr=False)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    group: GroupLike | None = None,
    *,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    smoothing: str = "uniform",
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    class_weight: Tensor | ArrayLike | None = None,
    reduction: str = "none",
    label_weight: Tensor | ArrayLike | None = None,
    batch_invariant: bool = False,
) -> CrossEntropyResult:
    """Find the cross-entropy of logits whose last axis is split among the ranks of ``group``.

    With ``z = logit_scale * logits``, then ``z = softcap * tanh(z / softcap)`` if that is set, the
    loss is PyTorch's ``cross_entropy`` of the gathered ``z``, plus ``z_loss * logsumexp(z)**2``.
    The call never blocks the host. A label out of range makes its row NaN, and the next host wait
    raises :class:`~refimpl.InvalidArgumentError`; so do shards that overlap or leave a gap. Ranks
    that differ in their rows, labels, type or options get :class:`~refimpl.CommMismatchError`.

    Args:
        logits: This rank's shard, ``[..., width]``. Shards may be uneven or empty.
        labels: Global class ids, ``[...]`` or ``[..., 1]``, the same on every rank. Or soft labels:
            floats of the logits' shape are this rank's columns of the target probabilities.
        group: The group or ring id of the ranks that hold the shards. ``None`` if they are whole.
        vocab_start: The global id of this shard's first column. Default: ``rank * width``.
        vocab_size: Columns from here on are padding, with no probability and a zero gradient.
        ignore_index: Rows with this label have a loss and a gradient of exactly 0.
        label_smoothing: The probability that is spread over the classes, from 0 to 1.
        smoothing: ``"uniform"`` spreads it over all classes, as PyTorch does. ``"others"`` spreads
            it over the wrong ones, as Megatron does.
        z_loss: The weight of the squared log-sum-exp.
        softcap: The bound that ``z`` approaches.
        logit_scale: What multiplies the logits first.
        class_weight: A weight for each class of the whole vocabulary.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``. A mean divides by the total weight of the
            rows that are not ignored, and is 0 if there are none. With soft labels each weighs 1.
        label_weight: Soft labels as weighted ids. This and ``labels`` are then ``[..., k]``, and
            the loss is the weighted sum of the ids' losses. Ids may repeat, or be ignored.
        batch_invariant: Make a row's bits independent of the other rows, their number and its
            place in memory. A few long rows then take longer.

    Returns:
        A result whose ``loss`` is float32, or float64 for float64 logits.
    """
    options = LossOptions(
        vocab_start,
        vocab_size,
        ignore_index,
        label_smoothing,
        smoothing,
        z_loss,
        softcap,
        logit_scale,
        reduction,
    )
    objective = PLAIN if batch_invariant is False else Objective("labels", batch_invariant)
    kernels, all_gather = prepare_for(
        group, logits, labels, class_weight, options, objective, label_weight
    )
    return forward(kernels, all_gather)


def cross_entropy_grad(
    result: CrossEntropyResult,
    upstream: Tensor | ArrayLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return the gradient of this rank's shard, in its type and rounded once.

    Args:
        result: What :func:`cross_entropy` returned. Its logits and labels must be unchanged: a
            write to them that refimpl enqueued since is an error.
        upstream: The gradient of the loss: a scalar, or of the loss's shape. Default: ones.
        out: Where to write. It may be the logits themselves.
    """
    return backward(checks.result_of("cross_entropy", result, CrossEntropyResult), upstream, out)


def cross_entropy_and_grad(
    logits: Tensor,
    labels: Tensor,
    group: GroupLike | None = None,
    *,
    upstream: Tensor | ArrayLike | None = None,
    out: Tensor | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    smoothing: str = "uniform",
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    class_weight: Tensor | ArrayLike | None = None,
    reduction: str = "none",
    label_weight: Tensor | ArrayLike | None = None,
    batch_invariant: bool = False,
) -> tuple[CrossEntropyResult, Tensor]:
    """Return what :func:`cross_entropy` and :func:`cross_entropy_grad` do, in one call.

    With one rank and a label a row, a single kernel does both, and reads the logits once.
    """
    options = LossOptions(
        vocab_start,
        vocab_size,
        ignore_index,
        label_smoothing,
        smoothing,
        z_loss,
        softcap,
        logit_scale,
        reduction,
    )
    objective = PLAIN if batch_invariant is False else Objective("labels", batch_invariant)
    kernels, all_gather = prepare_for(
        group, logits, labels, class_weight, options, objective, label_weight
    )
    result, row_loss = _allocate(kernels)
    gradient = _gradient(result, upstream, out)
    if kernels.can_fuse_both:
        if result._factor is not None:
            kernels.reduce(None, None, result._factor)  # A mean's gradient needs it beforehand.
        kernels.forward_backward(row_loss, result._coeffs, gradient)
        _reduce(result, row_loss)
    else:
        _forward(result, row_loss, all_gather)
        kernels.backward(result._coeffs, gradient)
    return result, gradient.out


def prepare_for(
    group: GroupLike | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | ArrayLike | None,
    options: LossOptions,
    objective: Objective,
    label_weight: Tensor | ArrayLike | None = None,
) -> tuple[ShardKernels, AllGather]:
    """Check the arguments of any loss of the family, and return its kernels and its collective."""
    if group is None:
        alone = prepare(logits, target, class_weight, options, 0, 1, None, objective, label_weight)
        return alone, lambda out, x: None
    ring = resolve(group)
    place = ring.rank, ring.size, ring.device
    kernels = prepare(logits, target, class_weight, options, *place, objective, label_weight)
    kernels.debug = bool(ring.world.observers)
    return kernels, lambda out, x: ring.enqueue(gather_call(ring, kernels, out, x))


def gather_call(ring: ProcessGroup, kernels: ShardKernels, out: Tensor, x: Tensor) -> calls.Call:
    """Return the loss's all-gather, with what to say if the ranks' messages differ in size."""
    purpose = _purpose(kernels.rows, kernels.logits.dtype, kernels.options.label_smoothing)
    return calls.all_gather(ring.members, out, x, purpose=purpose)


@functools.lru_cache(maxsize=256)
def _purpose(rows: int, dtype: DType, label_smoothing: float) -> str:
    return (
        f"the statistics of cross_entropy for {rows} rows of {dtype}, with label_smoothing="
        f"{label_smoothing}; all ranks must pass the same number of rows, type and options"
    )


def forward(kernels: ShardKernels, all_gather: AllGather) -> CrossEntropyResult:
    """Run the forward pass on arguments that have been checked."""
    result, row_loss = _allocate(kernels)
    _forward(result, row_loss, all_gather)
    return result


def _forward(result: CrossEntropyResult, row_loss: Tensor, all_gather: AllGather) -> None:
    kernels = result._kernels
    if kernels.can_fuse:
        kernels.forward(row_loss, result._coeffs)  # Steps 1 and 3 in one kernel.
    elif kernels.ranks == 1:
        kernels.merge_ranks(kernels.local_stats(), row_loss, result._coeffs)
    else:
        # 1. Reduce each row of this shard to its softmax statistics.
        message = kernels.local_stats()
        # 2. Exchange them: the one collective, which on a GPU is ncclAllGather.
        gathered = kernels.device.empty((kernels.ranks, message.size), message.dtype)
        all_gather(gathered, message)
        # 3. Merge them in rank order, and turn them into the loss.
        kernels.merge_ranks(gathered, row_loss, result._coeffs)
        if kernels.debug:
            kernels.warn_of_same_shards(gathered)
    _reduce(result, row_loss)


def _reduce(result: CrossEntropyResult, row_loss: Tensor) -> None:
    if result.loss is not row_loss:
        result._kernels.reduce(row_loss, result.loss, result._factor)


def _allocate(kernels: ShardKernels) -> tuple[CrossEntropyResult, Tensor]:
    device, acc_t, reduction = kernels.device, kernels.acc_t, kernels.options.reduction
    row_loss = device.empty(kernels.logits.shape[:-1], acc_t)
    loss = row_loss if reduction == "none" else device.empty((), acc_t)
    factor = device.empty((), acc_t) if reduction == "mean" else None
    coeffs = device.empty((kernels.rows, kernels.num_coeffs), acc_t)
    versions = [*map(Tensor.watch, kernels.inputs)]
    return CrossEntropyResult(loss, kernels, coeffs, factor, versions), row_loss


def backward(
    result: CrossEntropyResult,
    upstream: Tensor | ArrayLike | None,
    out: Tensor | None,
    more: Mapping[str, Tensor | ArrayLike | None] | None = None,
) -> Tensor:
    """Run the backward pass. ``more`` has the upstream gradients of further results, by name."""
    for at, tensor in enumerate(result._kernels.inputs):
        if tensor.storage.write_log and tensor.written_since(result._versions[at]):
            raise InvalidArgumentError(
                f"the {result._kernels.input_names[at]} of this result were overwritten after its "
                f"forward pass, by a gradient or by other work; run that pass again, or write into "
                f"another tensor"
            )
    gradient = _gradient(result, upstream, out, more)
    result._kernels.backward(result._coeffs, gradient)
    return gradient.out


def _gradient(
    result: CrossEntropyResult,
    upstream: Tensor | ArrayLike | None,
    out: Tensor | None,
    more: Mapping[str, Tensor | ArrayLike | None] | None = None,
) -> Gradient:
    kernels, shape = result._kernels, result.loss.shape
    checked = checks.upstream_for(upstream, shape, kernels.logits)
    others: tuple[Tensor | None, ...] = ()
    if more:
        others = tuple(
            checks.upstream_for(more[name], shape, kernels.logits, name) for name in more
        )
    if out is None:
        out = kernels.device.empty(kernels.logits.shape, kernels.logits.dtype)
    else:
        checks.gradient_out(out, kernels.logits, checked, *others, *kernels.inputs[1:])
    return Gradient(out, checked, result._factor, others)
