"""What the references of all losses share: the reduction, and the gradient's last steps."""

from __future__ import annotations

import abc
import math
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from refimpl.conformance.loss.bounds.softmax import Allowance, Softmax
from refimpl.conformance.loss.problem import Problem
from refimpl.conformance.loss.steps import row_sum
from refimpl.conformance.rounding import half_ulp, summation_error
from refimpl.dtypes import Array


class BatchTotals(NamedTuple):
    """What a reduction needs to know of all rows, when they are judged a chunk at a time."""

    rows: int
    #: What multiplies each row's loss: 1, or for a mean the inverse of the total weight.
    factor: float

    @classmethod
    def of(cls, problem: Problem) -> BatchTotals:
        """Describe all of a problem's labels. Its logits are not read."""
        if problem.option("reduction") != "mean":
            return cls(problem.rows, 1.0)
        weights = problem.token_weight[problem.kept]
        if "class_weight" in problem.options and not problem.is_soft:
            weights = weights * problem.weight[problem.labels[problem.kept]]
        total = float(weights.sum())
        return cls(problem.rows, 1 / total if total else 0.0)


class Reference(abc.ABC):
    """A problem's results in float64, and a bound for each of their elements."""

    #: Whether a result may be found as a difference from the mean logit.
    has_mean_logit: ClassVar[bool] = False

    def __init__(self, problem: Problem, batch: BatchTotals | None = None) -> None:
        self.problem = problem
        self.batch = batch or BatchTotals.of(problem)
        #: What multiplies each row's loss, and its gradient.
        self.factor = self.batch.factor * problem.token_weight
        self.scale = problem.upstream.astype(np.float64) * self.factor
        #: Each row's first result before any weight, and the gradient of the logits.
        self.row_loss: Array
        self.grad: Array
        with np.errstate(all="ignore"):
            self.expected = self._define()
        self._errors: dict[Allowance, dict[str, Array]] = {}
        self._bounds: dict[Allowance, dict[str, Array]] = {}

    @abc.abstractmethod
    def _define(self) -> dict[str, Array]:
        """Return the results by ``spec``, and set ``row_loss`` and ``grad``."""

    @abc.abstractmethod
    def _derive(self, allowance: Allowance) -> dict[str, Array]:
        """Return the errors of the results, before they are stored."""

    @abc.abstractmethod
    def narrow_loss_errors(self, allowance: Allowance) -> list[tuple[Array, Array]]:
        """Return how far 16-bit values can move each row's loss, in independent parts.

        Each is ``(the logarithm of what is rounded, the error)``.
        """

    @property
    @abc.abstractmethod
    def follows_softmax(self) -> Array:
        """Where the logits' gradient is a multiple of the probability, with little to cancel."""

    def errors(self, allowance: Allowance) -> dict[str, Array]:
        """Return the errors before the results are stored. Those of a sum add over its rows."""
        if allowance not in self._errors:
            with np.errstate(all="ignore"):
                self._errors[allowance] = self._derive(allowance)
        return self._errors[allowance]

    def bounds(self, allowance: Allowance = Allowance.ROUNDING) -> dict[str, Array]:
        """Return each result's bound. Ignored rows and padding get 0."""
        if allowance not in self._bounds:
            self._bounds[allowance] = {
                name: self.stored(name, self.expected[name], error, allowance)
                for name, error in self.errors(allowance).items()
            }
        return self._bounds[allowance]

    @np.errstate(all="ignore")
    def stored(self, name: str, exact: Array, error: Array, allowance: Allowance) -> Array:
        """Storing a gradient rounds once more. Hardware may flush what is subnormal."""
        if name in self.problem.op.values:
            return error
        last = half_ulp(np.abs(exact) + error, self.problem.dtype) + self.softmax.tiny
        return np.where(error == 0, 0, error + last)

    @property
    def allowances(self) -> list[Allowance]:
        """The allowances that differ for this problem, the strictest first."""
        problem = self.problem
        if problem.dtype.itemsize > 2:
            return [Allowance.ROUNDING, Allowance.OFFSET]
        is_scaled = problem.option("softcap") or problem.option("logit_scale") != 1
        applies = {Allowance.MEAN_LOGIT: self.has_mean_logit, Allowance.LOGITS: is_scaled}
        return [one for one in Allowance if applies.get(one, True)]

    @cached_property
    def softmax(self) -> Softmax:
        """The exact intermediate values."""
        with np.errstate(all="ignore"):
            return Softmax(self.problem, self.problem.logits)

    @property
    def softmaxes(self) -> list[Softmax]:
        """Every softmax that the loss takes."""
        return [self.softmax]

    @property
    def undefined(self) -> Array:
        """The rows whose results must not be numbers."""
        return np.asarray(np.isnan(self.row_loss))

    def lean(self, name: str, is_narrow: bool) -> Array | float:
        """Return how far 16-bit values may move a row's result in one direction, relatively.

        ``is_narrow`` tells whether the result is itself a 16-bit number.
        """
        return 0.0

    def scale_errors(self, upstream: Array) -> tuple[Array, Array]:
        """Return the least and greatest relative error of each row's gradient scale in 16 bits.

        The scale is ``upstream / divisor``. Each way to round its parts is tried.
        """
        factor, upstream = self.factor, upstream.astype(np.float64)

        def rounded(values: Array) -> Array:
            return values.astype(self.problem.dtype).astype(np.float64)

        with np.errstate(all="ignore"):
            factors = factor, rounded(factor), 1 / rounded(1 / factor)
            scales = [g * f for g in (upstream, rounded(upstream)) for f in factors]
            errors = np.array([*scales, *map(rounded, scales)]) / (upstream * factor) - 1
        # An overflow or an underflow is no rounding error.
        errors[~(np.abs(errors) <= 4 * self.softmax.v)] = 0
        return errors.min(axis=0)[:, None], errors.max(axis=0)[:, None]

    def _options(self, *left_out: str) -> dict[str, Any]:
        """The options for ``spec``, which is asked for each row's own loss."""
        return {k: v for k, v in self.problem.options.items() if k not in ("reduction", *left_out)}

    def _reduce(self, rows: Array) -> Array:
        """Weigh the rows' losses or their errors, and add them up if the loss is reduced."""
        weighted = np.where(self.problem.kept, rows.reshape(-1) * self.factor, 0)
        return np.asarray(weighted.sum()) if self.problem.is_reduced else weighted

    @property
    def _summed(self) -> float:
        """The relative error of a sum over the rows, if there is one."""
        rows = self.batch.rows
        return self.softmax.u * (4 + min(rows, 64 + 3 * math.sqrt(rows))) * self.problem.is_reduced

    @cached_property
    def _total_error(self) -> float:
        """The relative error of a reduced loss's own sum. Equal losses all round alike."""
        if not self.problem.is_reduced:
            return 0.0
        losses = np.nan_to_num(np.abs(self.row_loss * self.factor), posinf=0)[None]
        return max(2 * self._summed, float(summation_error(losses, self.softmax.u)[0, 0]))

    def _products(self, upstream: Array) -> Array:
        """Count the products that scale a gradient. One by a power of two is not rounded."""
        problem = self.problem
        factors = upstream.reshape(-1, 1), self.batch.factor, problem.option("logit_scale")
        products = sum(np.abs(np.frexp(np.float64(f))[0]) != 0.5 for f in factors)
        weights = len(problem.options.keys() & {"class_weight", "token_weight"})
        return np.asarray(products + bool(problem.option("softcap")) + 2 * weights)

    def _chain_rule(
        self, error: Array, parts: Array, exact: Array, upstream: Array, allowance: Allowance
    ) -> Array:
        """From the error of a gradient in z, find that of ``exact``, the gradient in the logits.

        ``parts`` is the size of the former before its terms cancel.
        """
        problem, r = self.problem, self.softmax
        scale, is_narrow = abs(problem.option("logit_scale")), allowance >= Allowance.RESULT
        error = error + self._summed * parts
        if cap := problem.option("softcap"):
            slope_error = 16 * r.u + 8 * r.v * (allowance >= Allowance.LOGITS)
            slope_error += 0 if r.moved is None else r.moved / cap
            error = error * (r.dz_dx + slope_error) + slope_error * parts
        error += r.tiny + r.underflow * is_narrow / min(scale or 1, 1)
        g = np.abs(upstream * self.factor)[:, None]
        error *= scale * g
        if allowance >= Allowance.SOFTMAX and (self.has_mean_logit or problem.is_soft):
            # Autograd sums a term of every column, and each of them may have underflowed.
            lost = row_sum(np.minimum(g * parts, r.underflow * np.maximum(g, 1)))
            error += scale * lost * (r.p + r.is_max(allowance))
        if is_narrow:
            products = self._products(upstream) + (allowance >= Allowance.SOFTMAX)
            low, high = self.scale_errors(upstream)
            size = np.abs(exact[:, : problem.classes]) + error
            error += (r.v * products + np.maximum(-low, high)) * size + 1.5 * r.underflow
        padded = np.zeros(exact.shape)
        padded[:, : problem.classes] = np.where(problem.kept[:, None], error + r.tiny, 0)
        return padded
