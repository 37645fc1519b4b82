"""The terms of entropy and of the KL divergence, in forms in which nothing cancels.

A column has the exponentials e and f in two distributions, each against its own maximum, and
x = log(f / e). With E, F and M the sums of e, f and e * x,

    KL = log(F / E) - M / E,

and with f = 1 the same M gives the entropy, log(E) + M / E. When the distributions are nearly equal
both parts of KL are of the size of x, but their difference is of the size of x**2. So we also sum
the Bregman divergence f - e - e * x = e * excess(x), whose terms are that small and never negative.
"""

import math

from refimpl.jit.intrinsics import fmax
from refimpl.jit.template import ACC_SIZE, LOWEST, acc_t, device_function
from refimpl.kernels.cross_entropy.options import KL, LossParams

#: Below this size of x, the distributions count as nearly equal.
NEAR = 0.25
_SERIES = tuple(1 / math.factorial(n) for n in range(2, 14))


@device_function
def log_ratio(v: acc_t, u: acc_t, row_max: acc_t, other_max: acc_t, params: LossParams) -> acc_t:
    """Return x for a column whose values are v and u."""
    if not KL:
        return -fmax(params.slope * (v - row_max), LOWEST)  # Finite, so that 0 * x is 0.
    # Subtract first the numbers that are close, since that is exact.
    shift = other_max - row_max
    across, within = (u - v) - shift, (u - other_max) - (v - row_max)
    return params.slope * (across if abs(shift) * params.slope < acc_t(1) else within)


@device_function
def is_near(x: acc_t) -> bool:
    return abs(x) < acc_t(NEAR)


@device_function
def excess(x: acc_t) -> acc_t:
    """Return exp(x) - 1 - x, for an x that :func:`is_near`."""
    return excess_over_x(x) * x


@device_function
def excess_over_x(x: acc_t) -> acc_t:
    """Return (exp(x) - 1 - x) / x by Taylor's series."""
    terms = 5 if ACC_SIZE == 4 else 12
    series = acc_t(_SERIES[terms - 1])
    for n in range(2, terms + 1):
        series = series * x + acc_t(_SERIES[terms - n])
    return series * x
