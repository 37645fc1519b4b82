"""What ``demo``, ``loss`` and ``doctor`` share: one loss, found by several ranks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from refimpl import ProcessGroup, ops, shard_range, spawn
from refimpl.dtypes import Array


class Inputs(NamedTuple):
    """A loss to find. Each rank fetches its own columns, so none is sent the whole logits."""

    #: ``columns(start, stop)`` gives ``[rows, stop - start]``.
    columns: Callable[[int, int], Array]
    width: int
    labels: Array
    upstream: Array
    options: Mapping[str, Any]


class Shard(NamedTuple):
    """What one rank found."""

    backend: str
    device: str
    start: int
    stop: int
    loss: Array
    grad: Array


def solve(inputs: Inputs, ranks: int, backend: str, **settings: Any) -> list[Shard]:
    """Split the columns evenly, and return what each rank found."""
    return spawn(_step, ranks, args=(inputs,), backend=backend, **settings)


def _step(group: ProcessGroup, inputs: Inputs) -> Shard:
    start, stop = shard_range(inputs.width, group.rank, group.size)
    logits = group.device.array(inputs.columns(start, stop))
    labels = group.device.array(inputs.labels)
    result = ops.cross_entropy(logits, labels, group, vocab_start=start, **inputs.options)
    grad = ops.cross_entropy_grad(result, inputs.upstream, out=logits)
    return Shard(group.backend, group.device.name, start, stop, result.loss.numpy(), grad.numpy())
