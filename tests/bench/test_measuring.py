"""What the benchmark measures, and what it refuses to time. No test here judges a speed."""

from dataclasses import replace

import numpy as np
import pytest

from refimpl import InvalidArgumentError, dtypes, ops
from refimpl.bench import host, operators, peers, suite, targets, timer
from refimpl.bench.losses import LOSSES
from refimpl.bench.results import (
    BACKWARD,
    BOTH,
    COPY,
    FORWARD,
    HEAD,
    INTO_FLOAT32,
    OPS,
    OURS,
    PRODUCTS,
    SHARDED,
    THEIR_ALL_REDUCE,
    UNCHECKED,
    BenchCase,
)
from refimpl.bench.workload import Workload, WrongResultError

ROWS, WIDTH = 64, 4096


@pytest.fixture
def case(device, monkeypatch):
    monkeypatch.setattr(timer, "_SECONDS", 0)
    monkeypatch.setattr(suite, "_time_the_host", lambda *arguments: None)
    return BenchCase(device.kind, ROWS, WIDTH, "float32")


def test_each_subject_is_checked_timed_and_weighed(device, case):
    results = suite.run(device, {case: ["eager"]}, "a test")
    found = results.by_case()[case]
    assert [*found] == [COPY, FORWARD, BACKWARD, BOTH, SHARDED, UNCHECKED, OURS, "eager"]
    assert not results.failures
    assert all(0 < it.device_seconds < 10 and 0 < it.wall_seconds < 10 for it in found.values())
    assert all(0 < it.error < 1e-5 for name, it in found.items() if name != COPY)
    # The gradient, and little else. Eager PyTorch also keeps the log-softmax and its gradient.
    sizes = {name: round(it.peak_bytes / case.nbytes, 1) for name, it in found.items()}
    assert sizes.pop(SHARDED) == sizes.pop(UNCHECKED) == 0
    assert sizes == {COPY: 1, FORWARD: 0, BACKWARD: 1, BOTH: 1, OURS: 1, "eager": 3}
    assert "numba " in results.machine["Software"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", [*LOSSES][1:])
def test_each_other_loss_is_checked_and_timed(device, case, op):
    case = replace(case, op=op)
    results = suite.run(device, {case: ["eager"]}, "a test")
    found = results.by_case()[case]
    assert [*found] == [COPY, FORWARD, BACKWARD, *([OURS, "eager"] if OPS[op] else [])]
    assert all(0 < it.error < 1e-5 for name, it in found.items() if name != COPY)


@pytest.mark.exhaustive
def test_each_setting_of_the_head_is_checked_timed_and_weighed(device, case):
    case = replace(case, rows=1024, width=512, op=HEAD, hidden=8)
    results = suite.run(device, {case: ["eager"]}, "a test")
    found = results.by_case()[case]
    assert not results.failures
    assert all(0 < it.error < 1e-5 for name, it in found.items() if name != PRODUCTS)
    sizes = {name: it.peak_bytes / case.nbytes for name, it in found.items()}
    assert round(sizes["eager"]) == 3
    assert sizes[f"{OURS}, workspace of 1/16 of the logits"] < 1 / 8
    assert sizes[INTO_FLOAT32] > 1 / 4


def broken(x, y):
    raise RuntimeError("out of memory\nand much more")


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda x, y: peers.F.cross_entropy(x, y, reduction="sum"), "its loss is wrong"),
        (lambda x, y: peers.F.cross_entropy(2 * x - x.detach(), y), "its gradient is wrong"),
        (lambda x, y: peers.F.cross_entropy(x * np.nan, y), "the relative error is nan"),
        (broken, "out of memory"),
    ],
)
def test_a_peer_that_is_wrong_or_fails_is_named_and_not_timed(
    device, case, monkeypatch, loss, reason
):
    build = peers.build
    monkeypatch.setattr(
        peers, "build", lambda op, peer: loss if peer == "eager" else build(op, peer)
    )
    monkeypatch.setattr(operators, "SUBJECTS", ())
    results = suite.run(device, {case: ["eager"]}, "a test")
    ((subject, said),) = [(failure.subject, failure.reason) for failure in results.failures]
    assert subject == "eager"
    assert reason in said
    assert "\n" not in said
    assert [*results.by_case()[case]] == [SHARDED, UNCHECKED, OURS]


def test_a_peer_that_overwrites_its_logits_always_gets_fresh_ones(device, case, monkeypatch):
    sums = set()

    def overwriting(x, y):
        sums.add(x.detach()[0].sum().item())
        loss = peers.F.cross_entropy(x, y)
        x.data.zero_()
        return loss

    monkeypatch.setattr(peers, "build", lambda op, peer: overwriting)
    monkeypatch.setattr(operators, "SUBJECTS", ())
    assert not suite.run(device, {case: ["eager"]}, "a test").failures
    assert len(sums) == 1


def test_a_peer_that_is_absent_is_named(device, case, monkeypatch):
    monkeypatch.setitem(peers._FROM_LIBRARIES[case.op], "megatron", "no_such_library.loss:loss")
    results = suite.run(device, {case: ["megatron"]}, "a test")
    assert results.missing == {"Megatron": "no_such_library is not installed"}
    assert [*results.by_case()[case]] == [*operators.SUBJECTS, SHARDED, UNCHECKED]


def test_the_check_sees_a_lost_softmax_term_and_a_lost_last_row(device):
    workload = Workload(device, BenchCase(device.kind, 40, 131072, "bfloat16"))
    assert workload.period < 40
    result, grad = ops.cross_entropy_and_grad(workload.logits[-1], *workload.targets)
    assert workload.check(result.loss, grad) < 1e-3
    right = grad.numpy()
    for wrong in (np.where(right < 0, right, 0), right * (np.arange(40) < 39)[:, None]):
        with pytest.raises(WrongResultError, match="its gradient is wrong"):
            workload.check(result.loss, device.array(wrong, "bfloat16"))


def test_only_a_peer_may_round_a_float32_loss_to_the_logits_type(device):
    workload = Workload(device, BenchCase(device.kind, 4, 100, "bfloat16"))
    loss = ops.cross_entropy(workload.logits[0], *workload.targets).loss.numpy()
    rounded = device.array(loss.astype(dtypes.bfloat16), "float32")
    assert workload.check(rounded, None, peer=True) < 4e-3
    with pytest.raises(WrongResultError, match="its loss is wrong"):
        workload.check(rounded, None)


@pytest.mark.parametrize(
    ("rows", "width", "message"), [(1, 1 << 25, "too wide"), (1 << 40, 1024, "a smaller --shape")]
)
def test_a_case_that_cannot_fit_is_refused_first(device, case, rows, width, message):
    started = []
    plan = {case: (), BenchCase(device.kind, rows, width, "float32"): ()}
    with pytest.raises(InvalidArgumentError, match=message):
        suite.run(device, plan, "a test", started.append)
    assert not started


@pytest.mark.parametrize(("gibibytes", "shrunk_by"), [(80, 1), (2, 2)])
def test_the_usual_case_shrinks_to_fit(device, monkeypatch, gibibytes, shrunk_by):
    headline = targets.GPU_CASE if device.kind == "cuda" else targets.CPU_CASE
    memory = (gibibytes << 30) * headline.nbytes // targets.CPU_CASE.nbytes
    monkeypatch.setattr(suite, "_memory_bytes", lambda device: memory)
    usual = suite.usual_case(device)
    assert (usual.rows * shrunk_by, usual.width) == (headline.rows, headline.width)


def test_host_time_leaves_out_the_warm_up_and_the_draining(monkeypatch):
    now, costs = [0.0], iter([1000.0])
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + next(costs, seconds))

    found = timer.host_seconds({"quick": taking(1), "slow": taking(3)}, taking(500), batches=1)
    assert found == {"quick": 1, "slow": 3}


@pytest.mark.exhaustive
def test_each_small_call_gets_a_host_time(device):
    found = host.of_operators(device) | host.of_autograd(device.name)
    # Ranks that are threads cannot each have a torch.distributed group.
    backend, ranks = ("nccl", 2) if device.kind == "cuda" else ("local", 1)
    found |= host.of_all_reduce(backend, ranks, with_torch=True)
    found |= host.of_debugging(backend)
    assert {"ops.cross_entropy", "group.all_reduce", THEIR_ALL_REDUCE} < found.keys()
    assert "all_reduce on one rank, with debug=True" in found
    assert all(0 < seconds < 1 for seconds in found.values())
