"""Runs every CUDA kernel down each of its paths, for ``test_sanitizer.py`` to watch.

Each tensor has an allocation of its exact size, so one element too far is out of bounds.
"""

import sys

import numpy as np

import refimpl
from refimpl import ops
from refimpl.kernels import ladder
from refimpl.kernels.copy import copy_into
from refimpl.kernels.cross_entropy.options import LossOptions
from refimpl.kernels.scale import scale_into
from refimpl.ops.loss import forward
from refimpl.ops.loss_arguments import prepare
from tests.accuracy import assert_loss_and_grad
from tests.ops.family import KINDS, check, problem
from tests.ops.head import launch_every_kernel
from tests.ops.loss_data import check_both_ways, in_one_call, random_problem

# A row gets part of a warp, a warp, a block, a cluster, and a cluster that it does not fit in.
SHAPES = [(9, 1), (9, 75), (5, 4099), (3, 9001), (4, 50_257), (2, 262_147), (1, 2_100_001)]
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0, "logit_scale": 0.7}


def whole_rows(device):
    for shape in SHAPES:
        check_both_ways(device, *random_problem(shape, "bfloat16"))
    logits, labels, _ = random_problem((30, 50))
    result, grad = in_one_call(device.array(logits.T).transpose(), device.array(labels))
    assert_loss_and_grad(result.loss.numpy(), grad.numpy(), logits, labels)


def options(device):
    for rows, width in [(1100, 33), (33_000, 9), (4, 50_257)]:
        logits, labels, _ = random_problem((rows, width))
        labels[labels > 0] %= width - 5
        weight = np.linspace(0, 2, width - 5, dtype=np.float32)
        more = {"class_weight": weight, "vocab_size": width - 5, "reduction": "mean"}
        check_both_ways(device, logits, labels, **OPTIONS, **more)


def shards(device):
    logits, labels, _ = random_problem((4, 70_001), "bfloat16")
    starts, y = (0, 21, 21, 3000), device.array(labels)
    options = LossOptions()
    kernels = [
        prepare(
            device.array(part),
            y,
            None,
            options._replace(vocab_start=starts[rank]),
            rank,
            len(starts),
        )
        for rank, part in enumerate(np.split(logits, starts[1:], axis=1))
    ]

    def all_gather(out, _):
        for rank, shard in enumerate(kernels):
            out.device.copy(out[rank : rank + 1], shard.local_stats())

    results = [forward(shard, all_gather) for shard in kernels]
    grad = np.hstack([ops.cross_entropy_grad(result).numpy() for result in results])
    assert_loss_and_grad(results[0].loss.numpy(), grad, logits, labels)


def family(device):
    launch_every_kernel(device)
    for kind in KINDS:
        for shape in [(9, 75), (2, 70_001)]:
            arguments, options = problem(kind, shape)
            check(device, *arguments, **options, cuts=(21,), batch_invariant=kind == "stats")


def rungs(device):
    logits, labels, _ = random_problem((3, 1003), "bfloat16")
    for rung in ladder.RUNGS:
        ladder.cross_entropy(rung, device.array(logits), device.array(labels))


def casts(device):
    for width in (1, 769, 1003, 5000):
        wide, factor = device.array(np.ones((3, width), np.float32)), device.array(2, "float32")
        scale_into(narrow := device.empty(wide.shape, "bfloat16"), wide, factor)
        copy_into(wide[:, ::-1], narrow)
        assert (wide.numpy() == 2).all()


def operators(_):
    refimpl.spawn(_operators, 1)


def _operators(group):
    logits, labels, _ = random_problem((7, 1003))
    x, y = group.device.array(logits), group.device.array(labels % 7)
    softmax, loss = ops.c_softmax_with_cross_entropy(x, y, group)
    ops.c_softmax_with_cross_entropy_grad(softmax, y, loss, group)
    ops.c_split(ops.c_concat(x[:, 1:], group), group)
    ops.c_embedding_grad(x, y, ops.c_embedding(x, y, group), group)
    ops.p_norm_grad(x, ops.p_norm(x, group), group)
    for batch in (x, x.reshape(7, 17, 59), x.reshape(1, 1, 7021), x.reshape(1003, 7)):
        vectors = [group.device.array(np.ones(batch.shape[1], np.float32)) for _ in range(4)]
        out, _, _, *saved = ops.sync_batch_norm(batch, *vectors, group)
        ops.sync_batch_norm_grad(batch, vectors[2], *saved, out, group)
    ops.global_gather(ops.global_scatter(x, [3, 4], [3, 4], group), [3, 4], [3, 4], group)
    ops.cross_entropy_grad(ops.cross_entropy(x, y), group.device.array(np.ones(7, np.float16)))


PARTS = {f.__name__: f for f in (whole_rows, options, shards, family, rungs, casts, operators)}

if __name__ == "__main__":
    with refimpl.open_device("cuda") as gpu:
        PARTS[sys.argv[1]](gpu)
    print("the workout is done")
