"""Which cases to run, and running them."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import refimpl
from refimpl.bench import host, operators, targets
from refimpl.bench.clock import Clock
from refimpl.bench.problem import Problem, WrongResultError
from refimpl.bench.results import OURS, PEERS, Case, Failure, Measurement, Results
from refimpl.device import DeviceContext
from refimpl.device.cpu import CpuDevice, usable_cores
from refimpl.errors import InvalidArgumentError

#: Each case, and the peers to race on it.
Plan = dict[Case, Sequence[str]]

#: ``spec`` works on a few rows in float64, on the host.
MAX_WIDTH = 1 << 24
_LIBRARIES = ("numba", "numba-cuda", "torch", "triton", "liger-kernel", "megatron-core")


def full_plan(kind: str, peers: Sequence[str]) -> Plan:
    """Return every case that has a target."""
    plan: Plan = {}
    if kind == "cuda":
        for shape in (*targets.COPIES, *targets.EXTREME_SHAPES):
            plan[Case(kind, *shape, "bfloat16")] = peers
        for dtype, options in (("float16", False), ("float32", False), ("bfloat16", True)):
            plan.update({Case(kind, *shape, dtype, options): () for shape in targets.COPIES})
        plan.update({Case(kind, *shape, "bfloat16"): () for shape in targets.SCALING_SHAPES})
    plan[targets.CPU_CASE] = [peer for peer in peers if peer == "eager" or kind == "cpu"]
    return plan


def run(plan: Plan, command: str, progress: Callable[[str], object] = lambda text: None) -> Results:
    """Measure every case of ``plan``, and on a GPU the cost of small calls to the host."""
    results = Results(command, {})
    with contextlib.ExitStack() as stack:
        kinds = dict.fromkeys(case.device for case in plan)
        devices = {kind: stack.enter_context(refimpl.open_device(kind)) for kind in kinds}
        for case in plan:
            _check_size(case, devices[case.device])
        raced: Plan = {}
        for kind, device in devices.items():
            mine: Plan = {case: peers for case, peers in plan.items() if case.device == kind}
            raced.update(_run_on(device, mine, results, progress))
        if "cuda" in devices:
            progress("host time")
            with_torch = any(peers for case, peers in raced.items() if case.device == "cuda")
            results.host_seconds = _host_seconds(devices["cuda"], with_torch, results.missing)
        results.machine = _describe(devices)
    return results


def _run_on(
    device: DeviceContext, plan: Plan, results: Results, progress: Callable[[str], object]
) -> Plan:
    """Add the measurements to ``results``, and return the plan without the missing peers."""
    for peer in dict.fromkeys(peer for peers in plan.values() for peer in peers):
        if reason := _why_missing(peer, device.kind):
            results.missing[PEERS[peer]] = reason
            plan = {case: [p for p in peers if p != peer] for case, peers in plan.items()}
    clock = Clock(device)
    with _beside_torch(device) if any(plan.values()) else contextlib.nullcontext():
        for case, peers in plan.items():
            problem = Problem(device, case)
            for subject in (*operators.SUBJECTS, *((OURS, *peers) if peers else ())):
                progress(f"{case}: {PEERS.get(subject, subject)}")
                try:
                    results.measurements.append(_measure(subject, problem, clock))
                except Exception as error:
                    # A peer may fail in any way, and the others still count. Our bugs must show.
                    if subject not in PEERS and not isinstance(error, WrongResultError):
                        raise
                    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                    results.failures.append(Failure(case, subject, reason))
            del problem  # Before the next one takes its memory.
    return plan


def _measure(subject: str, problem: Problem, clock: Clock) -> Measurement:
    if subject in operators.SUBJECTS:
        return operators.measure(subject, problem, clock)
    from refimpl.bench import autograd

    return autograd.measure(subject, problem, clock)


def _why_missing(peer: str, kind: str) -> str | None:
    if find_spec("torch") is None:
        return "torch is not installed"
    import torch

    from refimpl.bench import peers

    if kind == "cuda" and not torch.cuda.is_available():
        return "this build of torch has no CUDA"
    return peers.why_missing(peer, kind)


@contextlib.contextmanager
def _beside_torch(device: DeviceContext) -> Iterator[None]:
    import torch

    from refimpl.bench.torch_group import torch_group

    if isinstance(device, CpuDevice):
        device.threads = torch.get_num_threads()
    with torch_group(device.kind, torch.distributed.HashStore()):
        yield


def _host_seconds(
    gpu: DeviceContext, with_torch: bool, missing: dict[str, str]
) -> dict[str, float]:
    found = host.of_operators(gpu)
    if with_torch:
        found |= host.of_autograd(gpu.name)
    try:
        # With one rank NCCL would launch nothing.
        found |= host.of_all_reduce("nccl", 2, with_torch)
    except refimpl.BackendUnavailableError as error:
        missing["group.all_reduce"] = str(error)
    return found


def _check_size(case: Case, device: Any) -> None:
    if case.width > MAX_WIDTH:
        raise InvalidArgumentError(f"{case} is too wide: rows may have {MAX_WIDTH} columns")
    if device.kind == "cuda":
        memory = device.gpu.memory_bytes
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # The logits, a copy for the peers to overwrite, and a gradient.
    needed = 3 * case.nbytes + targets.BYTES_PER_ROW * case.rows
    if needed > memory:
        raise InvalidArgumentError(
            f"{case} needs {needed >> 20} MiB, and {device.name} has {memory >> 20} MiB; "
            f"choose a smaller --shape"
        )


def _describe(devices: dict[str, Any]) -> dict[str, str]:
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
