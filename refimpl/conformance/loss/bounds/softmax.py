"""The errors of a softmax, and of a mean that is taken with it. Every loss's bounds start here."""

import enum
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from refimpl import dtypes
from refimpl.conformance.loss.problem import Problem
from refimpl.conformance.loss.steps import row_sum
from refimpl.conformance.rounding import half_ulp, summation_error
from refimpl.dtypes import Array

#: Up to this size, a row's maximum may take part in a rounded sum, as it does in ``x - logsumexp``.
ORDINARY_LOGIT = 128.0
#: Beyond this many nats a probability is 0 even in float64. Clipping there avoids 0 * inf.
_UNDERFLOW = 1e3


class Allowance(enum.IntEnum):
    """What a bound forgives. Each level includes those before it."""

    #: Arithmetic in float32 (float64 for float64 logits), summed in any order, rounded once.
    ROUNDING = 0
    #: Also the digits that a huge maximum takes with it when it is not subtracted first.
    OFFSET = 1
    # The rest are for 16-bit logits. Each lets more values be rounded to that type.
    #: The loss, the upstream gradient, and the gradient before it is scaled.
    RESULT = 2
    #: The exponentials, their sum, and the probabilities.
    SOFTMAX = 3
    #: The logits less their maximum, and the log-probabilities.
    LOG_SOFTMAX = 4
    #: The log-sum-exp and the mean logit, whose difference is an entropy or a divergence.
    MEAN_LOGIT = 5
    #: The logits after the scale and the soft cap.
    LOGITS = 6


class Softmax:
    """The exact quantities that the bounds are made of. All are magnitudes, but for the logits.

    ``moved`` is the error that the logits have already, if the candidate had to compute them.
    """

    def __init__(self, problem: Problem, logits: Array, moved: Array | None = None) -> None:
        self.problem, self.dtype = problem, problem.dtype
        acc_t, out = np.finfo(dtypes.compute_dtype(self.dtype)), ml_dtypes.finfo(self.dtype)
        # In float64 the reference rounds as much as the candidate does.
        self.u = float(acc_t.eps) / (1 if acc_t.bits == 64 else 2)
        self.tiny = float(acc_t.tiny)
        self.v, self.underflow = float(out.eps) / 2, float(out.smallest_subnormal)
        #: The roundings of a sum of exponentials: the terms, each shard's sum, and the all-reduce.
        self.roundings = 2 + math.ceil(math.log2(len(problem.widths)))

        scale, cap = problem.option("logit_scale"), problem.option("softcap")
        z = scale * logits[:, : problem.classes].astype(np.float64)
        z[~problem.kept] = 0
        self.moved = None if moved is None else abs(scale) * moved
        self.dz_dx: Array | float = 1 / np.cosh(z / cap) ** 2 if cap else 1.0
        self.z = z = cap * np.tanh(z / cap) if cap else z

        self.row_max = z.max(axis=1, keepdims=True)
        #: Whether the computed probabilities may not sum to exactly 1.
        self.has_residue = True
        terms = np.exp(z - self.row_max)
        sum_exp = row_sum(terms)
        self.p = terms / sum_exp
        self.log_sum = np.log(sum_exp)
        self.lse = np.abs(self.row_max) + self.log_sum
        #: -log p, kept finite so that a masked class with no weight adds nothing.
        self.neg_log_p = np.minimum(self.row_max - z + self.log_sum, 1e300)
        self.sum_error = summation_error(terms, self.u)

    def offset(self, allowance: Allowance) -> Array:
        """Return how much of each row's maximum may take part in a rounded sum."""
        size = np.abs(self.row_max)
        return np.asarray(size if allowance else np.minimum(size, ORDINARY_LOGIT))

    def is_max(self, allowance: Allowance) -> Array:
        """Tell where autograd through the maximum may leave the residue of sum(p) - 1."""
        doubt = 10 * self.v * np.abs(self.row_max) * (allowance >= Allowance.LOGITS)
        if self.moved is not None:
            doubt = doubt + self.moved + self.moved.max(axis=1, keepdims=True)
        return np.asarray((self.z >= self.row_max - doubt) & self.has_residue)

    def unit(self, allowance: Allowance) -> float:
        """Return the relative error of the few operations that follow the softmax."""
        return 8 * self.u + 4 * self.v * (allowance >= Allowance.SOFTMAX)

    def wide_errors(self, allowance: Allowance) -> tuple[Array, Array]:
        """Return the errors of each log p and of log s that float32 makes."""
        exponent = 4 * self.u * (1 + self.offset(allowance) + self.neg_log_p)
        exponent += 8 * self.u * (self.problem.option("softcap") or 0)
        log_sum = row_sum(self.p * np.minimum(exponent, _UNDERFLOW)) + self.sum_error
        if self.moved is not None:
            exponent, log_sum = exponent + self.moved, log_sum + self._log_mean_exp(self.moved)
        return exponent + log_sum, log_sum

    def narrow_errors(self, allowance: Allowance) -> tuple[Array, Array]:
        """Return what 16-bit values add: to each log p by itself, and to log s."""
        dtype, log_p = self.dtype, np.zeros_like(self.lse)
        if allowance < Allowance.SOFTMAX:
            return log_p, log_p
        log_sum = self.roundings * self.v + half_ulp(self.log_sum, dtype)
        log_sum += row_sum(np.minimum(self.p, self.underflow / 2 * self.p.max(1)[:, None]))
        if allowance >= Allowance.LOG_SOFTMAX:
            log_p = half_ulp(self.neg_log_p - self.log_sum, dtype)
            if allowance >= Allowance.LOGITS:
                log_p = 2 * log_p + 5 * self.v * np.minimum(np.abs(self.z), 1e300)
            log_sum += self._log_mean_exp(2 * log_p)
            log_p = log_p + half_ulp(self.neg_log_p, dtype)
        return log_p, log_sum

    def errors(self, allowance: Allowance) -> "SoftmaxErrors":
        """Return the errors of both kinds together."""
        log_p, log_sum = self.wide_errors(allowance)
        own, of_sum = self.narrow_errors(allowance)
        log_p, log_sum = log_p + own + of_sum, log_sum + of_sum
        if allowance >= Allowance.LOGITS:  # Here p may rise from an underflow.
            p = np.exp(np.minimum(log_p - self.neg_log_p, 50)) - self.p
        else:
            p = self.p * np.expm1(np.minimum(log_p, 50))
        return SoftmaxErrors(log_p, log_sum, p)

    def _log_mean_exp(self, values: Array) -> Array:
        worst = values - self.neg_log_p
        peak = worst.max(axis=1, keepdims=True)
        return np.asarray(peak + np.log(row_sum(np.exp(worst - peak))))


class SoftmaxErrors(NamedTuple):
    """The absolute errors of each log p, of log s, and of each p."""

    log_p: Array
    log_sum: Array
    p: Array


class Mean:
    """A mean under a softmax, ``sum(p * f)``, where f is a signed sum of log-probabilities.

    The entropy has f = -log p, and a divergence f = log p - log q. ``sources`` are the softmaxes
    that f is made from, the first of which gives p.
    """

    def __init__(self, f: Array, *sources: Softmax) -> None:
        self.sources, self.softmax = sources, sources[0]
        p = self.softmax.p
        self.f = np.where(p > 0, f, 0)
        self.value = row_sum(p * self.f)
        #: The size of f before its parts cancel, and the mean of that.
        self.parts = np.where(p > 0, sum(one.neg_log_p for one in sources), 0)
        self.magnitude = row_sum(p * self.parts)
        self._sum_error = summation_error(p * self.parts, self.softmax.u)

    def errors(self, allowance: Allowance) -> tuple[Array, Array]:
        """Return the errors of the mean, and of its gradient in z, which is ``p * (f - mean)``."""
        r, unit = self.softmax, self.softmax.unit(allowance)
        each = [one.errors(allowance) for one in self.sources]
        of_f = np.where(r.p > 0, sum(one.log_p for one in each), 0)
        least = r.underflow if allowance >= Allowance.SOFTMAX else r.tiny
        lost = np.minimum(r.p, max(least, r.tiny))
        of_p = each[0].p + lost

        # Code may take the mean of the logits, and subtract it from the log-sum-exp. Then the
        # error of sum(p) = 1 is multiplied by the logits' offset.
        of_total = r.wide_errors(allowance)[1] + r.sum_error + 8 * r.u
        if allowance >= Allowance.MEAN_LOGIT:
            of_total = of_total + (r.roundings + 3) * r.v
        cancelled = of_total * sum(one.offset(allowance) + one.log_sum for one in self.sources)
        mean = row_sum(of_p * np.abs(self.f) + (r.p + of_p) * of_f) + cancelled
        mean += (unit + self._sum_error) * self.magnitude + least

        grad = of_p * (np.abs(self.f - self.value) + 2) + lost * (self.parts + self.magnitude)
        grad += (r.p + of_p) * (of_f + mean + cancelled + unit * (self.parts + self.magnitude + 2))
        if allowance >= Allowance.MEAN_LOGIT:  # Autograd finds p again, from the log-sum-exp.
            grad += r.p * np.expm1(np.minimum(half_ulp(r.lse, r.dtype), 50))
        return mean, grad + r.is_max(allowance) * row_sum(grad) + 4 * least

    def lean(self, is_narrow: bool) -> Array:
        """Return how far 16-bit values may move the mean in one direction, relatively.

        Their errors have terms of second order. And a difference of 16-bit numbers lies on their
        grid, on which a small one is lost.
        """
        r = self.softmax
        second_order = row_sum(r.p * np.square(r.v * (2 + self.parts))) / np.abs(self.value)
        grid = r.v * (self.magnitude + sum(one.lse for one in self.sources))
        return np.where(is_narrow & (np.abs(self.value) < 8 * grid), np.inf, second_order)
