"""Soft labels: a weight for every column, or for a few ids in each row.

Both forms add ``target_sum`` and ``target_mass`` to the statistics, and share the merge. Dense
targets are read beside the logits. Ids need only small kernels around those that read the shard.
"""

import math
from typing import NamedTuple

from refimpl import dtypes
from refimpl.device import Tensor
from refimpl.device.faults import BAD_WEIGHT
from refimpl.jit.intrinsics import float_as_int, log, replace
from refimpl.jit.launch import for_each_row, pointer
from refimpl.jit.template import Pointer, Variant, acc_t, device_function, row_kernel, scalar_t
from refimpl.kernels.copy import contiguous
from refimpl.kernels.cross_entropy.dispatch import Gradient, ShardKernels
from refimpl.kernels.cross_entropy.online_softmax import (
    DISTANCE_SCALE,
    ROW_MAX,
    SAVED_SUM_EXP,
    TARGET_MASS,
    TARGET_SUM,
    ForwardOutputs,
    GradArgs,
    GradCoeffs,
    LogitsShard,
    SoftmaxStats,
    apply_upstream,
    check_label,
    column_terms,
    constant_row,
    empty_stats,
    grad_of,
    load_coeffs,
    save_row,
    scale,
    value_of,
    weigh,
    z_loss_and_pull,
)
from refimpl.kernels.cross_entropy.options import (
    IGNORED_ROW,
    SMOOTHING,
    Z_LOSS,
    LossOptions,
    LossParams,
    Objective,
)
from refimpl.kernels.cross_entropy.rank_stats import (
    Gathered,
    merge_ranks,
    read_message,
    write_message,
)
from refimpl.kernels.rows import (
    LabelRows,
    Rows,
    broadcast_rows,
    load_label,
    report_fault,
    row_pointer,
)

#: The gradient at an id sums the weights of its repeats, so the work grows as the square of this.
MAX_IDS = 4096


class WeightedIds(NamedTuple):
    """``ids[rows, k]`` and their weights. Dense targets have k = 0."""

    ids: Pointer[int]
    weights: Pointer[acc_t]
    k: int
    ignore_index: int


@row_kernel
def merge_soft_labels_kernel(
    row: int,
    first: int,
    step: int,
    gathered: Gathered,
    labels: LabelRows,
    params: LossParams,
    out: ForwardOutputs,
    given: WeightedIds,
) -> None:
    """Merge a row's statistics over the ranks, check its soft label, and find its loss."""
    stats, _, classes = merge_ranks(gathered, row, params, out.fault)
    is_sound, lowest, highest = classes >= 0, 0, -1
    for at in range(row * given.k, (row + 1) * given.k):  # With no branch, its loads can overlap.
        counts = given.ids[at] != given.ignore_index
        lowest = min(lowest, given.ids[at] if counts else 0)
        highest = max(highest, given.ids[at] if counts else -1)
    if is_sound and (lowest < 0 or highest >= classes):
        check_label(row, lowest if lowest < 0 else highest, classes, params, out.fault)
        is_sound = False
    if is_sound and not abs(stats.target_mass) < acc_t(math.inf):
        report_fault(out.fault, BAD_WEIGHT, params.first_row + row, 0, 0, 0)
        is_sound = False

    loss, coeffs = constant_row(math.nan)
    if is_sound and load_label(labels, row) == IGNORED_ROW:
        loss, coeffs = constant_row(0.0)
    elif is_sound:
        loss, coeffs = soft_loss_and_coeffs(stats, classes, params)
    # Paddle's operator finds the softmax from these, even that of an ignored row.
    sum_exp = stats.sum_exp if is_sound else loss
    coeffs = replace(replace(coeffs, ROW_MAX, stats.row_max), SAVED_SUM_EXP, sum_exp)
    save_row(out, row, loss, coeffs)


@device_function
def soft_loss_and_coeffs(
    stats: SoftmaxStats, classes: int, params: LossParams
) -> tuple[acc_t, GradCoeffs]:
    """Take the steps of ``loss_and_coeffs`` with the target ``on * soft label + off``."""
    on, off = acc_t(1) - params.label_smoothing, params.label_smoothing / acc_t(classes)
    mass, below = on * stats.target_mass, weigh(on, stats.target_sum)
    if SMOOTHING:
        mass, below = mass + off * stats.weight_sum, below + off * stats.smoothing_sum
    log_sum_exp = log(stats.sum_exp)
    loss = mass * log_sum_exp + params.slope * below * acc_t(1 / DISTANCE_SCALE)
    if Z_LOSS:
        z_loss, pull = z_loss_and_pull(stats.row_max, log_sum_exp, params)
        loss, mass = loss + z_loss, mass + pull
    zero, per_exp = acc_t(0), mass / stats.sum_exp
    coeffs = GradCoeffs(stats.row_max, per_exp, off, zero, zero, on, zero, zero, zero, zero)
    return loss, scale(coeffs, params.logit_scale)


class DenseLabelKernels(ShardKernels):
    """``other`` is this rank's columns of the targets."""

    def merge_ranks(self, messages: Tensor, loss: Tensor, coeffs: Tensor) -> None:
        no_ids = WeightedIds(pointer(None), pointer(None), 0, 0)
        self._merge(merge_soft_labels_kernel, messages, loss, coeffs, no_ids)


# Weighted ids


@row_kernel
def hash_ids_kernel(
    row: int, first: int, step: int, given: WeightedIds, labels: Pointer[int]
) -> None:
    """Give a row a label that stands for its ids, by which it is ignored, or ranks compare it."""
    digest, counts = 0, False
    for at in range(row * given.k, (row + 1) * given.k):
        label, bits = given.ids[at], float_as_int(given.weights[at])
        mixed = (label & 0xFFFFFFFF) * 268_435_399 + (bits >> 32 & 0xFFFFFFFF) * 134_217_689
        mixed += digest * 1_000_003 + (bits & 0xFFFFFFFF)
        if label != given.ignore_index:
            digest, counts = mixed % 2_147_483_629, True  # A prime that int32 holds.
    labels[row] = IGNORED_ROW - 1 - digest if counts else IGNORED_ROW


@row_kernel
def gather_ids_kernel(
    row: int,
    first: int,
    step: int,
    shard: LogitsShard,
    params: LossParams,
    given: WeightedIds,
    mine: Gathered,
    terms: Pointer[acc_t],
) -> None:
    """Find each id's ``terms[rows, k, 2]``. Its logit is far from the next, so it has a thread."""
    row_max = read_message(mine, 0, row)[0].row_max
    for at in range(row * given.k + first, (row + 1) * given.k, step):
        col, found = column_of(given, at, shard), empty_stats()
        if col >= 0:
            v = value_of(row_pointer(shard.logits, row)[col * shard.logits.col_stride], params)
            found = column_terms(row_max, v, v, given.weights[at], given.ids[at], params)
        terms[2 * at], terms[2 * at + 1] = found.target_sum, found.target_mass


@row_kernel
def sum_ids_kernel(
    row: int,
    first: int,
    step: int,
    shard: LogitsShard,
    params: LossParams,
    given: WeightedIds,
    mine: Gathered,
    terms: Pointer[acc_t],
) -> None:
    """Add the terms of a row's ids to this rank's message."""
    stats = read_message(mine, 0, row)[0]
    target_sum, target_mass = acc_t(0), acc_t(0)
    for at in range(row * given.k, (row + 1) * given.k):
        target_sum, target_mass = target_sum + terms[2 * at], target_mass + terms[2 * at + 1]
    stats = replace(replace(stats, TARGET_SUM, target_sum), TARGET_MASS, target_mass)
    label = load_label(shard.labels, row)
    write_message(mine.messages, shard.rows, row, stats, acc_t(0), label, params)


@row_kernel
def id_grads_kernel(
    row: int,
    first: int,
    step: int,
    shard: LogitsShard,
    params: LossParams,
    given: WeightedIds,
    saved: Pointer[acc_t],
    args: GradArgs,
    at_ids: Pointer[acc_t],
) -> None:
    """Find the gradient at each id, before the gradient of the rest may overwrite the logits."""
    coeffs = apply_upstream(load_coeffs(saved, row), args, row, params)
    for at in range(row * given.k + first, (row + 1) * given.k, step):
        col = column_of(given, at, shard)
        if col >= 0:
            x = row_pointer(shard.logits, row)[col * shard.logits.col_stride]
            weight = total_weight(given, row, given.ids[at])
            at_ids[at] = grad_of(x, weight, given.ids[at], coeffs, params)


@row_kernel
def scatter_ids_kernel(
    row: int,
    first: int,
    step: int,
    shard: LogitsShard,
    given: WeightedIds,
    at_ids: Pointer[acc_t],
    grad: Rows[scalar_t],
) -> None:
    """Write the gradient at each id. Repeats of an id write the same number."""
    for at in range(row * given.k + first, (row + 1) * given.k, step):
        col = column_of(given, at, shard)
        if col >= 0:
            row_pointer(grad, row)[col * grad.col_stride] = at_ids[at]


@device_function
def column_of(given: WeightedIds, at: int, shard: LogitsShard) -> int:
    """Return an id's column in this shard, or -1."""
    label = given.ids[at]
    is_mine = shard.vocab_start <= label < shard.vocab_start + shard.valid_cols
    return label - shard.vocab_start if is_mine and label != given.ignore_index else -1


@device_function
def total_weight(given: WeightedIds, row: int, label: int) -> acc_t:
    """Sum the weights of an id's repeats in a row."""
    total = acc_t(0)
    for at in range(row * given.k, (row + 1) * given.k):
        total += given.weights[at] if given.ids[at] == label else acc_t(0)
    return total


class WeightedIdKernels(ShardKernels):
    """The kernels for ``ids[..., k]`` and their weights, which are ``acc_t``."""

    input_names = ("logits", "labels", "labels' weights", "labels' hashes", "class weights")

    def __init__(
        self,
        logits: Tensor,
        ids: Tensor,
        weights: Tensor,
        class_weight: Tensor | None,
        options: LossOptions,
        rank: int,
        ranks: int,
        objective: Objective,
    ) -> None:
        ids, weights = contiguous(ids, dtypes.int64), contiguous(weights)
        given = WeightedIds(pointer(ids), pointer(weights), ids.shape[-1], options.ignore_index)
        labels = logits.device.empty(logits.shape[:-1], dtypes.int64)
        super().__init__(logits, labels, class_weight, options, rank, ranks, objective)
        self.inputs = (self.logits, ids, weights, labels, *self.inputs[2:])
        self._given, self._ids_shape = given, (self.rows, given.k)
        # To the small kernels, an id's weight is what a dense target is to the large ones.
        flags = self._variant.flags._replace(dense=True)
        self._ids_variant = self._variant._replace(strided=False, flags=flags)
        arguments, variant = (given, pointer(labels)), Variant(self.acc_t)
        for_each_row(hash_ids_kernel, variant, (self.rows, 1), arguments, (ids, weights), (labels,))

    def local_stats(self) -> Tensor:
        shard = self._shard
        self._shard = shard._replace(labels=broadcast_rows(None))  # So ignored rows are read too.
        message, self._shard = super().local_stats(), shard
        variant, shape = self._ids_variant, self._ids_shape
        terms = self.device.empty((*shape, 2), self.acc_t)
        arguments = shard, self._params, self._given, self._gathered(message), pointer(terms)
        reads = message, *self.inputs
        for_each_row(gather_ids_kernel, variant, shape, arguments, reads, (terms,))
        reads = terms, *self.inputs[1:]
        for_each_row(sum_ids_kernel, variant, (self.rows, 1), arguments, reads, (message,))
        return message

    def merge_ranks(self, messages: Tensor, loss: Tensor, coeffs: Tensor) -> None:
        self._merge(merge_soft_labels_kernel, messages, loss, coeffs, self._given)

    def backward(self, coeffs: Tensor, gradient: Gradient) -> None:
        shard, given, variant, shape = self._shard, self._given, self._ids_variant, self._ids_shape
        args, _, reads = self._grad_args(gradient)
        at_ids = self.device.empty(shape, self.acc_t)
        finding = shard, self._params, given, pointer(coeffs), args, pointer(at_ids)
        reads += coeffs, *self.inputs
        for_each_row(id_grads_kernel, variant, shape, finding, reads, (at_ids,))
        super().backward(coeffs, gradient)
        writing = shard, given, pointer(at_ids), args.grad
        reads = [at_ids, self.inputs[1]]
        for_each_row(scatter_ids_kernel, variant, shape, writing, reads, (gradient.out,))
