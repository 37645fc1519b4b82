"""A forward and a backward pass through autograd: the same measurement for us and for each peer."""

import contextlib
import functools
import itertools
import os
from typing import Any

import torch

from refimpl.bench import peers
from refimpl.bench.results import OURS, Measurement
from refimpl.bench.timer import Step, Timer
from refimpl.bench.workload import Workload


def measure(peer: str, workload: Workload, timer: Timer) -> Measurement:
    """Check a peer's loss, or ours, then time it."""
    device, loss_of = workload.device, peers.build(workload.case.op, peer)
    originals = [torch.from_dlpack(logits) for logits in workload.logits]
    targets = [torch.from_dlpack(target) for target in workload.targets]
    leaves = [logits.clone().requires_grad_() for logits in originals]

    def step(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        loss = loss_of(logits, *targets)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    def restore() -> None:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.detach().copy_(original)  # Some peers overwrite their input.

    steps = [functools.partial(step, leaf) for leaf in leaves]
    try:
        with on_torchs_stream(device):
            loss, grad = (device.wrap(x.detach()) for x in steps[0]())
            error = workload.check(loss, grad, mean=True, peer=peer != OURS)
            del loss, grad
            restore()
            peak = peak_bytes(device, steps[0])
            device_seconds, wall_seconds, gaps = timer.times(steps, restore)
    finally:
        leaves.clear()
        torch.cuda.empty_cache()
    return Measurement(workload.case, peer, device_seconds, wall_seconds, peak, error, gaps)


def on_torchs_stream(device: Any) -> Any:
    """Return a ``with`` block in which the timer's events go to torch's current stream."""
    if device.kind != "cuda":
        return contextlib.nullcontext()
    return device.use_stream(device.borrow_stream("torch", torch.cuda.current_stream().cuda_stream))


def peak_bytes(device: Any, step: Step) -> int:
    """Return the most memory that torch holds for a step."""
    if device.kind == "cuda":
        device.synchronize()
        torch.cuda.reset_peak_memory_stats()
        # What was asked for: the blocks that torch hands out may be up to 1 MiB larger.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    # On the CPU only the profiler hears of allocations.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else it announces each start and stop.
    profile: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profile:
        step()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
