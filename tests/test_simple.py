"""``refimpl.simple`` against ``spec``: in the simulator on ``local``, and on a GPU over NCCL."""

import ast
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda, types

import refimpl
from refimpl import simple
from refimpl.jit import compiler  # noqa: F401 (it makes numba-cuda work with any NumPy)
from tests.accuracy import assert_loss_and_grad
from tests.ops.loss_data import FLOAT_NAMES, random_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size")


@pytest.fixture(scope="module", params=["local", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def step(group, logits, labels, upstream, cuts, options):
    start, stop = cuts[group.rank : group.rank + 2]
    x, y = group.device.array(logits[:, start:stop]), group.device.array(labels)
    results = simple.cross_entropy(x, y, group, vocab_start=start, upstream=upstream, **options)
    return [result.numpy() for result in results]


def solve(run, logits, labels, upstream, cuts, **options):
    results = run(step, len(cuts) - 1, logits, labels, upstream, cuts, options)
    losses, grads = zip(*results, strict=True)
    assert len({loss.tobytes() for loss in losses}) == 1
    return losses[0], np.hstack(grads)


@pytest.mark.parametrize(  # The most ranks first: the last two sets stay up for the other tests.
    "cuts", [(0, 0, 20, 333, 700), (0, 300, 300, 700), (0, 1, 700), (0, 700)], ids=str
)
def test_uneven_empty_and_masked_shards(run, cuts):
    logits, _, upstream = random_problem((5, 700))
    labels = np.array([0, 699, 3, 333, 300])
    logits[1, :333] = -np.inf
    logits[3] += 1e6
    loss, grad = solve(run, logits, labels, upstream, cuts, ignore_index=3)
    assert_loss_and_grad(loss, grad, logits, labels, upstream, ignore_index=3)


@pytest.mark.parametrize("dtype", [name for name in FLOAT_NAMES if name != "float32"])
def test_each_type(run, dtype):
    logits, labels, _ = random_problem((3, 11), dtype)
    loss, grad = solve(run, logits, labels, None, (0, 11))
    assert grad.dtype == logits.dtype
    assert_loss_and_grad(loss, grad, logits, labels)


def test_a_nan_logit_or_a_label_in_no_shard_gives_nan(run):
    logits = np.zeros((4, 9), np.float32)
    logits[2, 0] = np.nan
    logits[3, :4] = np.nan, -np.inf, -np.inf, -np.inf
    loss, grad = solve(run, logits, np.array([9, -1, 5, 5]), None, (0, 4, 9))
    assert np.isnan(loss).all()
    assert np.isnan(grad).all()


def test_no_rows(run):
    loss, grad = solve(run, np.zeros((0, 9), np.float32), np.zeros(0, np.int64), None, (0, 4, 9))
    assert (loss.shape, grad.shape) == ((0,), (0, 9))


@pytest.mark.parametrize(
    ("labels", "upstream", "message"),
    [
        ([0], None, "need labels of shape"),
        ([[0], [1]], None, "labels.rows."),
        ([0, 1], 2, "upstream"),
    ],
)
def test_bad_arguments_are_refused(run, labels, upstream, message):
    with pytest.raises(refimpl.InvalidArgumentError, match=message):
        solve(run, np.zeros((2, 3), np.float32), labels, upstream, (0, 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_its_kernels_compile_to_float32_arithmetic(monkeypatch, dtype):
    from numba.cuda.np.numpy_support import from_dtype

    gpu = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    x, f, i = from_dtype(np.dtype(dtype))[:, :], types.float32, types.int64
    for kernel, signature in [
        (simple.local_stats_kernel, (f[:, :], x, i[:], i)),
        (simple.merge_ranks_kernel, (f[:], f[:, :], f[:, :, :], i[:], i)),
        (simple.backward_kernel, (x, x, i[:], f[:, :], f[:], i, i)),
    ]:
        ptx, _ = cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))
        assert "ex2.approx" in ptx
        assert ".f64" not in ptx


def test_it_imports_none_of_the_tuned_path():
    nodes = ast.walk(ast.parse(Path(simple.__file__).read_text()))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [name for name in modules if name.startswith(("refimpl.jit", "refimpl.kernels"))] == []
