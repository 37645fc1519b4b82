"""Online softmax, and the loss and gradient of one row. The GPU and the CPU share all of it.

Any set of columns has a few statistics, and :func:`merge` combines those of two sets. It is
associative, so it joins threads, warps, blocks and ranks alike.

Statistics are kept on a *value* v of each logit x, such that z = slope * v with slope > 0. Without
a soft cap v is x itself. The maximum is thus subtracted before anything is scaled or rounded, and
a large common offset costs no precision.

The label's column stays out of the statistics until the end. In one sum with it, the small
probabilities of a confident row would round away, and they are all of its loss.

For the plain loss, read each upper-case flag but ``SKIP_LABEL`` as false.
"""

import math
from typing import NamedTuple

from refimpl.device.faults import BAD_LABEL
from refimpl.jit.intrinsics import Vector, exp2, fmax, item, log1p, replace, select, tanh
from refimpl.jit.template import LOWEST, Pointer, acc_t, device_function, scalar_t
from refimpl.kernels.cross_entropy.log_ratio import excess, excess_over_x, is_near, log_ratio
from refimpl.kernels.cross_entropy.options import (
    DENSE,
    ENTROPY,
    FLIPPED,
    KL,
    OTHER_ALIKE,
    REVERSE,
    SMOOTHING,
    SOFT,
    SOFTCAP,
    WEIGHTED,
    Z_LOSS,
    LossParams,
    other_t,
)
from refimpl.kernels.rows import LabelRows, Rows, col_stride, report_fault, row_pointer

#: Distances between logits are summed at this scale. Masks of the type's lowest value would
#: overflow otherwise. It is a power of two, so it changes no bit of a result.
DISTANCE_SCALE = 2.0**-32


class SoftmaxStats(NamedTuple):
    """The statistics of a set of columns: a maximum, and sums that are taken against it.

    Shuffles, shared memory and the ranks' messages all take their widths from these fields.
    """

    #: The largest v.
    row_max: acc_t
    #: The sum of exp(slope * (v - row_max)).
    sum_exp: acc_t
    #: The sum of w * distance(row_max, v), for label smoothing. No term is negative: none cancels.
    smoothing_sum: acc_t
    #: The sum of the class weights w, for label smoothing.
    weight_sum: acc_t
    #: The same two for soft labels, where w includes the column's target.
    target_sum: acc_t
    target_mass: acc_t
    #: M of ``log_ratio.py``, for entropy and KL.
    log_ratio_sum: acc_t
    #: Minus a global column at or just before the first that has ``row_max``.
    argmax: acc_t
    #: For KL: the Bregman sum, and the second distribution's sum and maximum.
    bregman_sum: acc_t
    other_sum_exp: acc_t
    other_max: acc_t


#: The most of them that a variant uses.
MAX_USED = 6
ROW_MAX, SUM_EXP, SMOOTHING_SUM, WEIGHT_SUM, TARGET_SUM, TARGET_MASS = range(6)
LOG_RATIO_SUM, ARGMAX, BREGMAN_SUM, OTHER_SUM_EXP, OTHER_MAX = range(6, 11)


class GradCoeffs(NamedTuple):
    """What is saved of a row for the backward pass, in place of its softmax.

    Except at the label, a column's gradient is the soft cap's derivative times
    ``per_exp * exp(slope * (v - row_max)) - per_weight * w``.
    """

    row_max: acc_t
    per_exp: acc_t
    per_weight: acc_t
    at_label: acc_t
    #: From here on, only soft labels, entropy and KL save them. See :func:`grad_at`.
    per_log: acc_t
    per_other: acc_t
    other_max: acc_t
    #: What to take from a column's ``log_ratio``.
    shift: acc_t
    sum_exp: acc_t
    target_logit: acc_t


NUM_COEFFS, ALL_COEFFS = GradCoeffs._fields.index("per_log"), len(GradCoeffs._fields)
PER_EXP, PER_WEIGHT, AT_LABEL, PER_LOG, PER_OTHER = range(1, 6)
SAVED_SUM_EXP = GradCoeffs._fields.index("sum_exp")


class LogitsShard(NamedTuple):
    """This rank's ``logits[rows, width]``, and ``labels[rows]``."""

    logits: Rows[scalar_t]
    labels: LabelRows
    rows: int
    width: int
    #: The columns before the padding.
    valid_cols: int
    vocab_start: int
    #: Dense soft labels, or the teacher's logits.
    other: Rows[other_t]


class ForwardOutputs(NamedTuple):
    """``loss[rows]`` and ``coeffs[rows, num_coeffs()]``, and where a fault is reported."""

    loss: Pointer[acc_t]
    coeffs: Pointer[acc_t]
    fault: Pointer[int]


class GradArgs(NamedTuple):
    """``grad[rows, width]``, and what multiplies it. A null pointer stands for ones."""

    grad: Rows[scalar_t]
    upstream: Rows[acc_t]
    mean_factor: Pointer[acc_t]
    #: For ``token_stats``. Here a null pointer stands for zeros.
    entropy_upstream: Rows[acc_t]
    logsumexp_upstream: Rows[acc_t]


# Online softmax


@device_function
def used_fields() -> tuple[int, ...]:
    """List the statistics that this variant uses, the maxima first. The others are never moved."""
    if KL:
        return ROW_MAX, OTHER_MAX, SUM_EXP, LOG_RATIO_SUM, BREGMAN_SUM, OTHER_SUM_EXP
    if ENTROPY:
        return ROW_MAX, SUM_EXP, LOG_RATIO_SUM, ARGMAX
    if SOFT:
        if SMOOTHING:
            return ROW_MAX, SUM_EXP, SMOOTHING_SUM, WEIGHT_SUM, TARGET_SUM, TARGET_MASS
        return ROW_MAX, SUM_EXP, TARGET_SUM, TARGET_MASS
    if SMOOTHING:
        return ROW_MAX, SUM_EXP, SMOOTHING_SUM, WEIGHT_SUM
    return ROW_MAX, SUM_EXP


@device_function
def empty_stats() -> SoftmaxStats:
    """Return the merge's identity. With -inf for its maximum, two masked shards would give NaN."""
    # Adding to -0.0 changes no number, so the compiler drops such an addition.
    low, zero = acc_t(LOWEST), acc_t(-0.0)
    return SoftmaxStats(low, zero, zero, zero, zero, zero, zero, low, zero, zero, low)


@device_function
def merge(a: SoftmaxStats, b: SoftmaxStats, params: LossParams) -> SoftmaxStats:
    """Return the statistics of two sets together: take the larger maximum, rescale, and add."""
    row_max, other_max = fmax(a.row_max, b.row_max), fmax(a.other_max, b.other_max)
    return add(rescale(a, row_max, other_max, params), rescale(b, row_max, other_max, params))


@device_function
def rescale(
    stats: SoftmaxStats, row_max: acc_t, other_max: acc_t, params: LossParams
) -> SoftmaxStats:
    """Take the sums against maxima that are at least their own."""
    e = exp_below(stats.row_max, row_max, params)
    new = replace(replace(stats, ROW_MAX, row_max), SUM_EXP, e * stats.sum_exp)
    if SMOOTHING or SOFT:
        rise = distance(row_max, stats.row_max)
    if SMOOTHING:
        new = replace(new, SMOOTHING_SUM, stats.smoothing_sum + weigh(stats.weight_sum, rise))
    if SOFT:
        new = replace(new, TARGET_SUM, stats.target_sum + weigh(stats.target_mass, rise))
    if ENTROPY or KL:
        x = log_ratio(stats.row_max, stats.other_max, row_max, other_max, params)
        new = replace(new, LOG_RATIO_SUM, weigh(e, stats.log_ratio_sum + weigh(stats.sum_exp, x)))
    if ENTROPY and row_max != stats.row_max:
        new = replace(new, ARGMAX, LOWEST)
    if KL:
        f = exp_below(stats.other_max, other_max, params)
        new = replace(replace(new, OTHER_MAX, other_max), OTHER_SUM_EXP, f * stats.other_sum_exp)
        bregman = new.other_sum_exp - new.sum_exp - new.log_ratio_sum
        if is_near(x):  # The same, with the parts that would cancel taken out.
            moved = (x + excess(x)) * stats.log_ratio_sum + excess(x) * stats.sum_exp
            bregman = f * stats.bregman_sum + e * moved
        new = replace(new, BREGMAN_SUM, bregman)
    return new


@device_function
def add(a: SoftmaxStats, b: SoftmaxStats) -> SoftmaxStats:
    """Merge statistics that are taken against the same maxima."""
    return SoftmaxStats(
        a.row_max,
        a.sum_exp + b.sum_exp,
        a.smoothing_sum + b.smoothing_sum,
        a.weight_sum + b.weight_sum,
        a.target_sum + b.target_sum,
        a.target_mass + b.target_mass,
        a.log_ratio_sum + b.log_ratio_sum,
        fmax(a.argmax, b.argmax),
        a.bregman_sum + b.bregman_sum,
        a.other_sum_exp + b.other_sum_exp,
        a.other_max,
    )


@device_function
def online_update(
    stats: SoftmaxStats, values: Vector, others: Vector, col: int, params: LossParams
) -> SoftmaxStats:
    """Merge in the values of neighbouring columns, from global column ``col``, with one rescale."""
    top, other_max = values[0], stats.other_max
    for i in range(len(values)):
        top, other_max = fmax(top, item(values, i)), fmax(other_max, item(others, i))
    stats = rescale(stats, fmax(stats.row_max, top), other_max, params)

    # Summing the few new terms first keeps the long chain of additions short.
    sums = empty_stats()
    for i in range(len(values)):
        v, u = item(values, i), item(others, i)
        sums = add(sums, column_terms(stats.row_max, other_max, v, u, col + i, params))
    return add(stats, replace(sums, ARGMAX, acc_t(-col) if top == stats.row_max else LOWEST))


@device_function
def column_terms(
    row_max: acc_t, other_max: acc_t, v: acc_t, u: acc_t, col: int, params: LossParams
) -> SoftmaxStats:
    """Return what one global column adds to each sum, against maxima of at least its values."""
    if SMOOTHING or DENSE:  # They need the distance anyway.
        below, w = distance(row_max, v), class_weight(col, params)
        e = exp2(below * (params.slope_log2e * acc_t(-1 / DISTANCE_SCALE)))
    else:
        e = exp_below(v, row_max, params)
    terms = replace(empty_stats(), SUM_EXP, e)
    if SMOOTHING:
        terms = replace(terms, SMOOTHING_SUM, weigh(w, below) if WEIGHTED else below)
        terms = replace(terms, WEIGHT_SUM, w)
    if DENSE:
        w *= u if u >= acc_t(0) else acc_t(math.nan)  # The row's total then shows a bad target.
        terms = replace(replace(terms, TARGET_SUM, weigh(w, below)), TARGET_MASS, w)
    if ENTROPY:
        terms = replace(terms, LOG_RATIO_SUM, e * log_ratio(v, u, row_max, other_max, params))
    if KL:
        x, f = log_ratio(v, u, row_max, other_max, params), exp_below(u, other_max, params)
        terms = replace(replace(terms, LOG_RATIO_SUM, weigh(e, x)), OTHER_SUM_EXP, f)
        near, far = weigh(e, x) * excess_over_x(x), f - e - weigh(e, x)
        terms = replace(terms, BREGMAN_SUM, select(is_near(x), near, far))
    return terms


# Single columns


@device_function
def exp_below(v: acc_t, row_max: acc_t, params: LossParams) -> acc_t:
    """Return ``exp(slope * (v - row_max))``."""
    return exp2((v - row_max) * params.slope_log2e)


@device_function
def distance(high: acc_t, low: acc_t) -> acc_t:
    """Return ``(high - low) * DISTANCE_SCALE``, which cannot overflow. It is one instruction."""
    return high * acc_t(DISTANCE_SCALE) - low * acc_t(DISTANCE_SCALE)


@device_function
def value_of(x: acc_t, params: LossParams) -> acc_t:
    """Return a logit's value v."""
    if SOFTCAP:
        return tanh(x * params.inner)
    return x * params.inner if FLIPPED else x


@device_function
def values_of(x: acc_t, y: acc_t, params: LossParams) -> tuple[acc_t, acc_t]:
    """Return (v, u) from a logit and the second tensor's element. KL is that of v from u."""
    if not KL:
        return value_of(x, params), y
    student, teacher = value_of(x, params), value_of(y, params)
    return (student, teacher) if REVERSE else (teacher, student)


@device_function
def load_other(other: Pointer[other_t], stride: int, col: int) -> acc_t:
    """Return a column of the second tensor, if there is one."""
    return acc_t(other[col if OTHER_ALIKE else col * stride]) if DENSE or KL else acc_t(0)


@device_function
def softcap_grad(v: acc_t) -> acc_t:
    """Return dz/dx without ``logit_scale``."""
    return (acc_t(1) - v) * (acc_t(1) + v) if SOFTCAP else acc_t(1)


@device_function
def class_weight(col: int, params: LossParams) -> acc_t:
    """Return the weight of a global column. Too short a table is reported elsewhere."""
    return params.class_weight[min(col, params.weight_count - 1)] if WEIGHTED else acc_t(1)


@device_function
def weigh(weight: acc_t, amount: acc_t) -> acc_t:
    """Multiply, with 0 * inf = 0."""
    return weight * amount if weight != acc_t(0) else weight


@device_function
def load_target_logit(shard: LogitsShard, row: int, label: int, params: LossParams) -> acc_t:
    """Return the label's value if this shard has it, else 0. Summed over ranks, it is exact."""
    target_logit = acc_t(0)
    if shard.vocab_start <= label < shard.vocab_start + shard.valid_cols:
        offset = (label - shard.vocab_start) * col_stride(shard.logits)
        target_logit = value_of(row_pointer(shard.logits, row)[offset], params)
    return target_logit


@device_function
def grad_of(x: acc_t, y: acc_t, col: int, coeffs: GradCoeffs, params: LossParams) -> acc_t:
    """Return the gradient at a global column that is not the label's."""
    v, u = values_of(x, y, params)
    return grad_at(v, u, col, coeffs, params)


@device_function
def grad_at(v: acc_t, u: acc_t, col: int, coeffs: GradCoeffs, params: LossParams) -> acc_t:
    """Return :func:`grad_of` from the column's values."""
    e = exp_below(v, coeffs.row_max, params)
    grad = coeffs.per_exp * e
    if SMOOTHING:
        grad -= coeffs.per_weight * class_weight(col, params)
    if DENSE:
        grad -= coeffs.per_other * u * class_weight(col, params)
    if ENTROPY or KL:
        x = log_ratio(v, u, coeffs.row_max, coeffs.other_max, params) - coeffs.shift
    if ENTROPY:
        grad += coeffs.per_log * (e * x)  # This x is finite, so a masked column gets 0.
    elif REVERSE:
        grad += weigh(e, coeffs.per_log * x)
    elif KL:  # The student's probability less the teacher's, where x is the log of their ratio.
        student = coeffs.per_other * exp_below(u, coeffs.other_max, params)
        return select(is_near(x), grad * (x + excess(x)), student - grad) * softcap_grad(u)
    return grad * softcap_grad(v)


# Whole rows


@device_function
def loss_and_coeffs(
    stats: SoftmaxStats, target_logit: acc_t, label: int, classes: int, params: LossParams
) -> tuple[acc_t, GradCoeffs]:
    """Turn the statistics of a whole row into its loss, and what its gradient needs."""
    if not 0 <= label < classes:
        return constant_row(math.nan)
    others, label_exp, log_sum_exp = add_label(stats, target_logit, params)
    row_max, inv_sum_exp = others.row_max, acc_t(1) / (others.sum_exp + label_exp)

    # 1. The target distribution has `on` on the label. Each other class has `off`, `rest` in all.
    on, off, rest = class_weight(label, params), acc_t(0), acc_t(0)
    if SMOOTHING:
        off = params.label_smoothing / acc_t(max(classes - params.others, 1))
        on *= acc_t(1) - params.label_smoothing + (acc_t(0) if params.others else off)
        rest = off * others.weight_sum

    # 2. -log p = log(sum_exp) + slope * (row_max - v), weighted by that distribution.
    below = weigh(on, distance(row_max, target_logit))
    if SMOOTHING:
        below += off * others.smoothing_sum
    loss = (on + rest) * log_sum_exp + params.slope * below * acc_t(1 / DISTANCE_SCALE)

    # 3. The z-loss pulls on every column in proportion to its probability, as the target does.
    if Z_LOSS:
        z_loss, pull = z_loss_and_pull(row_max, log_sum_exp, params)
        loss, rest = loss + z_loss, rest + pull

    # 4. The gradient in z is (on + rest) * p - target. At the label, 1 - p is the others' share.
    at_label = (rest * label_exp - on * others.sum_exp) * inv_sum_exp * softcap_grad(target_logit)
    coeffs = plain_coeffs(row_max, (on + rest) * inv_sum_exp, off, at_label)
    return loss, scale(coeffs, params.logit_scale)


@device_function
def add_label(
    stats: SoftmaxStats, target_logit: acc_t, params: LossParams
) -> tuple[SoftmaxStats, acc_t, acc_t]:
    """Return the statistics against the whole row's maximum, the label's exp, and log(sum_exp)."""
    others = rescale(stats, fmax(stats.row_max, target_logit), stats.other_max, params)
    label_exp = exp_below(target_logit, others.row_max, params)
    return others, label_exp, log1p(others.sum_exp + (label_exp - acc_t(1)))


@device_function
def z_loss_and_pull(row_max: acc_t, log_sum_exp: acc_t, params: LossParams) -> tuple[acc_t, acc_t]:
    """Return the z-loss, and its derivative in the log-sum-exp."""
    logsumexp = params.slope * row_max + log_sum_exp
    return params.z_loss * logsumexp * logsumexp, acc_t(2) * params.z_loss * logsumexp


@device_function
def plain_coeffs(row_max: acc_t, per_exp: acc_t, per_weight: acc_t, at_label: acc_t) -> GradCoeffs:
    zero = acc_t(0)
    return GradCoeffs(row_max, per_exp, per_weight, at_label, zero, zero, zero, zero, zero, zero)


@device_function
def constant_row(value: float) -> tuple[acc_t, GradCoeffs]:
    """Give a row a loss and gradient of 0 if it is ignored, or of NaN if it has a fault."""
    return acc_t(value), plain_coeffs(acc_t(0), acc_t(value), acc_t(value), acc_t(value))


@device_function
def scale(coeffs: GradCoeffs, by: acc_t) -> GradCoeffs:
    """Multiply a row's gradient."""
    for field in range(PER_EXP, PER_OTHER + 1):
        coeffs = replace(coeffs, field, by * coeffs[field])
    return coeffs


@device_function
def apply_upstream(coeffs: GradCoeffs, args: GradArgs, row: int, params: LossParams) -> GradCoeffs:
    """Multiply a row's gradient by its upstream gradient."""
    scaled = scale(coeffs, load_upstream(args, row))
    if not ENTROPY:
        return scaled
    # `token_stats` has two more results, and has saved logit_scale / sum_exp as `per_log`.
    more = replace(coeffs, PER_EXP, coeffs.per_log * load_or_zero(args.logsumexp_upstream, row))
    more = replace(more, PER_LOG, coeffs.per_log * load_or_zero(args.entropy_upstream, row))
    at_label = scaled.at_label + grad_at(coeffs.target_logit, acc_t(0), 0, more, params)
    return replace(replace(more, PER_EXP, scaled.per_exp + more.per_exp), AT_LABEL, at_label)


@device_function
def load_upstream(args: GradArgs, row: int) -> acc_t:
    """Return what multiplies a row's gradient."""
    upstream = row_pointer(args.upstream, row)[0] if args.upstream.data else acc_t(1)
    return upstream * args.mean_factor[0] if args.mean_factor else upstream


@device_function
def load_or_zero(rows: Rows[acc_t], row: int) -> acc_t:
    return row_pointer(rows, row)[0] if rows.data else acc_t(0)


@device_function
def check_label(
    row: int, label: int, classes: int, params: LossParams, fault: Pointer[int]
) -> None:
    """Report a label outside the vocabulary."""
    if not 0 <= label < classes:
        report_fault(fault, BAD_LABEL, params.first_row + row, label, classes, 0)


@device_function
def num_coeffs() -> int:
    """Return how many of a row's coefficients this variant saves."""
    return ALL_COEFFS if SOFT or ENTROPY or KL else NUM_COEFFS


@device_function
def save_row(out: ForwardOutputs, row: int, loss: acc_t, coeffs: GradCoeffs) -> None:
    """Store what the forward pass found."""
    out.loss[row] = loss
    for field in range(num_coeffs()):
        out.coeffs[num_coeffs() * row + field] = coeffs[field]


@device_function
def load_coeffs(saved: Pointer[acc_t], row: int) -> GradCoeffs:
    """Load what :func:`save_row` stored."""
    _, coeffs = constant_row(0.0)
    for field in range(num_coeffs()):
        coeffs = replace(coeffs, field, saved[num_coeffs() * row + field])
    return coeffs


@device_function
def find_argmax(
    stats: SoftmaxStats, shard: LogitsShard, row: int, params: LossParams
) -> SoftmaxStats:
    """Go on from ``stats.argmax`` to the very column. This spares the loops a test at each one."""
    if not ENTROPY or stats.argmax == acc_t(LOWEST):
        return stats
    logits, stride = row_pointer(shard.logits, row), col_stride(shard.logits)
    for col in range(int(-stats.argmax) - shard.vocab_start, shard.valid_cols):
        if value_of(logits[col * stride], params) == stats.row_max:
            return replace(stats, ARGMAX, acc_t(-(shard.vocab_start + col)))
    return replace(stats, ARGMAX, LOWEST)
