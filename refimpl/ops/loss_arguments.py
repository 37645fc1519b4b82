"""From the arguments of a loss to kernels that are ready to launch."""

import functools
from typing import Any

from refimpl.device import DeviceContext, Tensor
from refimpl.errors import InvalidArgumentError
from refimpl.kernels.copy import contiguous
from refimpl.kernels.cross_entropy.dispatch import PLAIN, ShardKernels
from refimpl.kernels.cross_entropy.kl_divergence import KlKernels
from refimpl.kernels.cross_entropy.margin import MarginKernels
from refimpl.kernels.cross_entropy.options import LossOptions, Objective
from refimpl.kernels.cross_entropy.soft_labels import DenseLabelKernels, WeightedIdKernels
from refimpl.kernels.cross_entropy.token_stats import MAX_CLASSES, TokenStatsKernels
from refimpl.ops import checks


def prepare(
    logits: Tensor,
    target: Tensor,
    class_weight: Any,
    options: LossOptions,
    rank: int = 0,
    ranks: int = 1,
    device: DeviceContext | None = None,
    objective: Objective = PLAIN,
    label_weight: Any = None,
) -> ShardKernels:
    """Check what one rank can check alone. The rest is checked on the device, after the gather.

    ``target`` is the labels, in any of their forms, or the teacher's logits.
    """
    options, objective = check_settings(options, objective)
    kind = objective.kind
    if kind in ("kl", "reverse"):
        checks.logits_and_other(logits, "teacher_logits", target, device)
    elif label_weight is not None:
        label_weight = checks.weighted_ids(logits, target, "label_weight", label_weight, device)
        objective = objective._replace(kind="ids")
    elif kind == "labels" and isinstance(target, Tensor) and target.dtype.kind != "i":
        checks.probabilities(logits, target, device)
        objective = objective._replace(kind="dense")
    else:
        checks.logits_and_labels(logits, target, device)

    if ranks == 1 and (options.vocab_start or options.vocab_size):
        _check_whole(logits, options)
    if class_weight is not None:
        class_weight = _check_class_weight(class_weight, logits, options, ranks)
    if kind == "stats":
        _check_argmax_fits(logits, options, rank)
    elif objective.kind in ("ids", "dense"):
        _check_soft_options(options, dense=objective.kind == "dense")
    return kernels_for(logits, target, label_weight, class_weight, options, rank, ranks, objective)


def kernels_for(
    logits: Tensor,
    target: Tensor,
    label_weight: Any,
    class_weight: Tensor | None,
    options: LossOptions,
    rank: int,
    ranks: int,
    objective: Objective,
) -> ShardKernels:
    """Return the kernels for arguments that have been checked."""
    call = class_weight, options, rank, ranks, objective
    match objective.kind:
        case "labels":
            return ShardKernels(logits, target, *call)
        case "margin":
            return MarginKernels(logits, target, *call)
        case "stats":
            return TokenStatsKernels(logits, target, *call)
        case "ids":
            return WeightedIdKernels(logits, target, label_weight, *call)
        case "dense":
            return DenseLabelKernels(logits, None, *call, target)
        case _:
            return KlKernels(logits, None, *call, target)


def _check_whole(logits: Tensor, options: LossOptions) -> None:
    """Check that a single rank has all of the vocabulary."""
    if options.vocab_start:
        raise InvalidArgumentError(
            f"vocab_start is {options.vocab_start}, but no other rank holds the columns before "
            f"it; pass the group"
        )
    if (options.vocab_size or 0) > logits.shape[-1]:
        raise InvalidArgumentError(
            f"vocab_size is {options.vocab_size}, but the logits have only {logits.shape[-1]} "
            f"columns"
        )


def check_settings(options: LossOptions, objective: Objective) -> tuple[LossOptions, Objective]:
    """Check the arguments that are no tensors."""
    if objective is not PLAIN:
        objective = _check_objective(objective, options)
    try:
        return _check_remembered(*options), objective
    except TypeError:  # Something cannot be hashed, and so is no number either.
        return check_options(*options), objective


def check_options(*values: Any) -> LossOptions:
    """Check the fields of ``LossOptions``, and turn them into plain numbers and strings."""
    given, largest = LossOptions(*values), checks.LARGEST_OPTION
    start, size, softcap = given.vocab_start, given.vocab_size, given.softcap
    scale = checks.number("logit_scale", given.logit_scale, -largest)
    if 0 < abs(scale) < 1 / largest:
        raise InvalidArgumentError(f"logit_scale must be 0 or at least 1e-18 in size, not {scale}")
    return LossOptions(
        None if start is None else checks.whole_number("vocab_start", start, 0),
        None if size is None else checks.whole_number("vocab_size", size, 1),
        checks.whole_number("ignore_index", given.ignore_index),
        checks.number("label_smoothing", given.label_smoothing, 0, 1),
        checks.choice("smoothing", given.smoothing, "uniform", "others"),
        checks.number("z_loss", given.z_loss, 0),
        None if softcap is None else checks.number("softcap", softcap, 1 / largest),
        scale,
        checks.choice("reduction", given.reduction, "none", "sum", "mean"),
    )


# A training loop passes the same options at every step.
_check_remembered = functools.lru_cache(maxsize=256, typed=True)(check_options)


def _check_objective(given: Objective, options: LossOptions) -> Objective:
    if given.kind != "margin":
        return Objective(given.kind, checks.flag("batch_invariant", given.batch_invariant))
    largest = checks.LARGEST_OPTION
    checks.number("scale", options.logit_scale, 1 / largest)
    margins = (checks.number(name, getattr(given, name), -largest) for name in given._fields[2:])
    return Objective(given.kind, False, *margins)


def _check_soft_options(options: LossOptions, dense: bool) -> None:
    if options.smoothing == "others" and options.label_smoothing:
        raise InvalidArgumentError(
            "soft labels have no wrong classes, so smoothing must be 'uniform'"
        )
    if dense and options.ignore_index >= 0:
        raise InvalidArgumentError(
            "dense soft labels have no ids for ignore_index to match; give such rows zeros"
        )


def _check_argmax_fits(logits: Tensor, options: LossOptions, rank: int) -> None:
    width = logits.shape[-1]
    stop = (rank * width if options.vocab_start is None else options.vocab_start) + width
    if min(stop, options.vocab_size or stop) > MAX_CLASSES:
        raise InvalidArgumentError(
            f"token_stats takes up to {MAX_CLASSES:,} classes, but this shard ends at {stop:,}"
        )


def _check_class_weight(given: Any, logits: Tensor, options: LossOptions, ranks: int) -> Tensor:
    classes = options.vocab_size or (logits.shape[-1] if ranks == 1 else None)
    weight = contiguous(checks.floats("class_weight", given, logits))
    # Weights for the padding may follow those of the vocabulary.
    too_long = ranks == 1 and weight.size > logits.shape[-1]
    if weight.ndim != 1 or weight.size < (classes or 1) or too_long:
        raise InvalidArgumentError(
            f"class_weight must have one entry for each class of the whole vocabulary"
            f"{f' of {classes}' if classes else ''}, but has shape {list(weight.shape)}"
        )
    return weight
