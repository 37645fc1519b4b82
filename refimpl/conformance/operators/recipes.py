"""The trials of tensor-parallel operators. A method returns its result and its input's gradient."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import ml_dtypes
import numpy as np

from refimpl.conformance.collectives.mistakes import of_sequence
from refimpl.conformance.collectives.trial import (
    LATE_SECONDS,
    Output,
    Recipe,
    Trial,
    TrialContext,
    describe_layouts,
    describe_values,
    fitted,
)
from refimpl.conformance.collectives.values import Draw, Values, extreme, non_finite, plain
from refimpl.conformance.isolation.messages import View
from refimpl.conformance.operators import mistakes
from refimpl.dtypes import Array
from refimpl.spec import operators as spec

#: For each: the axis of its input that the ranks divide, and which tensor all ranks hold whole.
OPERATORS = {
    "c_concat": (None, "upstream"),
    "c_split": (-1, "x"),
    "c_identity": (None, "x"),
    "mp_allreduce_sum": (None, "upstream"),
    "c_allgather": (None, None),
    "c_reducescatter": (0, None),
    "alltoall": (0, None),
}
#: The arguments that an operator may overwrite. Megatron's, like Paddle's, may sum in place.
_SCRATCH = {
    **dict.fromkeys(("mp_allreduce_sum", "c_reducescatter"), (0,)),
    **dict.fromkeys(("c_identity", "c_allgather"), (1,)),
    "sync_batch_norm": (1, 2),
}
_LEAKS = "lets NaN into other rows of an embedding, as multiplying by a mask does"


class OperatorStep(NamedTuple):
    """One call: each rank's tensors by name, its other arguments, and its results."""

    tensors: dict[str, list[Array]]
    extra: Sequence[tuple[float, ...]]
    outputs: Sequence[Output]


@dataclass(frozen=True)
class OperatorRecipe(Recipe):
    """One call of an operator, or several in a row, whose results are read after the last."""

    values: Values = plain
    x_layout: str = "contiguous"
    upstream_layout: str = "contiguous"
    calls: int = 1
    #: Whether each call's tensors are copied into those of the first. A result may be a view of
    #: them, so only the last is judged.
    reuse: bool = False

    def _step(self, trial: Trial, turn: int) -> OperatorStep:
        raise NotImplementedError

    def _split_sizes(self, uneven: tuple[int, ...], ranks: int) -> list[int]:
        """Return each rank's size along axis 0: its rows of a table, or its batch."""
        return [max(0, self.shape[0] + uneven[rank % len(uneven)]) for rank in range(ranks)]

    def _trial(self, brief: str, more: str, context: TrialContext, **layouts: str) -> Trial:
        title = brief + more + describe_layouts(**layouts) + describe_values(self.values)
        title += f", called {self.calls} times" * (self.calls > 1)
        trial = Trial(title + " on the same tensors" * self.reuse, context, brief)
        steps = [self._step(trial, turn) for turn in range(self.calls)]
        first: list[list[View]] = []
        for turn, step in enumerate(steps):
            if self.calls > 1 and turn % 37 == 1:
                trial.delay(turn % trial.ranks, LATE_SECONDS / 5)
            tag = turn or ""
            views = [trial.place(f"{k}{tag}", v, layouts[k]) for k, v in step.tensors.items()]
            for index in _SCRATCH.get(self.method, ()):
                trial.scratch(views[index])
            if self.reuse and first:
                for live, source in zip(first, views, strict=True):
                    trial.copy(trial.scratch(live), source)
                views = first
            first = first or views
            for rank, tensors in enumerate(zip(*views, strict=True)):
                trial.call(rank, self.method, *tensors, *step.extra[rank])
            for index, output in enumerate(step.outputs):
                if self.calls > 1:
                    known = partial(of_sequence, [s.outputs[index] for s in steps], turn)
                    output = output._replace(mistakes=known, call=f"call {turn + 1}")
                if turn == self.calls - 1 or not self.reuse:
                    name = f"{output.name}{tag}"
                    trial.outputs.append(output._replace(name=name, places=(turn, index)))
        return trial


@dataclass(frozen=True)
class OperatorCalls(OperatorRecipe):
    """An operator that communicates. ``shape`` is that of a block."""

    traits: ClassVar = {
        "x_layout": "with a plain x",
        "upstream_layout": "with a plain upstream",
        "values": "with plain values",
        "calls": "as a single call",
    }

    def build(self, context: TrialContext) -> Trial:
        brief = f"{self.method} with x of shape {list(self._x_shape(context.ranks, 0))}"
        trial = self._trial(brief, "", context, x=self.x_layout, upstream=self.upstream_layout)
        trial.may_refuse = trial.may_refuse or "empty tensors" * (0 in self.shape)
        return trial

    def _x_shape(self, ranks: int, turn: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if turn % 4 == 2 and not self.reuse:  # As many elements, in another shape.
            shape.reverse()
        if (axis := OPERATORS[self.method][0]) is not None:
            shape[axis] *= ranks
        return tuple(shape)

    def _step(self, trial: Trial, turn: int) -> OperatorStep:
        def draw(name: str, shape: tuple[int, ...], layout: str) -> list[Array]:
            drawn = fitted(trial.draw(self.values, shape), layout)
            return drawn[:1] * trial.ranks if name == OPERATORS[self.method][1] else drawn

        def output(name: str, operator: Any, xs: list[Array], layout: str) -> Output:
            with np.errstate(invalid="ignore"):
                right = [one.astype(trial.dtype) for one in operator(xs)]
            return Output(name, [], right, partial(mistakes.of_operator, operator, xs, layout))

        xs = draw("x", self._x_shape(trial.ranks, turn), self.x_layout)
        out = output("out", getattr(spec, self.method), xs, self.x_layout)
        upstreams = draw("upstream", np.shape(out.expected[0]), self.upstream_layout)  # type: ignore[arg-type]
        grad = output("grad", getattr(spec, f"{self.method}_grad"), upstreams, self.upstream_layout)
        return OperatorStep({"x": xs, "upstream": upstreams}, [()] * trial.ranks, (out, grad))


@dataclass(frozen=True)
class Lookups(OperatorRecipe):
    """``c_embedding``. ``shape`` is that of a shard of the table, and ``x`` is the table."""

    #: The shape of ``ids``. With none, every id but one is looked up, and each shard's edges
    #: three times.
    positions: tuple[int, ...] = ()
    #: How many distinct ids they hold, at most. 0 is any.
    distinct: int = 0
    #: Whether the upstream gradient is the same at every position, so that its sums only grow.
    constant: bool = False
    ids_layout: str = "contiguous"
    ids_type: str = "int64"
    #: Added to the shards' rows, in turn.
    uneven: tuple[int, ...] = (0,)
    #: The id of the first row of rank 0.
    first_id: int = 0

    traits: ClassVar = {
        "x_layout": "with a plain table",
        "ids_layout": "with plain ids",
        "upstream_layout": "with a plain upstream",
        "ids_type": "with int64 ids",
        "values": "with plain values",
        "uneven": "with even shards",
        "first_id": "with ids from 0",
        "calls": "as a single call",
    }

    def build(self, context: TrialContext) -> Trial:
        heights = self._split_sizes(self.uneven, context.ranks)
        more = f", rows {heights}" * (len(set(heights)) > 1)
        more += f", {self.ids_type} ids of shape {list(self.positions)}" * bool(self.positions)
        more += f" with {self.distinct} distinct" * bool(self.distinct)
        more += f", from id {self.first_id}" * bool(self.first_id)
        brief = f"c_embedding with shards of shape {list(self.shape)}"
        layouts = {"table": self.x_layout, "ids": self.ids_layout, "upstream": self.upstream_layout}
        trial = self._trial(brief, more, context, **layouts)
        unusual = {
            "empty tensors": 0 in (*heights, *self.shape, *self.positions),
            "int32 ids": self.ids_type == "int32",
            "a first shard that does not start at id 0": self.first_id > 0,
            "uneven shards": len(set(heights)) > 1,
        }
        trial.may_refuse = trial.may_refuse or next((k for k in unusual if unusual[k]), "")
        return trial

    def siblings(self, ranks: int) -> Iterator[Self]:
        yield self  # More rows would spread the ids out.
        yield replace(self, values=plain, constant=False, positions=(), distinct=0)

    def _ids(self, trial: Trial, starts: Array) -> Array:
        spans = [(a, b - 1) for a, b in itertools.pairwise(starts) if a < b]
        edges = [edge for span in spans for edge in span]
        if not self.positions:
            others = sorted(set(range(starts[-1])) - set(edges))[1:]
            ids = np.array(3 * edges + 2 * others, np.int64)
            return trial.random.permutation(ids).reshape(2, -1)
        pool = trial.random.permutation(starts[-1])[: self.distinct or None]
        ids = pool[trial.random.randint(len(pool), size=math.prod(self.positions))]
        if not self.distinct and len(edges) <= len(ids):
            ids[: len(edges)] = edges
        return trial.random.permutation(ids).reshape(self.positions)

    def _step(self, trial: Trial, turn: int) -> OperatorStep:
        heights, width = self._split_sizes(self.uneven, trial.ranks), self.shape[1]
        starts = np.cumsum([0, *heights])
        (ids,) = fitted([self._ids(trial, starts)], self.ids_layout)
        drawn = trial.draw(self.values, (max(heights), width))
        tables = fitted([t[:n] for t, n in zip(drawn, heights, strict=True)], self.x_layout)
        repeats = max(6, int(np.bincount(ids.reshape(-1)).max(initial=0)))
        info, shape = ml_dtypes.finfo(trial.dtype), (*ids.shape, width)
        # Past this many terms, no sum is exact in the type. It must be made in a wider one.
        rounds = self.constant or repeats > 2**info.nmant
        if rounds:  # Each column has one number, with as many digits as bfloat16.
            digits = trial.random.randint(128, 256, width)
            upstream = np.broadcast_to(digits / 1024, shape).astype(trial.dtype)
        else:  # The positions take the place of the ranks, as what is summed.
            kind = self.values if self.values in (extreme, non_finite) else plain
            request = Draw(
                trial.random, trial.dtype, (trial.ranks * ids.size, width), "sum", repeats
            )
            upstream = kind(request)[: ids.size].reshape(shape)
        (upstream,) = fitted([upstream], self.upstream_layout)
        with np.errstate(invalid="ignore"):
            rows, grads = (
                spec.c_embedding(tables, ids),
                spec.c_embedding_grad(tables, ids, upstream),
            )
        known = partial(mistakes.of_embedding_grad, tables, ids, upstream)
        out, grad = Output("out", [], rows), Output("grad", [], grads, known)
        if rounds:  # One rounding is needed. This allows for a few partial sums that round too.
            grad = grad._replace(bounds=[2 * float(info.eps) * np.abs(g) for g in grads])
        if self.values is non_finite:
            out = out._replace(conventions=[(_LEAKS, [one * np.nan for one in rows])])
            grad = grad._replace(conventions=[(_LEAKS, [one * np.nan for one in grads])])
        given = (ids + self.first_id).astype(self.ids_type)
        tensors = {
            "table": tables,
            "ids": [given] * trial.ranks,
            "upstream": [upstream] * trial.ranks,
        }
        extra = [(start,) for start in (starts[:-1] + self.first_id).tolist()]
        return OperatorStep(tensors, extra, (out, grad))
