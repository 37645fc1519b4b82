"""Which cases to run, and running them."""

import contextlib
import dataclasses
import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

import refimpl
from refimpl.bench import host, operators, targets
from refimpl.bench.results import (
    BOTH,
    HEAD,
    LAYERS,
    LOSS,
    OPS,
    OURS,
    PEERS,
    SHARDED,
    SIMPLE,
    UNCHECKED,
    BenchCase,
    Failure,
    Measurement,
    Results,
    is_peer,
    title,
)
from refimpl.bench.timer import Timer
from refimpl.bench.workload import Workload, WrongResultError
from refimpl.device import DeviceContext
from refimpl.device.cpu import CpuDevice, usable_cores
from refimpl.dtypes import Array
from refimpl.errors import InvalidArgumentError

#: Each case, and the peers to race on it.
Plan = dict[BenchCase, Sequence[str]]
Progress = Callable[[str], object]
#: Each subject of a case, and what measures it.
Jobs = Iterator[tuple[str, Callable[[], Measurement | list[Measurement]]]]

#: ``spec`` works on a few rows in float64, on the host.
MAX_WIDTH = 1 << 24
#: The memory that the hungriest peer needs, and the rest of the machine, in sizes of the logits.
_ROOM = 12
_LIBRARIES = (
    "numba", "numba-cuda", "torch", "triton", "liger-kernel", "megatron-core", "cut-cross-entropy",
    "fla-core", "trl", "verl",
)  # fmt: skip


def usual_case(device: DeviceContext, op: str = LOSS) -> BenchCase:
    """Return the device's headline case, with fewer rows if its memory is small."""
    case = _headline(device.kind, op)
    while _ROOM * case.nbytes > _memory_bytes(device) and case.rows > 1:
        case = dataclasses.replace(case, rows=case.rows // 2)
    return case


def _headline(kind: str, op: str) -> BenchCase:
    if op == HEAD:
        return targets.GPU_HEAD if kind == "cuda" else targets.CPU_HEAD
    if op == LAYERS:
        return targets.GPU_LAYERS if kind == "cuda" else targets.CPU_LAYERS
    return dataclasses.replace(targets.GPU_CASE if kind == "cuda" else targets.CPU_CASE, op=op)


def full_plan(kind: str, peers: Sequence[str], op: str = LOSS) -> Plan:
    """Return every case of an operation that has a target on a device of this kind."""
    if kind == "cpu" or op not in (LOSS, HEAD):
        return {_headline(kind, op): peers}
    if op == HEAD:
        return {
            BenchCase(kind, rows, width, "bfloat16", op=op, hidden=hidden): (
                peers if (rows, hidden, width) in targets.HEAD_LIMITS else ()
            )
            for rows, hidden, width in (*targets.HEAD_LIMITS, *targets.HEAD_SCALING_SHAPES)
        }
    raced = (*targets.COPIES, *targets.EXTREME_SHAPES)
    plan: Plan = {BenchCase(kind, *shape, "bfloat16"): peers for shape in raced}
    for dtype, options in (("float16", False), ("float32", False), ("bfloat16", True)):
        plan.update({BenchCase(kind, *shape, dtype, options): () for shape in targets.COPIES})
    plan.update({BenchCase(kind, *shape, "bfloat16"): () for shape in targets.SCALING_SHAPES})
    return plan


def run(
    device: DeviceContext,
    plan: Plan,
    command: str,
    progress: Progress = lambda text: None,
    head_inputs: Sequence[Array] = (),
) -> Results:
    """Measure every case of ``plan``, and with the plain loss the cost of small calls to the host.

    ``head_inputs`` are a model's hidden states, weight and labels, in place of random ones.
    """
    for case in plan:
        _check_size(case, device)
    results = Results(command, {})
    progress("loading the peers")
    plan = {case: _available(case, peers, results) for case, peers in plan.items()}
    with_torch = any(peers or case.op in (HEAD, LAYERS) for case, peers in plan.items())
    first_plain, timer = next((case for case in plan if case.op == LOSS), None), Timer(device)
    with _beside_torch(device) if with_torch else contextlib.nullcontext():
        for case, peers in plan.items():
            if case.op == HEAD:
                jobs = _head_jobs(device, case, peers, timer, head_inputs)
            elif case.op == LAYERS:
                jobs = _layer_jobs(device, case, timer, results)
            else:
                jobs = _loss_jobs(device, case, peers, timer, case == first_plain)
            for subject, measure in jobs:
                progress(f"{case}: {title(subject)}")
                try:
                    found = measure()
                    results.measurements += found if isinstance(found, list) else [found]
                except Exception as error:
                    # A peer may fail in any way, and the others still count. Our bugs must show.
                    if not is_peer(subject) and not isinstance(error, WrongResultError):
                        raise
                    results.failures.append(Failure(case, subject, _first_line(error)))
                del measure  # With it go the case's tensors, before the next case makes its own.
    if first_plain is not None:
        progress("host time")
        _time_the_host(device, first_plain, with_torch, results)
    results.machine = describe({device.kind: device})
    return results


def _loss_jobs(
    device: DeviceContext,
    case: BenchCase,
    peers: Sequence[str],
    timer: Timer,
    with_check_cost: bool,
) -> Jobs:
    workload = Workload(device, case)
    subjects = [name for name in operators.SUBJECTS if name != BOTH or case.op == LOSS]
    subjects += (SHARDED, UNCHECKED) if with_check_cost else ()
    for subject in (*subjects, *((OURS, *peers) if peers else ())):
        yield subject, functools.partial(_measure, subject, workload, timer)


def _head_jobs(
    device: DeviceContext,
    case: BenchCase,
    peers: Sequence[str],
    timer: Timer,
    inputs: Sequence[Array],
) -> Jobs:
    from refimpl.bench import head

    workload = head.HeadWorkload(device, case, inputs)
    for subject, step in head.subjects(case, peers):
        yield subject, functools.partial(head.measure, subject, step, workload, timer)


def _layer_jobs(device: DeviceContext, case: BenchCase, timer: Timer, results: Results) -> Jobs:
    from refimpl.bench import layers

    yield "the parallel layers", functools.partial(layers.of_layers, case, timer)
    results.host_seconds |= layers.of_mappings(device.name)
    if device.kind == "cuda":
        try:
            results.host_seconds |= layers.of_mappings_on_ranks("nccl", 2)
        except (refimpl.RefimplError, RuntimeError) as error:  # No reason to lose the rest.
            results.missing["what needs NCCL"] = _first_line(error)


def _available(case: BenchCase, peers: Sequence[str], results: Results) -> list[str]:
    """Return those of ``peers`` that can race on a case, and note why any other cannot."""
    if case.op in (HEAD, LAYERS) and (reason := _why_missing(case.op, "eager", case.device)):
        raise InvalidArgumentError(f"{case.op} is measured through PyTorch, but {reason}")
    reasons = {p: _why_missing(case.op, p, case.device) for p in peers if p in OPS[case.op]}
    results.missing |= {PEERS[peer]: reason for peer, reason in reasons.items() if reason}
    return [peer for peer, reason in reasons.items() if not reason]


def _measure(subject: str, workload: Workload, timer: Timer) -> Measurement:
    if subject in operators.SUBJECTS:
        return operators.measure(subject, workload, timer)
    if subject in (SHARDED, UNCHECKED):
        return operators.measure_sharded(subject, workload, timer)
    from refimpl.bench import autograd

    return autograd.measure(subject, workload, timer)


def _why_missing(op: str, peer: str, kind: str) -> str | None:
    if find_spec("torch") is None:
        return "torch is not installed"
    import torch

    from refimpl.bench import peers

    if kind == "cuda" and not torch.cuda.is_available():
        return "this build of torch has no CUDA"
    return peers.why_missing(op, peer, kind)


@contextlib.contextmanager
def _beside_torch(device: DeviceContext) -> Iterator[None]:
    import torch

    from refimpl.bench.torch_group import torch_group

    if isinstance(device, CpuDevice):
        device.threads = torch.get_num_threads()
    with torch_group(device.kind, torch.distributed.HashStore()):
        yield


def _time_the_host(
    device: DeviceContext, case: BenchCase, with_torch: bool, results: Results
) -> None:
    """Time small calls; and ``refimpl.simple``, which like some of them needs ranks of its own."""
    if device.kind != "cuda":
        results.host_seconds |= host.of_debugging("local")
        return
    results.host_seconds |= host.of_operators(device)
    if with_torch:
        results.host_seconds |= host.of_autograd(device.name)
    try:
        # With one rank NCCL would launch nothing.
        results.host_seconds |= host.of_all_reduce("nccl", 2, with_torch)
        results.host_seconds |= host.of_debugging("nccl")
        results.measurements += refimpl.spawn(
            operators.measure_simple, 1, args=(case,), backend="nccl"
        )
    except WrongResultError as error:
        results.failures.append(Failure(case, SIMPLE, _first_line(error)))
    except (refimpl.RefimplError, RuntimeError) as error:  # No reason to lose the rest.
        results.missing["what needs NCCL"] = _first_line(error)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _check_size(case: BenchCase, device: DeviceContext) -> None:
    if case.width > MAX_WIDTH:
        raise InvalidArgumentError(f"{case} is too wide: rows may have {MAX_WIDTH} columns")
    # The logits, a copy for the peers to overwrite, and a gradient.
    needed, memory = 3 * case.nbytes + targets.BYTES_PER_ROW * case.rows, _memory_bytes(device)
    needed += 16 * case.hidden * (case.rows + case.width)  # A head's tensors, and their reference.
    needed += 32 * case.width**2 * (case.op == LAYERS)
    if needed > memory:
        raise InvalidArgumentError(
            f"{case} needs {needed >> 20} MiB, and {device.name} has {memory >> 20} MiB; "
            f"choose a smaller --shape"
        )


def _memory_bytes(device: Any) -> int:
    if device.kind == "cuda":
        return int(device.gpu.memory_bytes)
    return int(psutil.virtual_memory().total)


def describe(devices: dict[str, Any]) -> dict[str, str]:
    """Name the hardware behind these devices, by their kinds, and the libraries' versions."""
    machine = {"GPU": devices["cuda"].gpu.name} if "cuda" in devices else {}
    machine["CPU"] = f"{_processor()}, {usable_cores()} cores"
    if "cpu" in devices:
        machine["CPU"] += f", {devices['cpu'].threads} threads in use"
    versions = [f"Python {platform.python_version()}", f"refimpl {refimpl.__version__}"]
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return machine | {"Software": ", ".join(versions)}


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
