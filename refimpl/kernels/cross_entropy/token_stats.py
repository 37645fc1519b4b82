"""``token_stats``: each row's log-probability, entropy, log-sum-exp and argmax, from the merge."""

import math
from typing import NamedTuple

from refimpl import dtypes
from refimpl.device import Tensor
from refimpl.jit.intrinsics import fmax
from refimpl.jit.launch import pointer
from refimpl.jit.template import Pointer, acc_t, row_kernel
from refimpl.kernels.cross_entropy.dispatch import ShardKernels
from refimpl.kernels.cross_entropy.online_softmax import (
    ForwardOutputs,
    GradCoeffs,
    add_label,
    check_label,
    constant_row,
    save_row,
    scale,
    softcap_grad,
    weigh,
)
from refimpl.kernels.cross_entropy.options import LossParams
from refimpl.kernels.cross_entropy.rank_stats import Gathered, merge_ranks
from refimpl.kernels.rows import LabelRows, load_label

#: The argmax travels among the statistics, and float32 holds every whole number up to this.
MAX_CLASSES = 1 << 24


class MoreResults(NamedTuple):
    """Arrays of length ``rows``. The log-probability takes the place of the loss."""

    entropy: Pointer[acc_t]
    logsumexp: Pointer[acc_t]
    argmax: Pointer[int]


@row_kernel
def merge_token_stats_kernel(
    row: int,
    first: int,
    step: int,
    gathered: Gathered,
    labels: LabelRows,
    params: LossParams,
    out: ForwardOutputs,
    more: MoreResults,
) -> None:
    """Merge a row's statistics over the ranks, and find its four results."""
    stats, target_logit, classes = merge_ranks(gathered, row, params, out.fault)
    label = load_label(labels, row)
    is_ignored = classes >= 0 and label == params.ignore_index
    log_prob, coeffs = constant_row(0.0 if is_ignored else math.nan)
    entropy, logsumexp, argmax = log_prob, log_prob, -1
    if classes >= 0 and not is_ignored:
        check_label(row, label, classes, params, out.fault)
    if 0 <= label < classes and not is_ignored:
        others, label_exp, log_sum_exp = add_label(stats, target_logit, params)
        row_max, sum_exp = others.row_max, others.sum_exp + label_exp

        # -log p = log(sum_exp) + below, where `below` is how far a logit is under the largest.
        below = params.slope * (row_max - target_logit)
        mean_below = (others.log_ratio_sum + weigh(label_exp, below)) / sum_exp
        log_prob, entropy = -(log_sum_exp + below), log_sum_exp + mean_below
        logsumexp = params.slope * row_max + log_sum_exp
        if sum_exp > acc_t(0):  # A row with a NaN, or with no class left, has no argmax.
            is_best = target_logit == row_max
            argmax = int(-fmax(others.argmax, acc_t(-label)) if is_best else -others.argmax)

        # These are the coefficients of log_prob. `apply_upstream` adds those of the other two.
        inv_sum_exp, zero = acc_t(1) / sum_exp, acc_t(0)
        at_label = others.sum_exp * inv_sum_exp * softcap_grad(target_logit)
        factors = -inv_sum_exp, zero, at_label, inv_sum_exp, zero
        coeffs = GradCoeffs(row_max, *factors, zero, mean_below, sum_exp, target_logit)
    save_row(out, row, log_prob, scale(coeffs, params.logit_scale))
    more.entropy[row], more.logsumexp[row], more.argmax[row] = entropy, logsumexp, argmax


class TokenStatsKernels(ShardKernels):
    """``more_results`` are the entropy, the log-sum-exp and the argmax."""

    def merge_ranks(self, messages: Tensor, loss: Tensor, coeffs: Tensor) -> None:
        types = self.acc_t, self.acc_t, dtypes.int64
        self.more_results = tuple(self.device.empty(loss.shape, dtype) for dtype in types)
        more = MoreResults(*map(pointer, self.more_results))
        self._merge(merge_token_stats_kernel, messages, loss, coeffs, more)
