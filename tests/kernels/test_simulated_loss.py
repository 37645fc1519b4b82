"""The shipped CUDA kernels, run from their own source in Numba's simulator against ``spec``."""

import numpy as np
import pytest

from refimpl import InvalidArgumentError, ops
from refimpl.jit.simulator import TINY_GPU, SimulatedGpu
from refimpl.kernels.cross_entropy import launch_config
from refimpl.kernels.cross_entropy.options import LossOptions
from refimpl.ops.loss import forward
from refimpl.ops.loss_arguments import prepare
from tests.accuracy import assert_loss_and_grad
from tests.ops.loss_data import (
    FLOAT_NAMES,
    check_between_guards,
    check_both_ways,
    hard_rows,
    in_one_call,
    random_problem,
)

EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0, "logit_scale": 0.7}


@pytest.fixture
def gpu():
    with SimulatedGpu() as device:
        yield device


@pytest.fixture
def share_rows(monkeypatch):
    """Choose a row's threads and blocks, so that short rows take the paths of long ones."""

    def choose(threads, blocks):
        for name in ("forward", "backward", "forward_backward"):

            def configure(gpu, rows, vectors, can_stage, name=name):
                how = name != "backward", can_stage and name == "forward_backward"
                return launch_config.lay_out(rows, vectors, threads, blocks, *how)

            monkeypatch.setattr(launch_config, name, configure)

    return choose


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
def test_short_rows_at_every_alignment(gpu, dtype):
    logits, labels, upstream = random_problem((4, 75), dtype)
    labels[:2] = 0, 74
    check_between_guards(gpu, logits, labels, upstream, offset=1, gap=2)


@pytest.mark.parametrize(
    ("threads", "blocks"),
    [(4, 1), (8, 1), (64, 1), (8, 4), pytest.param(64, 2, marks=pytest.mark.exhaustive)],
)
def test_each_way_of_sharing_a_row(gpu, share_rows, threads, blocks):
    share_rows(threads, blocks)
    logits, labels, upstream = random_problem((2, 701))
    labels[:] = 660, 2
    options = {"label_smoothing": 0.1, "vocab_size": 680}
    check_between_guards(gpu, logits, labels, upstream, offset=1, gap=0, **options)


def test_hard_values(gpu):
    check_both_ways(gpu, *hard_rows(40, "float32"))


def test_every_option_and_a_mean(gpu):
    logits, labels, _ = random_problem((5, 33), "bfloat16")
    weight = np.linspace(0, 2, 33, dtype=np.float32)
    check_both_ways(gpu, logits, labels, class_weight=weight, reduction="mean", **EVERY_OPTION)


def test_transposed_logits(gpu):
    logits, labels, _ = random_problem((3, 20))
    result, grad = in_one_call(gpu.array(logits.T).transpose(), gpu.array(labels))
    assert_loss_and_grad(result.loss.numpy(), grad.numpy(), logits, labels)


def test_a_gpu_without_clusters_or_staging_reads_the_row_twice():
    logits, labels, _ = random_problem((2, 90))
    with SimulatedGpu(TINY_GPU._replace(capability=(7, 5))) as old:
        check_between_guards(old, logits, labels, None, offset=3, gap=0)


@pytest.mark.parametrize("call", [ops.cross_entropy, ops.cross_entropy_and_grad])
@pytest.mark.parametrize(("width", "label"), [(9, 9), (9, -(2**63)), (9, 2**63 - 1), (0, 0)])
def test_a_bad_label_is_reported_and_reads_nothing_outside_its_row(gpu, call, width, label):
    buffer, loaded = gpu.array(np.ones((3, 16), np.float32)), set()
    gpu.on_load = lambda address, nbytes: loaded.update(range(address, address + nbytes, 4))
    call(buffer[:2, :width], gpu.array([-100, label]))
    with pytest.raises(InvalidArgumentError, match=f"row 1 has label {label},"):
        gpu.synchronize()
    read = [at for at in range(buffer.size) if buffer.address + 4 * at in loaded]
    assert read == [*range(16, 16 + width)]


def test_shards_are_merged(gpu):
    logits, labels, upstream = random_problem((4, 50))
    options, starts, y = LossOptions(**EVERY_OPTION), (0, 21, 21), gpu.array(labels)
    shards = [
        prepare(
            gpu.array(part), y, None, options._replace(vocab_start=starts[rank]), rank, len(starts)
        )
        for rank, part in enumerate(np.split(logits, starts[1:], axis=1))
    ]

    def all_gather(out, _):
        for rank, shard in enumerate(shards):
            out.device.copy(out[rank : rank + 1], shard.local_stats())

    results = [forward(shard, all_gather) for shard in shards]
    grad = np.hstack([ops.cross_entropy_grad(result, upstream).numpy() for result in results])
    assert_loss_and_grad(results[2].loss.numpy(), grad, logits, labels, upstream, **EVERY_OPTION)


def test_a_mig_slice_gets_no_cluster():
    whole = TINY_GPU._replace(name="NVIDIA H100", multiprocessors=16)
    for gpu, clustered in ((whole, True), (whole._replace(name="NVIDIA H100 MIG 1g.10gb"), False)):
        for configure in (launch_config.forward, launch_config.forward_backward):
            assert configure(gpu, 1, 30_000, True).config.clustered == clustered
