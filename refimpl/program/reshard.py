"""How a tensor is placed on a ring's ranks, and the operators that change it."""

from dataclasses import dataclass
from typing import TypeAlias

from refimpl import ops
from refimpl.comm import checks
from refimpl.device import Tensor
from refimpl.errors import InvalidArgumentError
from refimpl.ops.blocks import gather_along, operands, slice_along
from refimpl.ops.ring import GroupLike
from refimpl.program.operation import Operation


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank holds the whole tensor."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Rank r holds block r of ``axis``. The blocks are equal."""

    axis: int = 0

    def __post_init__(self) -> None:
        checks.integer("axis", self.axis, -64, 63)


Placement: TypeAlias = Replicate | Shard


def resharding(
    x: str, out: str, source: Placement, target: Placement, ring: GroupLike
) -> list[Operation]:
    """Return the operators that change a placement. All run on the default stream, by rule 4."""
    for placement in (source, target):
        if not isinstance(placement, Replicate | Shard):
            raise InvalidArgumentError(
                f"a placement is Shard(axis) or Replicate(), not {placement!r}"
            )
    if source == target:
        return [Operation("c_identity", ops.c_identity, (x,), (out,), ring=ring)]
    operations = []
    if isinstance(source, Shard):
        axis = {"axis": source.axis}
        operations.append(Operation("all_gather", _gather, (x,), (out,), axis, ring, True))
        x = out
    if isinstance(target, Shard):
        operations.append(Operation("slice", _slice, (x,), (out,), {"axis": target.axis}, ring))
    return operations


def _gather(x: Tensor, group: GroupLike, axis: int) -> Tensor:
    return gather_along(operands(group, x=x), "x", x, axis)


def _slice(x: Tensor, group: GroupLike, axis: int) -> Tensor:
    return slice_along(operands(group, x=x), "x", x, axis)
