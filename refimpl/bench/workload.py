"""A case's data on the device, and the check that comes before any timing.

The logits are one block of random rows, repeated. A cache goes by address, so the repeats cost
what any other rows would; and ``spec`` gives the answer for gigabytes of them in a moment.
"""

import math
from typing import Any

import numpy as np

from refimpl import dtypes
from refimpl.bench.losses import LOSSES
from refimpl.bench.results import BenchCase
from refimpl.device import DeviceContext, Tensor
from refimpl.dtypes import Array
from refimpl.errors import RefimplError
from refimpl.ops import TokenStatsResult

OPTIONS: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 1e-4}

_BLOCK_ELEMENTS = 1 << 20
#: Calls take turns among copies of the logits, so that none finds its input in a cache.
_ROTATION_BYTES, _MOST_COPIES = 192 << 20, 16
#: The relative error that passes in a result of 16 bits, and in a wider one.
_NARROW_TOLERANCES, _TOLERANCE = {"loss": 0.02, "gradient": 0.05}, 1e-4


class WrongResultError(RefimplError):
    """A subject's loss or gradient is not the right one."""


class Workload:
    """Logits and their targets, and what their loss and gradient must be."""

    def __init__(self, device: DeviceContext, case: BenchCase) -> None:
        self.device, self.case = device, case
        self.options = OPTIONS if case.options else {}
        # With an odd period, a kernel that confuses its rows is unlikely to find a twin.
        self.period = min(case.rows, max(3, _BLOCK_ELEMENTS // case.width | 1))
        random = np.random.default_rng(0)
        block = 2 * random.standard_normal((self.period, case.width), np.float32)
        block = block.astype(dtypes.as_dtype(case.dtype))
        self.loss = LOSSES[case.op]
        targets = self.loss.draw(random, block)
        losses, self._gradient = self.loss.define(block, *targets, **self.options)
        self._losses = np.resize(losses, case.rows)
        #: The labels, or what takes their place.
        self.targets = [self._repeat(target) for target in targets]
        copies = min(math.ceil(_ROTATION_BYTES / case.nbytes), _MOST_COPIES)
        self.logits = [self._repeat(block) for _ in range(copies)]

    def check(
        self, loss: Any, grad: Tensor | None, mean: bool = False, peer: bool = False
    ) -> float:
        """Return the relative error of a result, or raise :class:`WrongResultError`.

        This catches a subject that computes something else, and is no test of accuracy. A ``peer``
        may round every step to the logits' type, even if its loss then has a wider one.
        """
        errors = []
        if loss is not None:
            expected = np.asarray(self._losses.mean()) if mean else self._losses
            if isinstance(loss, TokenStatsResult):
                found = loss.entropy.numpy() - loss.log_prob.numpy()
            else:
                found = getattr(loss, "loss", loss).numpy()
            dtype = self.logits[0].dtype if peer else found.dtype
            errors.append(_compare("loss", found, expected, dtype))
        if grad is not None:
            rows, period = self.case.rows, self.period
            actual = np.concatenate([grad[:period].numpy(), grad[rows - period :].numpy()])
            expected = self._gradient[np.r_[:period, rows - period : rows] % period]
            expected = expected / rows if mean else expected
            errors.append(_compare("gradient", actual, expected.astype(actual.dtype), actual.dtype))
        return max(errors)

    def _repeat(self, block: Array) -> Tensor:
        whole = self.device.empty((self.case.rows, *block.shape[1:]), block.dtype)
        done = self.period
        self.device.copy(whole[:done], block)
        while more := min(done, self.case.rows - done):
            self.device.copy(whole[done : done + more], whole[:more])
            done += more
        return whole


def _compare(what: str, actual: Array, expected: Array, dtype: dtypes.DType) -> float:
    tolerance = _NARROW_TOLERANCES[what] if dtype.itemsize == 2 else _TOLERANCE
    # By sums of sizes, half of a gradient is its softmax term. By squares, that would vanish.
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error = float(np.abs(actual - expected).sum() / (np.abs(expected).sum() or 1))
    if not error <= tolerance:
        raise WrongResultError(f"its {what} is wrong: the relative error is {error:.2g}")
    return error
