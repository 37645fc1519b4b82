"""The copy and ``refimpl.ops``, measured through the public functions. This needs no torch."""

import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

from refimpl import ops
from refimpl.bench.clock import Clock, Step
from refimpl.bench.problem import Problem
from refimpl.bench.results import BACKWARD, BOTH, COPY, FORWARD, Measurement
from refimpl.device import Tensor

SUBJECTS = (COPY, FORWARD, BACKWARD, BOTH)
#: A GPU's first step after the lead-in pays for writing that back, so each sample has several.
_STEPS_ON_GPU = 8

#: A step, which returns the loss and the gradient that it has.
Pass = Callable[[], tuple[Tensor | None, Tensor | None]]


def measure(subject: str, problem: Problem, clock: Clock) -> Measurement:
    """Check one of :data:`SUBJECTS`, then time it."""
    steps = [step_of(subject, problem, logits) for logits in problem.logits]
    if subject == COPY:
        error = 0.0
        steps[0]()
    else:
        error = problem.check(*steps[0]())
    peak = _peak_bytes(problem.device, steps[0])
    if problem.device.kind == "cuda":
        steps *= max(1, _STEPS_ON_GPU // len(steps))
    device_seconds, wall_seconds, gaps = clock.times(steps)
    return Measurement(problem.case, subject, device_seconds, wall_seconds, peak, error, gaps)


def step_of(subject: str, problem: Problem, logits: Tensor) -> Pass:
    """Return one call. Like any user's, it allocates its results."""
    device, labels, options = problem.device, problem.labels, problem.options
    forward = functools.partial(ops.cross_entropy, logits, labels, **options)

    def copy() -> tuple[None, None]:
        device.copy(device.empty(logits.shape, logits.dtype), logits)
        return None, None

    def both() -> tuple[Tensor, Tensor]:
        result, grad = ops.cross_entropy_and_grad(logits, labels, **options)
        return result.loss, grad

    if subject == BACKWARD:
        result = forward()
        return lambda: (None, ops.cross_entropy_grad(result))
    passes: dict[str, Pass] = {COPY: copy, FORWARD: lambda: (forward().loss, None), BOTH: both}
    return passes[subject]


def _peak_bytes(device: Any, step: Step) -> int:
    device.synchronize()
    if device.kind == "cuda":
        device.take_peak_bytes()
        before = device.bytes_in_use()
        step()
        device.synchronize()
        return max(0, int(device.take_peak_bytes() - before))
    # Other threads' allocations are traced too, and can only add.
    return min(_traced_peak(device, step) for _ in range(3))


def _traced_peak(device: Any, step: Step) -> int:
    tracemalloc.start()  # NumPy tells it of every array.
    try:
        step()
        device.synchronize()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
