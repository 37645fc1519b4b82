"""A parallel layer's step against ``nn.Linear``'s, and a mapping's host time against Megatron's."""

import functools
import importlib
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import refimpl
import refimpl.torch
from refimpl import ProcessGroup
from refimpl.bench import autograd, peers
from refimpl.bench.results import LINEAR, LOSS, BenchCase, Measurement
from refimpl.bench.timer import Step, Timer, host_seconds
from refimpl.bench.torch_group import torch_group
from refimpl.bench.workload import WrongResultError
from refimpl.torch import ColumnParallelLinear, RowParallelLinear

#: Each of ours, and Megatron's function that does the same.
MAPPINGS = {
    "c_identity": "copy_to_tensor_model_parallel_region",
    "mp_allreduce_sum": "reduce_from_tensor_model_parallel_region",
    "c_concat": "gather_from_tensor_model_parallel_region",
    "c_split": "scatter_to_tensor_model_parallel_region",
    "c_allgather": "gather_from_sequence_parallel_region",
    "c_reducescatter": "reduce_scatter_to_sequence_parallel_region",
    "alltoall": "all_to_all",
}
_SHAPE = (8, 32)
#: Ranks that share a GPU take milliseconds to finish each call, so they get few batches.
_SHARED_BATCHES = 5


def of_layers(case: BenchCase, timer: Timer) -> list[Measurement]:
    """Check and time both passes of a square layer of ``case.width``, on torch's group of one."""
    device, like = timer.device, {"device": timer.device.name, "dtype": getattr(torch, case.dtype)}
    linear = nn.Linear(case.width, case.width, **like)
    x, upstream = (torch.randn(case.rows, case.width, **like) for _ in range(2))
    layers: dict[str, nn.Module] = {LINEAR: linear}
    for kind in (ColumnParallelLinear, RowParallelLinear):
        layers[kind.__name__] = kind.from_module(linear, dist.group.WORLD)

    def step(layer: nn.Module) -> tuple[torch.Tensor, ...]:
        y = layer(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), upstream)

    steps = {name: functools.partial(step, layer) for name, layer in layers.items()}
    with autograd.on_torchs_stream(device):
        expected = step(linear)
        for name, timed in steps.items():
            if not all(map(torch.equal, timed(), expected)):
                raise WrongResultError(f"{name} on one rank differs from {LINEAR}")
        peaks = {name: autograd.peak_bytes(device, timed) for name, timed in steps.items()}
        times = timer.times_in_turn(steps)
    return [
        Measurement(case, name, on_device, wall, peaks[name], 0.0, gaps)
        for name, (on_device, wall, gaps) in times.items()
    ]


def host_name(mapping: str, ranks: int, library: str = "refimpl.torch") -> str:
    """Name a row of the host's times. The other library is ``"Megatron"``."""
    return f"{library} {mapping} and backward, on {ranks} rank{'s' * (ranks > 1)}"


def of_mappings(place: str, batches: int = 41) -> dict[str, float]:
    """Time both passes of each mapping on torch's default group, and Megatron's if it is there."""
    group, ranks = dist.group.WORLD, dist.get_world_size()
    calls: dict[str, Step] = {}
    for name, theirs in _megatron(place, ranks).items():
        ours = functools.partial(getattr(refimpl.torch, name), group=group)
        calls[host_name(name, ranks)] = _both_passes(ours, place)
        if theirs is not None:
            calls[host_name(name, ranks, "Megatron")] = _both_passes(theirs, place)
    return host_seconds(calls, torch.get_device_module(torch.device(place)).synchronize, batches)


def of_mappings_on_ranks(backend: str, ranks: int) -> dict[str, float]:
    """Return :func:`of_mappings` of the first of some new ranks."""
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder, "store"))
        return refimpl.spawn(_on_rank, ranks, args=(store,), backend=backend)[0]


def _on_rank(group: ProcessGroup, store: str) -> dict[str, float]:
    device = group.device
    torch.get_device_module(device.kind).set_device(device.index)
    with torch_group(device.kind, dist.FileStore(store, group.size), group.rank, group.size):
        return of_mappings(device.name, _SHARED_BATCHES)


def _both_passes(mapping: Callable[[torch.Tensor], torch.Tensor], place: str) -> Step:
    """Return a step whose mapping follows one other operator, as it does in a model."""
    x = torch.zeros(_SHAPE, device=place, requires_grad=True)
    upstream = torch.zeros_like(mapping(x.neg()))
    return lambda: torch.autograd.grad(mapping(x.neg()), x, upstream)


def _megatron(place: str, ranks: int) -> dict[str, Any]:
    # Among several ranks it allocates its results on a GPU, wherever the input is.
    if peers.why_missing(LOSS, "megatron", "cuda") or (ranks > 1 and place == "cpu"):
        return dict.fromkeys(MAPPINGS)
    with warnings.catch_warnings(action="ignore"):
        module = importlib.import_module("megatron.core.tensor_parallel.mappings")
    group = dist.group.WORLD
    found = {k: functools.partial(getattr(module, v), group=group) for k, v in MAPPINGS.items()}
    return found | {"alltoall": functools.partial(module.all_to_all, group)}
