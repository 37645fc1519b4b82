"""No false alarms on sound libraries, and wrong collectives and operators are caught and named."""

import numpy as np
import pytest

from refimpl.conformance import check
from refimpl.conformance.adapters import own

# Our own loss compiles a kernel for each set of options, so it gets cases with none, and
# one with all. `refimpl check refimpl` runs them all.
CASES = ["shard-edges", "masked*", "large-offset", "uneven*", "empty*", "vocab*", "ignored-*"]
CASES += ["label-*", "everything"]


@pytest.mark.parametrize("name", ["refimpl", "refimpl-torch"])
def test_our_loss_passes_strictly(name, device):
    report = check(name, ranks=2, device=device.kind, cases=CASES, strict=True, timeout=200)
    assert report.ok, report
    assert report.counts["passed"] == len(report.results)


@pytest.mark.parametrize(
    "name",
    ["torch", "torch-loss-parallel", "torch-distributed", "refimpl-group", "refimpl-operators"],
)
def test_a_sound_library_passes(name):
    report = check(name, ranks=2)
    assert report.ok, report
    assert report.counts["passed"] >= 38


class RootIsZero(own.Group):
    def broadcast(self, out, x, root):
        super().broadcast(out, x, 0)


class MaxFromZero(own.Group):
    def all_reduce(self, out, x, op):
        super().all_reduce(out, np.maximum(x, 0) if op == "max" else x, op)


class WholeVectorsOnly(own.Group):
    def all_reduce(self, out, x, op):
        count = len(x) // 4 * 4
        super().all_reduce(out[:count], x[:count], op)


class OneTooMany(own.Group):
    def all_gather(self, out, x):
        super().all_gather(out, x)
        np.lib.stride_tricks.as_strided(out, (out.size + 1,))[-1] = 0


class OwnInputFirst(own.Group):
    def all_reduce(self, out, x, op):
        everyones = np.empty((self.group.size, len(x)), x.dtype)
        super().all_gather(everyones.reshape(-1), x)
        out[...] = np.roll(everyones, -self.group.rank, axis=0).sum(axis=0)


class NoBarrier(own.Group):
    def barrier(self):
        pass


class GathersOnTheWrongAxis(own.Operators):
    """As the gradient of c_split does in paddlepaddle 3.3.1."""

    def c_split(self, x, upstream):
        result, _ = super().c_split(x, upstream)
        joined, _ = super().c_allgather(upstream, np.concatenate([upstream] * self.group.size))
        return result, joined.numpy().reshape(x.shape)


@pytest.mark.parametrize(
    ("adapter", "case", "words"),
    [
        (RootIsZero, "broadcast", "matches: the root is always rank 0"),
        (MaxFromZero, "all-reduce-max", "matches: the reduction starts from 0"),
        (WholeVectorsOnly, "all-reduce-sum", "matches: the end of the output is not written"),
        (OneTooMany, "all-gather", "wrote outside out"),
        (OwnInputFirst, "all-reduce-same-bits", "results differ in their bits"),
        (NoBarrier, "barrier", "left the barrier before"),
        (GathersOnTheWrongAxis, "c-split", "matches: joined along the first axis, then reshaped"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_adapter_is_caught(adapter, case, words):
    report = check(adapter, ranks=3, cases=case)
    assert not report.ok
    assert words in str(report)
