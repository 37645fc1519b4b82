"""The speed that refimpl holds itself to, and how a run compares. Each is a ratio within a run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from refimpl.bench.results import (
    BACKWARD,
    BOTH,
    COPY,
    EACH_TOKEN,
    EMPTY_STEP,
    FORWARD,
    HEAD,
    INTO_FLOAT32,
    LAYERS,
    LINEAR,
    LOSS,
    ONE_CALL,
    OUR_STEP,
    OURS,
    PARALLEL_PEERS,
    PEERS,
    PRODUCTS,
    SHARDED,
    THEIR_ALL_REDUCE,
    TOKEN_WEIGHTS,
    UNCHECKED,
    BenchCase,
    Measurement,
    Results,
    is_peer,
    title,
)

PASSES = (FORWARD, BACKWARD, BOTH)
#: For bfloat16 on a GPU, the time of each of the passes in copies of the logits.
COPIES = {
    (8192, 128256): (0.50, 1.08, 1.25),
    (4096, 262144): (0.50, 1.08, 1.25),
    (8192, 32768): (0.53, 1.08, 1.15),
    (8192, 50257): (0.56, 1.12, 1.30),
}
#: The same for the other losses, at the first of those shapes.
OTHER_COPIES = {
    "batch_invariant": (0.56, 1.10),
    "token_stats": (0.56, 1.12),
    "kl_divergence": (1.08, 1.60),
    "dense_labels": (1.08, 1.60),
    "weighted_ids": (0.53, 1.10),
}
#: For the head's rows, hidden size and width: wall time in bare products, and MiB beyond the
#: gradients. They are for a mean, for the same into a float32 gradient, and for each token.
HEAD_LIMITS = {
    (8192, 4096, 128256): ((1.05, 2100), (1.05, 600), (1.40, 256)),
    (32768, 2048, 151936): ((1.08, 1250), (1.08, 700), (1.40, 512)),
    (32768, 4096, 16032): ((1.04, 300), (1.04, 150), (1.40, 600)),
}
HEAD_SCALING_SHAPES = ((4096, 2048, 32768), (40960, 2048, 32768))
#: Other types, and smoothing with the z-loss, may take this much longer.
ALLOWANCE = 1.1
#: Few long rows, and many short ones.
EXTREME_SHAPES = ((16, 262144), (262144, 512))
SCALING_SHAPES = ((2048, 32768), (20480, 32768))
GPU_CASE = BenchCase("cuda", 8192, 128256, "bfloat16")
CPU_CASE = BenchCase("cpu", 1024, 50257, "float32")
GPU_HEAD = BenchCase("cuda", 8192, 128256, "bfloat16", op=HEAD, hidden=4096)
CPU_HEAD = BenchCase("cpu", 1024, 16384, "float32", op=HEAD, hidden=256)
GPU_LAYERS = BenchCase("cuda", 8192, 4096, "bfloat16", op=LAYERS)
CPU_LAYERS = BenchCase("cpu", 1024, 1024, "float32", op=LAYERS)
#: A parallel layer's step on one rank, over that of ``nn.Linear``.
OVER_LINEAR = 1.03
#: Memory beyond the gradient. A fixed part covers the allocator's rounding.
BYTES_PER_ROW, _FIXED_BYTES = 32, 4096
HOST_MICROSECONDS = 50
#: The host time of a step through autograd, over that of a Function which does nothing.
OVER_EMPTY_STEP = 1.6
#: What checking that the ranks agree may add to a forward pass.
CHECK_COST = 1.01

Found = dict[str, Measurement]


class TargetCheck(NamedTuple):
    """One target, and what was measured."""

    what: str
    where: str
    value: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        """Whether the value is on the right side of the limit."""
        return self.value >= self.limit if self.at_least else self.value <= self.limit


def judge(results: Results) -> list[TargetCheck]:
    """Compare the run with each target that it has the measurements for."""
    cases = results.by_case()
    verdicts = []
    for case, found in cases.items():
        if case.op == HEAD:
            verdicts += [*_against_products(case, found), *_frontier(case, found)]
            continue
        if case == GPU_LAYERS and LINEAR in found:
            for name in sorted(found.keys() - {LINEAR}):
                ratio = found[name].wall_seconds / found[LINEAR].wall_seconds
                verdicts.append(
                    TargetCheck(f"{name}, over {LINEAR}", str(case), ratio, OVER_LINEAR)
                )
        plain = cases.get(replace(case, options=False), {})
        verdicts += [*_against_copy(case, found, plain), *_against_peers(case, found)]
        if case.device == "cuda" and SHARDED in found and UNCHECKED in found:
            ratio = found[SHARDED].device_seconds / found[UNCHECKED].device_seconds
            verdicts.append(
                TargetCheck("sharded forward, over unchecked", str(case), ratio, CHECK_COST)
            )
    return [*verdicts, *_scaling(cases), *_memory(cases), *_host(results.host_seconds)]


def _against_copy(case: BenchCase, found: Found, plain: Found) -> Iterator[TargetCheck]:
    if case.device != "cuda" or case.dtype == "float64" or COPY not in found:
        return
    limits: tuple[float, ...] = COPIES.get((case.rows, case.width), ())
    if case.op != LOSS:
        is_usual = (case.rows, case.width) == (GPU_CASE.rows, GPU_CASE.width)
        limits = OTHER_COPIES.get(case.op, ()) if is_usual else ()
    for name, limit in zip(PASSES, limits, strict=False):
        if name in found and not case.options:
            copies = found[name].device_seconds / found[COPY].device_seconds
            limit *= 1 if case.dtype == "bfloat16" else ALLOWANCE
            yield TargetCheck(f"{name}, in copies", str(case), copies, limit)
        elif name in found and name in plain:
            ratio = found[name].device_seconds / plain[name].device_seconds
            yield TargetCheck(f"{name}, over the plain loss", str(case), ratio, ALLOWANCE)


def _against_peers(case: BenchCase, found: Found) -> Iterator[TargetCheck]:
    if OURS not in found:
        return
    ours, shape = found[OURS], (case.rows, case.width)
    speedups = {p: found[p].wall_seconds / ours.wall_seconds for p in PEERS if p in found}
    if replace(case, op=LOSS) == CPU_CASE and "eager" in found:
        yield TargetCheck("speed-up over PyTorch eager", str(case), speedups["eager"], 4, True)
    if (case.device, case.dtype) != ("cuda", "bfloat16"):
        return
    if shape in COPIES and speedups:
        yield TargetCheck(
            "speed-up over the fastest peer", str(case), min(speedups.values()), 1, True
        )
    if case == GPU_CASE and (parallel := [speedups[p] for p in PARALLEL_PEERS if p in found]):
        what = "speed-up over the fastest vocabulary-parallel peer"
        yield TargetCheck(what, str(case), min(parallel), 3, True)
    if shape in EXTREME_SHAPES and "compile" in found:
        on_gpu = found["compile"].device_seconds / ours.device_seconds
        yield TargetCheck("speed-up over torch.compile, by GPU time", str(case), on_gpu, 1, True)
        yield TargetCheck("speed-up over torch.compile", str(case), speedups["compile"], 1, True)


def _against_products(case: BenchCase, found: Found) -> Iterator[TargetCheck]:
    limits = HEAD_LIMITS.get((case.rows, case.hidden, case.width))
    if limits is None or (case.device, case.dtype) != ("cuda", "bfloat16") or PRODUCTS not in found:
        return
    settings = OURS, TOKEN_WEIGHTS, ONE_CALL, INTO_FLOAT32, EACH_TOKEN
    for name, (time, memory) in zip(settings, (limits[0], limits[0], *limits), strict=True):
        if name in found:
            ratio = found[name].wall_seconds / found[PRODUCTS].wall_seconds
            yield TargetCheck(f"{name}: time in bare products", str(case), ratio, time)
            yield TargetCheck(f"{name}: MiB", str(case), found[name].peak_bytes / 2**20, memory)


def _frontier(case: BenchCase, found: Found) -> Iterator[TargetCheck]:
    """Race each peer's setting with our fastest that is as small, and as accurate to two digits."""
    ours = [it for name, it in found.items() if name.startswith(OURS)]
    for name, theirs in found.items():
        if is_peer(name) and ours and case.device == "cuda":
            speedups = (
                theirs.wall_seconds / it.wall_seconds
                for it in ours
                if it.peak_bytes <= theirs.peak_bytes
                and float(f"{it.error:.2g}") <= float(f"{theirs.error:.2g}")
            )
            what = f"speed-up over {title(name)}, as small and as accurate"
            yield TargetCheck(what, str(case), max(speedups, default=0), 1, True)


def _scaling(cases: dict[BenchCase, Found]) -> Iterator[TargetCheck]:
    for case, few in cases.items():
        many = cases.get(replace(case, rows=10 * case.rows), {})
        for name in (OURS, EACH_TOKEN) if case.op == HEAD else PASSES:
            if name in few and name in many:
                ratio = many[name].device_seconds / few[name].device_seconds
                yield TargetCheck(f"{name}, time for ten times the rows", str(case), ratio, 11)


def _memory(cases: dict[BenchCase, Found]) -> Iterator[TargetCheck]:
    extras = [
        ((found[name].peak_bytes - case.nbytes - _FIXED_BYTES) / case.rows, str(case))
        for case, found in cases.items()
        for name in (BOTH, OURS)
        if name in found and (case.device, case.op) == ("cuda", LOSS) and case.dtype != "float64"
    ]
    if extras:
        most, where = max(extras)
        yield TargetCheck(
            "most bytes a row beyond the gradient", where, max(most, 0), BYTES_PER_ROW
        )


def _host(seconds: dict[str, float]) -> Iterator[TargetCheck]:
    for name, value in seconds.items():
        if name.startswith("ops."):
            yield TargetCheck("host time in microseconds", name, 1e6 * value, HOST_MICROSECONDS)
        elif name == OUR_STEP and EMPTY_STEP in seconds:
            ratio = value / seconds[EMPTY_STEP]
            yield TargetCheck("host time over an empty Function's", name, ratio, OVER_EMPTY_STEP)
        elif name != (theirs := name.replace("refimpl.torch", "Megatron")) and theirs in seconds:
            yield TargetCheck("host time over Megatron's", name, value / seconds[theirs], 1)
        elif name.startswith("group.") and THEIR_ALL_REDUCE in seconds:
            ratio = value / seconds[THEIR_ALL_REDUCE]
            yield TargetCheck("host time over torch.distributed's", name, ratio, 1)
