"""Holding a loss and its gradient to ``spec``, element by element. NaN never passes for a number.

With u the unit roundoff of the arithmetic, k = log2 V and d a logit's distance from its row's
maximum, a probability may be off by 4u(k + d) of itself. The rest follows from the formulas.
"""

import ml_dtypes
import numpy as np

from refimpl import dtypes, spec


def assert_within(actual, expected, bound, what):
    actual = np.asarray(actual).astype(np.float64)
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    with np.errstate(invalid="ignore"):
        close = np.abs(actual - expected) <= bound
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    wrong = ~np.where(np.isfinite(expected), close | same, same)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0])
        allowed = np.broadcast_to(bound, expected.shape)[at]
        raise AssertionError(
            f"{what}{list(map(int, at))} is {actual[at]!r}, not {expected[at]!r} within "
            f"{allowed:.3g}; {wrong.sum()} of {wrong.size} are wrong"
        )


def assert_loss_and_grad(loss, grad, logits, labels, upstream=None, **options):
    """Check against ``spec``. ``logits`` and ``grad`` are whole; ``grad`` may be ``None``."""
    want_loss, want_grad = spec.cross_entropy(logits, labels, upstream, **options)
    with np.errstate(all="ignore"):
        loss_bound, grad_bound = _bounds(logits, labels, upstream, options)
    assert loss.dtype == dtypes.compute_dtype(logits.dtype)
    assert_within(loss, want_loss, loss_bound.reshape(want_loss.shape), "loss")
    if grad is not None:
        assert grad.dtype == logits.dtype
        out = ml_dtypes.finfo(logits.dtype)
        grad_bound = grad_bound.reshape(want_grad.shape)
        rounding = float(out.eps) / 2 * np.abs(want_grad) + float(out.smallest_subnormal) / 2
        bound = np.where(grad_bound == 0, 0, grad_bound + rounding)
        assert_within(grad, want_grad, bound, "grad")


def _bounds(logits, labels, upstream, options):
    real = np.finfo(dtypes.compute_dtype(logits.dtype))
    # In float64 the specification rounds as much as the kernels do.
    u = float(real.eps) / 2 * (2 if real.bits == 64 else 1)
    y = np.asarray(labels).reshape(-1)
    classes = options.get("vocab_size") or logits.shape[-1]
    kept = y != options.get("ignore_index", -100)
    scale, cap = options.get("logit_scale", 1.0), options.get("softcap")
    z = scale * logits.astype(np.float64).reshape(len(y), logits.shape[-1])[:, :classes]
    z = np.where(kept[:, None], z, 0)
    # A soft cap rounds z itself, before the maximum can be subtracted.
    z = z if cap is None else cap * np.tanh(z / cap)
    rounded = 0 if cap is None else 2 * np.abs(z).max(axis=1, keepdims=True)
    top = z.max(axis=1, keepdims=True)
    total = np.exp(z - top).sum(axis=1, keepdims=True)
    p, logsumexp = np.exp(z - top) / total, np.abs(top) + np.log(total)
    d = np.nan_to_num(top - z, posinf=0)
    k = np.log2(max(classes, 2)) + rounded

    weight = options.get("class_weight")
    weight = np.ones(classes) if weight is None else np.asarray(weight, np.float64)[:classes]
    alpha, z_loss = options.get("label_smoothing", 0.0), options.get("z_loss", 0.0)
    q = weight * ((np.arange(classes) == y[:, None]) + alpha / max(classes - 1, 1))
    mass = q.sum(axis=1, keepdims=True) + 2 * z_loss * (logsumexp + 1)
    row_loss = (q * d).sum(axis=1, keepdims=True) + z_loss * logsumexp**2
    loss = np.where(kept, 4 * u * (mass * k + (2 if alpha or z_loss else 1) * row_loss)[:, 0], 0)
    grad = abs(scale) * (4 * u * (mass * p * (k + d) + (1 + (cap is not None)) * q))
    grad += abs(scale) * mass * float(real.tiny)

    if options.get("reduction", "none") != "none":
        loss = np.asarray(2 * loss.sum())
    if options.get("reduction") == "mean" and (total_weight := weight[y[kept]].sum()):
        loss, grad = loss / total_weight, 2 * grad / total_weight
    g = 1 if upstream is None else np.abs(np.asarray(upstream).astype(np.float64)).reshape(-1, 1)
    padded = np.zeros((len(y), logits.shape[-1]))
    padded[:, :classes] = grad * g * kept[:, None]
    return loss, padded
