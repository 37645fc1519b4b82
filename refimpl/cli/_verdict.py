"""What ``demo`` and ``loss`` report: what each rank held, and whether the answer is right."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.cli._sharded import Inputs, Shard
from refimpl.dtypes import Array
from refimpl.errors import InvalidArgumentError


class Check(NamedTuple):
    """One line of the verdict."""

    passed: bool
    text: str


def same_bits(shards: Sequence[Shard]) -> Check:
    """Check that every rank has the same loss."""
    if len({shard.loss.tobytes() for shard in shards}) == 1:
        return Check(True, "every rank has the same loss, to the bit")
    return Check(False, "the ranks have different losses")


def against_definition(
    name: str, chunks: Iterable[tuple[int, Array]], inputs: Inputs, shards: Sequence[Shard]
) -> list[Check]:
    """Hold rank 0's loss and every rank's gradient to ``spec``, a chunk of whole rows at a time."""
    from refimpl.conformance.loss.bounds import Batch, Reference
    from refimpl.conformance.loss.problem import Problem

    widths = tuple(shard.stop - shard.start for shard in shards)
    batch = Batch.of(Problem(np.empty(0), inputs.labels, inputs.upstream, widths, inputs.options))
    actual = shards[0].loss
    loss, grad = _Worst("the loss"), _Worst("the gradient")
    total, total_bound = np.zeros(()), np.zeros(())
    for first, logits in chunks:
        rows = slice(first, first + len(logits))
        upstream = inputs.upstream[rows] if inputs.upstream.ndim else inputs.upstream
        problem = Problem(logits, inputs.labels[rows], upstream, widths, inputs.options)
        reference = Reference(problem, batch)
        if (undefined := np.flatnonzero(np.isnan(reference.grad).any(axis=1))).size:
            raise InvalidArgumentError(
                f"{name}: row {first + undefined[0]} has no loss, since it holds NaN or +inf, or "
                f"only -inf; to get NaN for such rows and the loss of the rest, pass --no-check"
            )
        loss_bound, grad_bound = reference.bounds()
        grad.add(np.hstack([s.grad[rows] for s in shards]), reference.grad, grad_bound, first)
        if actual.ndim:
            loss.add(actual[rows], reference.loss, loss_bound, first)
        else:
            total, total_bound = total + reference.loss, total_bound + loss_bound
    if not actual.ndim:
        loss.add(actual, total, total_bound, 0)
    return [loss.check(), grad.check()]


class _Worst:
    """The element of a tensor whose error is the largest share of its bound."""

    def __init__(self, tensor: str) -> None:
        self._tensor, self._share, self._element = tensor, 0.0, ""

    def add(self, actual: Array, expected: Array, bound: Array, first_row: int) -> None:
        from refimpl.conformance.loss.judge import shares

        share = shares(actual, expected, bound, actual.dtype)
        if share.max(initial=0) > self._share:
            at = np.unravel_index(share.argmax(), share.shape)
            place = f" at {[int(at[0]) + first_row, *map(int, at[1:])]}" if at else ""
            self._share = float(share[at])
            self._element = (
                f"{place} is {float(actual[at]):.9g}, not {expected[at]:.9g} within {bound[at]:.2g}"
            )

    def check(self) -> Check:
        if self._share > 1:
            return Check(False, self._tensor + self._element)
        used = f"{self._share:.1%} of its rounding bound"
        return Check(True, f"{self._tensor} matches the float64 definition, within {used}")


def print_ranks(shards: Sequence[Shard], labels: Array) -> None:
    """Show what each rank held, and a digest by which to compare their losses."""
    print(f"back end {shards[0].backend}, {counted(len(shards), 'rank')}\n")
    print(f"  rank  {'device':<7} {'columns':<18} labels owned  digest of the loss")
    for rank, shard in enumerate(shards):
        owned = ((shard.start <= labels) & (labels < shard.stop)).sum()
        columns = f"[{shard.start}, {shard.stop})"
        digest = hashlib.sha256(shard.loss.tobytes()).hexdigest()[:12]
        print(f"  {rank:>4}  {shard.device:<7} {columns:<18} {owned:>12}  {digest}")
    print()


def print_checks(checks: Sequence[Check]) -> int:
    """Show the verdict, and return the exit status."""
    for check in checks:
        print(f"{'ok' if check.passed else 'FAILED':<7} {check.text}")
    return int(not all(check.passed for check in checks))


def counted(count: int, noun: str) -> str:
    """Say ``1 row`` or ``2 rows``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
