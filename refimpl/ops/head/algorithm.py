"""The fused head: the loss of ``hidden @ weight.T``, with one chunk of the logits at a time.

With G for the gradient of the logits, a step has three matrix products::

    logits = hidden @ weight.T      hidden_grad = G @ weight      weight_grad = G.T @ hidden

G needs the statistics of a whole row, and the upstream gradient. That leaves two ways to chunk:

- **By rows**, if the upstream gradient is known beforehand, or is one number that can be applied
  afterwards. A chunk's logits turn into G where they lie, so there are three products.
- **By columns**, for any upstream gradient. Each chunk is merged as one more rank would be. The
  backward pass computes its logits again, so there are four.

Both are :func:`forward_rows` and then :func:`backward_rows`, for each chunk of rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from refimpl import dtypes
from refimpl.device import Tensor
from refimpl.kernels.cross_entropy.dispatch import Gradient, ShardKernels
from refimpl.kernels.scale import scale_into
from refimpl.ops.head import plan as planning
from refimpl.ops.head.chunks import Head
from refimpl.ops.head.sums import Gradients, Sums, Wanted
from refimpl.ops.loss import gather_call


class Saved(NamedTuple):
    """What the backward pass needs of the forward pass, as for the loss alone."""

    coeffs: Tensor
    mean_factor: Tensor | None


def forward(head: Head) -> tuple[list[Tensor], Saved]:
    """Return the loss and any more results. It takes one product and one all-gather."""
    plan = planning.by_columns(head.sizes, head.rows)
    row_loss, saved = _begin(head)
    chunk = forward_rows(head, plan.rows[0], plan.columns, head.workspace(plan), row_loss, saved)
    return [_reduce(head, row_loss), *chunk.more_results], saved


def backward(
    head: Head, saved: Saved, upstreams: Sequence[Tensor | None], wanted: Wanted
) -> Gradients:
    """Return the gradients, from logits that are computed again."""
    plan = planning.by_columns(head.sizes, head.rows)
    gradient, unscale = _upstream(head, head.workspace(plan), saved, upstreams)
    sums = Sums(head, plan, wanted, unscale)
    backward_rows(head, plan.rows[0], plan.columns, saved, gradient, sums)
    del gradient  # The rounded gradients may take the workspace's memory.
    return sums.finish()


def forward_backward(
    head: Head, upstream: Tensor | None, wanted: Wanted, keeps_weight_sum: bool = False
) -> tuple[Tensor, Saved, Gradients]:
    """Do both passes. Logits whose rows fit into the workspace are computed only once.

    ``keeps_weight_sum`` says that the weight's sum is a temporary though it is wanted in ``acc_t``,
    since the caller rounds it later.
    """
    if planning.scale_follows_forward(head.sizes):
        (loss,), saved = forward(head)
        return loss, saved, backward(head, saved, (upstream,), wanted)
    keeps_weight_sum |= wanted.weight_grad is None and wanted.weight not in (None, head.acc_t)
    if most_rows := planning.chunk_rows(head.sizes, keeps_weight_sum):
        plan = planning.by_rows(head.sizes, head.rows, most_rows)
    else:
        plan = planning.by_columns(head.sizes, head.rows)
    row_loss, saved = _begin(head)
    gradient, unscale = _upstream(head, head.workspace(plan), saved, (upstream,))
    sums = Sums(head, plan, wanted, unscale)
    for rows in plan.rows:
        if len(plan.columns) > 1:  # The workspace holds no whole row, so this takes four products.
            forward_rows(head, rows, plan.columns, gradient.out, row_loss, saved)
            backward_rows(head, rows, plan.columns, saved, gradient, sums)
            continue
        chunk = head.logits(rows, plan.columns[0], gradient.out)
        if chunk.can_fuse_both:  # With nothing to gather, one kernel does both passes.
            chunk.forward_backward(row_loss[rows], saved.coeffs[rows], _part(gradient, rows, chunk))
        else:
            _merge_ranks(head, chunk, chunk.local_stats(), row_loss[rows], saved.coeffs[rows])
            chunk.backward(saved.coeffs[rows], _part(gradient, rows, chunk))
        sums.add(rows, plan.columns[0], chunk.logits)
        del chunk
    del gradient  # The rounded gradients may take the workspace's memory.
    return _reduce(head, row_loss), saved, sums.finish()


def forward_rows(
    head: Head, rows: slice, columns: list[slice], workspace: Tensor, loss: Tensor, saved: Saved
) -> ShardKernels:
    """Find the loss of some rows, and return the kernels of their last chunk."""
    # 1. Reduce each chunk of columns to its softmax statistics, and merge them.
    chunk = head.logits(rows, columns[0], workspace)
    message = chunk.local_stats()
    for cols in columns[1:]:
        chunk = head.logits(rows, cols, workspace)
        chunk.merge_into(message)
    # 2. Exchange them, and merge them in rank order.
    _merge_ranks(head, chunk, message, loss[rows], saved.coeffs[rows])
    return chunk


def backward_rows(
    head: Head, rows: slice, columns: list[slice], saved: Saved, gradient: Gradient, sums: Sums
) -> None:
    """Add the terms of some rows to the gradients. ``gradient.out`` is the workspace."""
    for cols in columns:
        # 1. Compute a chunk of the logits again, and write its gradient over it.
        chunk = head.logits(rows, cols, gradient.out)
        chunk.backward(saved.coeffs[rows], _part(gradient, rows, chunk))
        # 2. Multiply that by the weight, and by the hidden states.
        sums.add(rows, cols, chunk.logits)


def _merge_ranks(
    head: Head, chunk: ShardKernels, message: Tensor, loss: Tensor, coeffs: Tensor
) -> None:
    gathered, group = message, head.group
    if group is not None:
        gathered = head.device.empty((group.size, message.size), message.dtype)
        group.enqueue(gather_call(group, chunk, gathered, message))
    chunk.merge_ranks(gathered, loss, coeffs)
    if group is not None and head.whole.debug:
        chunk.warn_of_same_shards(gathered)


def _begin(head: Head) -> tuple[Tensor, Saved]:
    """Allocate each row's loss and coefficients. A mean's factor needs only the labels."""
    device, whole, factor = head.device, head.whole, None
    if whole.options.reduction == "mean":
        factor = device.empty((), head.acc_t)
        whole.reduce(None, None, factor, head.operands.token_weight)
    coeffs = device.empty((head.rows, whole.num_coeffs), head.acc_t)
    return device.empty((head.rows,), head.acc_t), Saved(coeffs, factor)


def _reduce(head: Head, row_loss: Tensor) -> Tensor:
    token_weight, reduction = head.operands.token_weight, head.whole.options.reduction
    if token_weight is not None:
        scale_into(row_loss, row_loss, token_weight)
    if reduction == "none":
        return row_loss
    loss = head.device.empty((), head.acc_t)
    factor = head.device.empty((), head.acc_t) if reduction == "mean" else None
    head.whole.reduce(row_loss, loss, factor, token_weight)
    return loss


def _upstream(
    head: Head, workspace: Tensor, saved: Saved, upstreams: Sequence[Tensor | None]
) -> tuple[Gradient, Tensor | None]:
    """Gather all that multiplies the logits' gradient. Return it, and what undoes a loss scale."""
    first, *more = upstreams
    if head.operands.token_weight is not None:
        first = _times(head, first, head.operands.token_weight)
    gradient = Gradient(workspace, first, saved.mean_factor, tuple(more))
    if workspace.dtype != dtypes.float16:
        return gradient, None
    scale, unscale = head.whole.loss_scale(gradient, head.operands.class_weight, saved.coeffs)
    more = [None if x is None else _times(head, x, scale) for x in more]
    return gradient._replace(upstream=_times(head, first, scale), more=tuple(more)), unscale


def _times(head: Head, upstream: Tensor | None, factor: Tensor) -> Tensor:
    if upstream is None:
        return factor
    out = head.device.empty((head.rows,), head.acc_t)
    scale_into(out, upstream, factor)
    return out


def _part(gradient: Gradient, rows: slice, chunk: ShardKernels) -> Gradient:
    """Return what multiplies a chunk's gradient, which takes the place of its logits."""
    upstreams = gradient.upstream, *gradient.more
    first, *more = (x[rows] if x is not None and x.shape else x for x in upstreams)
    return Gradient(chunk.logits, first, gradient.mean_factor, tuple(more))
