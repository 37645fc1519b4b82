"""Timing work on a device's calc stream."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from refimpl.device import DeviceContext

Step = Callable[[], object]

#: Each median is of at least this many samples, and of as many more as fit in the time.
_FEWEST_SAMPLES, _MOST_SAMPLES, _SECONDS = 7, 50, 0.05
# A copy of the lead-in must keep the GPU far longer than it keeps the host.
_LEAD_IN_BYTES, _LONGEST_LEAD_IN = 1 << 29, 0.08
_HOST_BATCH, _TURNS = 25, 15


class Times(NamedTuple):
    """The fields of a ``Measurement`` that are about time."""

    device_seconds: float
    wall_seconds: float
    host_gaps: bool


class Timer:
    """Measures steps that enqueue on the calc stream of ``device``."""

    def __init__(self, device: DeviceContext) -> None:
        self.device = device
        if device.kind == "cuda":
            self._scratch = [device.empty(_LEAD_IN_BYTES, "uint8") for _ in range(2)]
            copies = [self._copy] * 8
            self._copy_seconds = min(self._between_events(copies, 1)[0] for _ in range(3))

    def times(self, steps: Sequence[Step], restore: Step = lambda: None) -> Times:
        """Time one step, given one for each copy of the input. ``restore`` is never timed."""
        host_seconds: list[float] = []

        def wall() -> float:
            restore()
            self.device.synchronize()
            began, on_host = time.perf_counter(), 0.0
            for step in steps:
                called = time.perf_counter()
                step()
                on_host += time.perf_counter() - called
                self.device.calc_stream.synchronize()
            host_seconds.append(on_host)
            return (time.perf_counter() - began) / len(steps)

        wall_seconds = _median(wall)
        if self.device.kind != "cuda":
            return Times(wall_seconds, wall_seconds, False)

        # The GPU works through some copies while the host enqueues the steps behind them. So it
        # never waits for the host between the events, unless a step itself waits for the GPU.
        lead_in = min(3 * statistics.median(host_seconds) + 1e-3, _LONGEST_LEAD_IN)
        caught_up: list[bool] = []

        def on_device() -> float:
            restore()
            seconds, late = self._between_events(steps, math.ceil(lead_in / self._copy_seconds))
            caught_up.append(late)
            return seconds

        return Times(_median(on_device), wall_seconds, statistics.median_high(caught_up))

    def times_in_turn(self, steps: Mapping[str, Step]) -> dict[str, Times]:
        """Time steps that differ by less than a GPU's clock drifts under matrix products."""
        turns = _TURNS if self.device.kind == "cuda" else 1
        rounds = [[self.times([step]) for step in steps.values()] for _ in range(turns)]
        return {
            name: Times(*map(statistics.median_high, zip(*found, strict=True)))
            for name, found in zip(steps, zip(*rounds, strict=True), strict=True)
        }

    def _copy(self) -> None:
        self.device.copy(self._scratch[0], self._scratch[1])

    def _between_events(self, steps: Sequence[Step], copies: int) -> tuple[float, bool]:
        device = self.device
        start, stop = device.new_event(timing=True), device.new_event(timing=True)
        for _ in range(copies):
            self._copy()
        device.calc_stream.record(start)
        for step in steps:
            step()
        device.calc_stream.record(stop)
        caught_up = start.poll()
        stop.synchronize()
        return stop.seconds_since(start) / len(steps), caught_up


def host_seconds(steps: Mapping[str, Step], drain: Step, batches: int = 41) -> dict[str, float]:
    """Return how long each step keeps the host, in batches too short to fill a launch queue.

    The steps take turns, so that a change in the machine's speed falls on all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + batches):
        for name, step in steps.items():
            began = time.perf_counter()
            for _ in range(_HOST_BATCH):
                step()
            samples[name].append((time.perf_counter() - began) / _HOST_BATCH)
            drain()
    return {name: statistics.median(found[1:]) for name, found in samples.items()}


def _median(sample: Callable[[], float]) -> float:
    sample()  # Lets allocators and clocks settle.
    deadline, samples = time.perf_counter() + _SECONDS, [sample() for _ in range(_FEWEST_SAMPLES)]
    while len(samples) < _MOST_SAMPLES and time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)
