"""The bounds of the cross-entropy, with one label a row or with soft labels."""

from functools import cached_property

import numpy as np

from refimpl import spec
from refimpl.conformance.loss.bounds.reference import Reference
from refimpl.conformance.loss.bounds.softmax import Allowance, Softmax
from refimpl.conformance.loss.problem import Problem
from refimpl.conformance.loss.steps import row_sum
from refimpl.conformance.rounding import half_ulp, summation_error
from refimpl.dtypes import Array


class Target:
    """The target's weights q, large enough for either kind of smoothing, and their sums."""

    def __init__(self, problem: Problem, r: Softmax) -> None:
        classes, z_loss, u = problem.classes, problem.option("z_loss"), r.u
        spread = problem.weight * problem.option("label_smoothing") / max(classes - 1, 1)
        self.q = problem.weight * problem.targets + spread
        self.total = row_sum(self.q)
        self.magnitude = row_sum(self.q * r.neg_log_p) + z_loss * r.lse * r.lse
        #: Whether the loss is more than one log-probability.
        self.is_mixed = bool(z_loss or spread.any()) or problem.is_soft
        self.is_mixed |= bool(problem.options.keys() & {"class_weight", "token_weight"})
        self.mass_error = self.sum_error = np.zeros_like(r.lse)
        if problem.option("label_smoothing") or problem.is_soft:
            repeats = u * max(problem.ids.shape[1] - 1, 0) / 4  # Ids may be summed one by one.
            self.mass_error = summation_error(self.q, u) + repeats
            summands = self.q * (r.neg_log_p + np.abs(r.row_max))
            self.sum_error = (summation_error(summands, u) + repeats) * row_sum(summands)
            self.sum_error += self.mass_error * self.total * r.lse
            if problem.dtype.itemsize == 2:  # Each z - lse has lse's low bits, so all round alike.
                self.sum_error += u * classes / 2 * row_sum(spread * r.neg_log_p)


class CrossEntropyReference(Reference):
    """The loss is ``sum(q * -log p)`` and the z-loss. Its gradient in z is ``mass * p - q``."""

    def _define(self) -> dict[str, Array]:
        problem, options = self.problem, self._options("soft_labels")
        self.row_loss, self.grad = spec.cross_entropy(
            problem.logits, problem.labels, self.scale, **options
        )
        return {"loss": self._reduce(self.row_loss), "grad": self.grad}

    @cached_property
    def target(self) -> Target:
        with np.errstate(all="ignore"):
            return Target(self.problem, self.softmax)

    def _derive(self, allowance: Allowance) -> dict[str, Array]:
        return {"loss": self._loss_error(allowance), "grad": self._grad_error(allowance, self.grad)}

    def _loss_error(self, allowance: Allowance) -> Array:
        r, t, z_loss = self.softmax, self.target, self.problem.option("z_loss")
        log_p, log_sum = r.wide_errors(allowance)
        error = row_sum(t.q * log_p) + (8 * r.u + self._total_error) * t.magnitude + t.sum_error
        error += z_loss * (2 * r.lse + log_sum) * log_sum
        if allowance >= Allowance.RESULT:
            error += sum(self._narrow(allowance)) + 3 * r.v * t.magnitude * self.problem.is_reduced
        return self._reduce(error)

    def _narrow(self, allowance: Allowance) -> tuple[Array, Array]:
        """How far 16-bit values can move each row's loss: by themselves, and through its sum."""
        r, t, z_loss = self.softmax, self.target, self.problem.option("z_loss")
        log_p, log_sum = r.narrow_errors(allowance)
        own = half_ulp(self.row_loss[:, None], r.dtype)
        if allowance >= Allowance.LOG_SOFTMAX:
            own = row_sum(t.q * log_p) + 2 * z_loss * r.lse * half_ulp(r.lse, r.dtype)
        if t.is_mixed and allowance >= Allowance.SOFTMAX:
            # The weights are rounded, and so are their products and the sum of those.
            own = own + 4 * r.v * t.magnitude
            own += row_sum(np.minimum(t.q, r.underflow) * (1 + r.neg_log_p)) * self.problem.is_soft
        return own, (t.total + z_loss * (2 * r.lse + log_sum)) * log_sum

    @np.errstate(all="ignore")
    def narrow_loss_errors(self, allowance: Allowance) -> list[tuple[Array, Array]]:
        own, of_sum = self._narrow(allowance)
        return [(np.log(np.abs(self.row_loss)), own), (self.softmax.log_sum, of_sum)]

    def _grad_error(self, allowance: Allowance, exact: Array) -> Array:
        r, t, z_loss = self.softmax, self.target, self.problem.option("z_loss")
        _, log_sum, of_p = r.errors(allowance)
        mass = t.total + 2 * z_loss * r.lse
        mass_error = mass * t.mass_error + 2 * z_loss * log_sum
        parts = mass * r.p + t.q
        error = mass * of_p + r.p * mass_error + 8 * r.u * parts + mass * r.tiny
        error += r.is_max(allowance) * (mass * np.minimum(log_sum, 1) + mass_error)
        if allowance >= Allowance.SOFTMAX:
            error += 4 * r.v * (parts if t.is_mixed else r.p) + 2 * r.underflow * (1 + mass)
        return self._chain_rule(error, parts, exact, self.problem.upstream, allowance)

    @property
    def follows_softmax(self) -> Array:
        return np.asarray(self.softmax.p * self.target.total > 16 * self.target.q)

    def lean(self, name: str, is_narrow: bool) -> Array | float:
        r, t = self.softmax, self.target
        if name == "loss":  # A rounded loss absorbs a small term.
            return r.v * (t.is_mixed and is_narrow)
        if not self.problem.is_soft:
            return 0.0
        return np.asarray(np.abs(t.total.astype(r.dtype).astype(np.float64) / t.total - 1))
