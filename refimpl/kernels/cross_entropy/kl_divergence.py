"""``kl_divergence``: each row's divergence from the merge. ``log_ratio.py`` has the formulas."""

import math

from refimpl.device import Tensor
from refimpl.jit.intrinsics import log
from refimpl.jit.template import acc_t, device_function, row_kernel
from refimpl.kernels.cross_entropy.dispatch import ShardKernels
from refimpl.kernels.cross_entropy.log_ratio import excess, is_near
from refimpl.kernels.cross_entropy.online_softmax import (
    ForwardOutputs,
    GradCoeffs,
    SoftmaxStats,
    constant_row,
    save_row,
    scale,
)
from refimpl.kernels.cross_entropy.options import REVERSE, LossParams
from refimpl.kernels.cross_entropy.rank_stats import Gathered, merge_ranks
from refimpl.kernels.rows import LabelRows


@row_kernel
def merge_kl_kernel(
    row: int,
    first: int,
    step: int,
    gathered: Gathered,
    labels: LabelRows,
    params: LossParams,
    out: ForwardOutputs,
) -> None:
    """Merge a row's statistics over the ranks, and find its divergence."""
    stats, _, classes = merge_ranks(gathered, row, params, out.fault)
    kl, coeffs = constant_row(math.nan)
    if classes >= 0:
        kl, coeffs = kl_and_coeffs(stats)
    save_row(out, row, kl, scale(coeffs, params.logit_scale))


@device_function
def kl_and_coeffs(stats: SoftmaxStats) -> tuple[acc_t, GradCoeffs]:
    """Turn the statistics of a whole row into its divergence, and what its gradient needs."""
    inv_sum_exp, other_inv_sum_exp = acc_t(1) / stats.sum_exp, acc_t(1) / stats.other_sum_exp
    mean_x, bregman = stats.log_ratio_sum * inv_sum_exp, stats.bregman_sum * inv_sum_exp
    log_sums = log(stats.other_sum_exp * inv_sum_exp)
    kl = log_sums - mean_x
    if is_near(log_sums) and is_near(kl) and bregman < acc_t(1):
        # F / E - 1 is both `mean_x + bregman` and `log_sums + excess(log_sums)`. That gives the
        # logarithm to its last bit, and a difference of two numbers that are as small as KL.
        log_sums = mean_x + bregman - excess(log_sums)
        kl = bregman - excess(log_sums)
    kl = acc_t(0) if kl < acc_t(0) else kl

    # With p and q for the teacher's and the student's probabilities, the gradient is q - p; or in
    # reverse, q * (log q - log p - KL).
    zero = acc_t(0)
    if REVERSE:
        lost = zero * inv_sum_exp * other_inv_sum_exp  # NaN if either has no distribution.
        factors, shift = (lost, zero, zero, -inv_sum_exp, zero), mean_x
    else:
        factors, shift = (inv_sum_exp, zero, zero, zero, other_inv_sum_exp), log_sums
    return kl, GradCoeffs(stats.row_max, *factors, stats.other_max, shift, stats.sum_exp, zero)


class KlKernels(ShardKernels):
    """``other`` is the teacher's logits."""

    input_names = ("logits", "teacher's logits")

    def merge_ranks(self, messages: Tensor, loss: Tensor, coeffs: Tensor) -> None:
        self._merge(merge_kl_kernel, messages, loss, coeffs)
