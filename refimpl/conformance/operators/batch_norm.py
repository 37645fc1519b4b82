"""The trials of ``sync_batch_norm``: their batches, their bounds, and the known mistakes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import ml_dtypes
import numpy as np

from refimpl import dtypes
from refimpl.conformance.collectives.mistakes import Named
from refimpl.conformance.collectives.trial import Output, Trial, TrialContext, fitted
from refimpl.conformance.operators.recipes import OperatorRecipe, OperatorStep
from refimpl.conformance.rounding import half_ulp
from refimpl.dtypes import Array
from refimpl.spec import operators as spec

#: What the method returns. They are judged with the statistics first, since all else follows.
RETURNED = ("out", "running_mean", "running_variance", "grad", "scale_grad", "bias_grad")
CANCELS = "the variance cancels when the mean is large, as E[x^2] - mean^2 does"
_UNBIASED = "keeps the unbiased variance as the running one, as PyTorch does"


class _Problem(NamedTuple):
    """One call's arguments, in the method's order."""

    x: list[Array]
    running_mean: Array
    running_variance: Array
    scale: Array
    bias: Array
    upstream: list[Array]
    momentum: float
    epsilon: float


@dataclass(frozen=True)
class Normalisations(OperatorRecipe):
    """``shape`` is that of a rank's ``x``. Each channel and rank has its own mean and spread."""

    #: Added to the ranks' batch sizes, in turn.
    uneven: tuple[int, ...] = (0,)
    #: Whether the means are thousands of standard deviations, or as many as the type can hold.
    large_mean: bool = False
    #: What is special about channel 0: "constant", "tiny", "huge", "nan" or "zero-scale".
    special: str = ""
    momentum: float = 0.9
    epsilon: float = 1e-5

    traits: ClassVar = {
        "x_layout": "with a plain x",
        "upstream_layout": "with a plain upstream",
        "uneven": "with equal batches",
        "large_mean": "with small means",
        "special": "with plain values",
        "momentum": "with momentum 0.9",
        "epsilon": "with epsilon 1e-5",
        "calls": "as a single call",
    }

    def build(self, context: TrialContext) -> Trial:
        sizes = self._split_sizes(self.uneven, context.ranks)
        more = f", batches of {sizes}" * (len(set(sizes)) > 1) + ", large means" * self.large_mean
        more += f", a {self.special} channel" * bool(self.special)
        more += f", momentum {self.momentum}" * (self.momentum != 0.9)
        more += f", epsilon {self.epsilon}" * (self.epsilon != 1e-5)
        layouts = dict.fromkeys(_Problem._fields[:6], "contiguous")
        layouts |= {"x": self.x_layout, "upstream": self.upstream_layout}
        brief = f"sync_batch_norm with x of shape {list(self.shape)}"
        trial = self._trial(brief, more, context, **layouts)
        trial.outputs.sort(key=lambda output: not output.name.startswith("running"))
        unusual = {
            "empty batches": 0 in sizes,
            "one value for each channel": sum(sizes) * math.prod(self.shape[2:]) == 1,
        }
        trial.may_refuse = trial.may_refuse or next((k for k in unusual if unusual[k]), "")
        return trial

    def siblings(self, ranks: int) -> Iterator[Self]:
        yield self
        yield replace(self, special="", large_mean=False)  # There, wide bounds fit many mistakes.

    def _draw(self, trial: Trial) -> _Problem:
        random, channels, real = trial.random, self.shape[1], dtypes.compute_dtype(trial.dtype)
        column = (channels, *[1] * (len(self.shape) - 2))
        spread = 2 ** random.uniform(-1, 1, column)
        centre = random.choice([-1, 1], column) * random.uniform(0.5, 1, column)
        if self.large_mean:  # E[x^2] then has no digit of the variance, unless x has too few.
            digits = ml_dtypes.finfo(trial.dtype).nmant
            centre *= 2.0 ** min(np.finfo(real).nmant // 2 + 2, digits - 1)
        xs, upstreams = [], []
        for size in self._split_sizes(self.uneven, trial.ranks):
            shape = (size, *self.shape[1:])
            z = random.normal(size=shape) + random.normal(size=column)
            x = spread * (z + centre)
            huge = 100 if trial.dtype == dtypes.float16 else 1e12  # Its square overflows float16.
            x[:, 0] *= {"constant": 0, "tiny": 1e-3, "huge": huge}.get(self.special, 1)
            x[:, 0] += 1.7 * (self.special == "constant")
            xs.append(x.astype(trial.dtype))
            # Both of the terms that the gradient subtracts are large.
            upstreams.append((random.normal(0.5, 1, shape) + z / 2).astype(trial.dtype))
        if self.special == "nan":
            max(xs, key=len)[-1:, 0] = np.nan
        mean, variance, scale, bias = random.uniform(0.5, 2, (4, channels)).astype(real)
        scale[1::2] *= -1
        scale[0] *= self.special != "zero-scale"  # So a residual block's last norm starts.
        xs, upstreams = fitted(xs, self.x_layout), fitted(upstreams, self.upstream_layout)
        return _Problem(xs, -mean, variance, scale, bias, upstreams, self.momentum, self.epsilon)

    def _step(self, trial: Trial, turn: int) -> OperatorStep:
        p, ranks = self._draw(trial), trial.ranks
        outs, *running = spec.sync_batch_norm(*p[:5], momentum=p.momentum, epsilon=p.epsilon)
        grads = spec.sync_batch_norm_grad(p.x, p.upstream, scale=p.scale, epsilon=p.epsilon)
        right = [outs, *([each] * ranks for each in running), *grads]
        with np.errstate(all="ignore"):
            bounds = _bounds(p, right)
            unbiased = _model(p, "running unbiased")["running_variance"]
        layouts = self.x_layout, self.upstream_layout
        outputs = [
            Output(name, [], expected, partial(_mistakes, p, name, layouts), bounds[name])
            for name, expected in zip(RETURNED, right, strict=True)
        ]
        conventions = [(_UNBIASED, unbiased)]
        outputs[2] = outputs[2]._replace(conventions=conventions, conventions_round=True)
        whole = {name: [getattr(p, name)] * ranks for name in p._fields[1:5]}
        tensors = {"x": p.x, **whole, "upstream": p.upstream}
        return OperatorStep(tensors, [p[6:]] * ranks, outputs)


def _samples(x: Array) -> Array:
    """Return ``[samples, channels]``, in float64."""
    return np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]).astype(np.float64)


def _like(samples: Array, x: Array) -> Array:
    return np.moveaxis(samples.reshape(np.moveaxis(x, 1, -1).shape), -1, 1)


def _bounds(p: _Problem, right: list[list[Array]]) -> dict[str, list[Array]]:
    """Bound each output, for arithmetic in the type of ``scale`` and sums in any order.

    The mean may be rounded to that type. The variance may be off by the mean's error times the
    standard deviation, as Welford's is; but not by u times the squared mean.
    """
    xs, gs = [*map(_samples, p.x)], [*map(_samples, p.upstream)]
    x, u, scale = np.concatenate(xs), float(np.finfo(p.scale.dtype).eps) / 2, np.abs(p.scale)
    n = max(len(x), 1)

    def summed(terms: Array) -> Array:
        """The relative error of each channel's sum. Roundings cancel, unless terms are equal."""
        distinct = 1 + np.count_nonzero(np.diff(np.sort(terms, 0), axis=0), axis=0)
        return np.asarray((8 + len(terms) * np.minimum(2 / np.sqrt(distinct), 1)) * u)

    mean = x.sum(0) / n
    variance = np.square(x - mean).sum(0) / n
    std = np.sqrt(variance + p.epsilon)
    of_x = summed(x)
    d_mean = of_x * np.abs(x).sum(0) / n
    d_variance = 2 * of_x * variance + 2 * d_mean * np.sqrt(variance) + d_mean**2
    relative = d_variance / (2 * std**2) + 8 * u  # The error of scale / std.

    zs = [(each - mean) / std for each in xs]
    d_zs = [(d_mean + 4 * u * np.abs(mean)) / std + relative * np.abs(z) for z in zs]
    d_biases, d_scales, mean_g, mean_gz = [], [], 0.0, 0.0
    for g, z, d_z in zip(gs, zs, d_zs, strict=True):
        size, product = np.abs(g).sum(0), np.abs(g * z).sum(0)
        d_biases.append(summed(g) * size)
        d_scales.append(summed(g * z) * product + (np.abs(g) * d_z).sum(0))
        mean_g, mean_gz = mean_g + size / n, mean_gz + product / n

    def of_grad(g: Array, z: Array, d_z: Array) -> Array:
        terms = np.abs(g) + mean_g + np.abs(z) * mean_gz
        of_sums = (sum(d_biases) + np.abs(z) * sum(d_scales)) / n
        return np.asarray(scale / std * (relative * terms + of_sums + d_z * mean_gz))

    def of_running(old: Array, batch: Array, d_batch: Array) -> list[Array]:
        return [2 * (1 - p.momentum) * d_batch + 4 * u * (np.abs(old) + np.abs(batch))] * len(xs)

    def rounded(errors: Iterator[Array], results: list[Array]) -> list[Array]:
        shaped = [*map(_like, errors, results)]
        return [
            e + 2 * half_ulp(abs(r) + e, p.x[0].dtype) for e, r in zip(shaped, results, strict=True)
        ]

    return {
        "out": rounded((scale * d_z + 4 * u * np.abs(p.bias) for d_z in d_zs), right[0]),
        "running_mean": of_running(p.running_mean, mean, d_mean),
        "running_variance": of_running(p.running_variance, variance, d_variance),
        "grad": rounded(map(of_grad, gs, zs, d_zs), right[3]),
        "scale_grad": d_scales,
        "bias_grad": d_biases,
    }


#: Each mistake that :func:`_model` can make, and its name.
_MISTAKES = {
    "local": "each rank uses the statistics of its own batch",
    "equal": "the ranks' statistics are averaged as if their batches were equal",
    "within": "the ranks' variances are averaged, without the spread of their means",
    "unbiased": "it normalises by the unbiased variance",
    "running": "it normalises by the running statistics",
    "epsilon outside": "epsilon is added to the standard deviation, and not to the variance",
    "epsilon fixed": "epsilon is always 1e-5",
    "epsilon dropped": "epsilon is left out",
    "epsilon kept": "epsilon is part of the running variance",
    "momentum reversed": "momentum weighs the batch, as PyTorch's does, and not the running value",
    "momentum fixed": "momentum is always 0.9",
    "not updated": "the running statistics are not updated",
    "backward local": "the backward pass takes its means over this rank's batch alone",
    "backward equal": "the backward pass assumes equal batches",
    "backward own count": "the backward pass divides all ranks' sums by this rank's count",
    "backward constant": "the backward pass takes the statistics for constants",
    "backward unscaled": "the gradient of x leaves out the scale",
    "shares summed": "the gradients of scale and bias are summed over the ranks",
    "shares averaged": "the gradients of scale and bias are averaged over the ranks",
}


def _mistakes(p: _Problem, output: str, layouts: tuple[str, str]) -> Named:
    for mistake, name in _MISTAKES.items():
        yield name, _model(p, mistake)[output]
    for field, layout in zip(("x", "upstream"), layouts, strict=True):
        if layout == "transposed":
            misread = p._replace(**{field: [x.T.reshape(x.shape) for x in getattr(p, field)]})  # type: ignore[arg-type]
            yield "a transposed tensor is read as if it were contiguous", _model(misread)[output]


def _model(p: _Problem, mistake: str = "") -> dict[str, list[Array]]:
    """Compute every output with one mistake. A statistic is ``[ranks, channels]``."""

    def choose(right: Array | float, **wrong: Array | float) -> Array:
        """Return the wrong value whose name is this mistake's, or else the right one."""
        return np.asarray(wrong.get(mistake.replace(" ", "_"), right))

    def sums(terms: Iterator[Array]) -> Array:
        return np.array([term.sum(0) for term in terms])

    xs, gs, ranks = [*map(_samples, p.x)], [*map(_samples, p.upstream)], len(p.x)
    counts = np.array([[len(x)] for x in xs], float)
    n, everywhere = counts.sum(), np.ones((ranks, 1))

    # 1. The statistics.
    means = sums(iter(xs)) / counts
    squares = sums(np.square(x - mean) for x, mean in zip(xs, means, strict=True))
    mean = everywhere * choose(sums(iter(xs)).sum(0) / n, local=means, equal=means.mean(0))
    variance = everywhere * choose(
        sums(np.square(x - mean[0]) for x in xs).sum(0) / n,
        local=squares / counts,
        equal=(squares / counts + np.square(means - mean)).mean(0),
        within=squares.sum(0) / n,
    )
    kept = choose(p.momentum, momentum_reversed=1 - p.momentum, momentum_fixed=0.9, not_updated=1)
    unbiased = variance * n / (n - 1)
    stored = choose(variance, running_unbiased=unbiased, epsilon_kept=variance + p.epsilon)
    results = {
        "running_mean": list(kept * p.running_mean + (1 - kept) * mean),
        "running_variance": list(kept * p.running_variance + (1 - kept) * stored),
    }

    # 2. The forward pass.
    mean = choose(mean, running=everywhere * p.running_mean)
    variance = choose(variance, unbiased=unbiased, running=everywhere * p.running_variance)
    epsilon = choose(p.epsilon, epsilon_fixed=1e-5, epsilon_dropped=0)
    std = choose(np.sqrt(variance + epsilon), epsilon_outside=np.sqrt(variance) + epsilon)
    zs = [(x - mean[rank]) / std[rank] for rank, x in enumerate(xs)]
    results["out"] = [_like(p.scale * z + p.bias, x) for z, x in zip(zs, p.x, strict=True)]

    # 3. The backward pass.
    shares = np.array([sums(iter(gs)), sums(g * z for g, z in zip(gs, zs, strict=True))])
    total = shares.sum(1, keepdims=True) * everywhere
    mean_g, mean_gz = choose(
        total / n,
        backward_local=shares / counts,
        backward_equal=total / (ranks * counts),
        backward_own_count=total / counts,
        backward_constant=0 * total,
    )
    gain = choose(p.scale, backward_unscaled=1) / std
    results["grad"] = [
        _like(gain[r] * (gs[r] - mean_g[r] - zs[r] * mean_gz[r]), p.x[r]) for r in range(ranks)
    ]
    bias_grad, scale_grad = choose(shares, shares_summed=total, shares_averaged=total / ranks)
    return results | {"scale_grad": list(scale_grad), "bias_grad": list(bias_grad)}
