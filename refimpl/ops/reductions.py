"""Paddle's older operators have one name for each reduction: ``c_allreduce_max`` and so on."""

from typing import Protocol

from refimpl.device import Tensor
from refimpl.ops.collectives import all_reduce, reduce
from refimpl.ops.ring import GroupLike


class AllReduce(Protocol):
    """``all_reduce`` with its reduction chosen."""

    def __call__(
        self,
        x: Tensor,
        group: GroupLike,
        *,
        out: Tensor | None = None,
        use_calc_stream: bool = True,
    ) -> Tensor: ...


class Reduce(Protocol):
    """``reduce`` with its reduction chosen."""

    def __call__(
        self,
        x: Tensor,
        group: GroupLike,
        root: int = 0,
        *,
        out: Tensor | None = None,
        use_calc_stream: bool = True,
    ) -> Tensor | None: ...


def _all_reduce_by(op: str) -> AllReduce:
    def operator(
        x: Tensor, group: GroupLike, *, out: Tensor | None = None, use_calc_stream: bool = True
    ) -> Tensor:
        return all_reduce(x, group, op, out=out, use_calc_stream=use_calc_stream)

    operator.__name__ = operator.__qualname__ = f"c_allreduce_{op}"
    operator.__doc__ = f"Return the {op} of ``x`` over the ranks. ``out=x`` does it in place."
    return operator


def _reduce_by(op: str) -> Reduce:
    def operator(
        x: Tensor,
        group: GroupLike,
        root: int = 0,
        *,
        out: Tensor | None = None,
        use_calc_stream: bool = True,
    ) -> Tensor | None:
        return reduce(x, group, op, root, out=out, use_calc_stream=use_calc_stream)

    operator.__name__ = operator.__qualname__ = f"c_reduce_{op}"
    operator.__doc__ = f"Return the {op} of ``x`` on the root. Other ranks get ``out``, untouched."
    return operator


c_allreduce_sum = _all_reduce_by("sum")
c_allreduce_max = _all_reduce_by("max")
c_allreduce_min = _all_reduce_by("min")
c_allreduce_prod = _all_reduce_by("prod")
c_allreduce_avg = _all_reduce_by("avg")
c_reduce_sum = _reduce_by("sum")
c_reduce_max = _reduce_by("max")
c_reduce_min = _reduce_by("min")
c_reduce_prod = _reduce_by("prod")
