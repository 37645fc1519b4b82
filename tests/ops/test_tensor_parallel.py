"""A small tensor-parallel model, made of the operators, against PyTorch's unsharded one.

It has a vocabulary-parallel embedding, a column- and a row-parallel layer with the shards passed
between them, the same two with a whole tensor between them, and a vocabulary-parallel head.
refimpl has no matrix product, so those are NumPy's.
"""

import numpy as np
import pytest

from refimpl import ops
from tests.comm.values import RANKS

VOCAB, WIDTH, HIDDEN, TOKENS = 24, 5, 12, 9
#: Each weight's shape, and the axis along which it is sharded.
LAYOUT = {
    "table": ((VOCAB, WIDTH), 0),
    "up": ((WIDTH, HIDDEN), 1),
    "down": ((HIDDEN, WIDTH), 0),
    "spread": ((WIDTH, HIDDEN), 1),
    "collect": ((HIDDEN, WIDTH), 0),
    "head": ((WIDTH, VOCAB), 1),
}


def sharded(group, weights, ids, labels):
    w = {name: np.split(weights[name], group.size, LAYOUT[name][1])[group.rank] for name in LAYOUT}
    array, grads = group.device.array, {}

    def call(operator, x):
        return operator(array(x), group).numpy()

    def column_parallel(name, x):
        x = call(ops.c_identity, x)

        def backward(upstream):
            grads[name] = x.T @ upstream
            return call(ops.c_identity_grad, upstream @ w[name].T)

        return x @ w[name], backward

    def row_parallel(name, x):
        def backward(upstream):
            upstream = call(ops.mp_allreduce_sum_grad, upstream)
            grads[name] = x.T @ upstream
            return upstream @ w[name].T

        return call(ops.mp_allreduce_sum, x @ w[name]), backward

    table, ids, labels = array(w["table"]), array(ids), array(labels)
    x = ops.mp_allreduce_sum(ops.c_embedding(table, ids, group), group).numpy()
    x, up = column_parallel("up", x)
    active = np.tanh(x)
    x, down = row_parallel("down", active)
    x, spread = column_parallel("spread", x)
    mirrored = call(ops.c_concat, x)[:, ::-1]  # This needs every rank's columns.
    x, collect = row_parallel("collect", call(ops.c_split, mirrored))
    logits, head = column_parallel("head", x)
    softmax, loss = ops.c_softmax_with_cross_entropy(array(logits), labels, group)

    g = head(ops.c_softmax_with_cross_entropy_grad(softmax, labels, None, group).numpy())
    g = call(ops.c_split_grad, collect(g))[:, ::-1]
    g = spread(call(ops.c_concat_grad, g))
    g = ops.mp_allreduce_sum_grad(array(up(down(g) * (1 - active**2))), group)
    grads["table"] = ops.c_embedding_grad(table, ids, g, group).numpy()
    return loss.numpy().sum(), grads


def unsharded(weights, ids, labels):
    torch = pytest.importorskip("torch")
    w = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
    x = torch.tanh(w["table"][ids] @ w["up"]) @ w["down"]
    logits = (x @ w["spread"]).flip(1) @ w["collect"] @ w["head"]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in w.items()}


@pytest.mark.parametrize("nranks", RANKS)
def test_the_loss_and_every_gradient_equal_the_unsharded_models(run, nranks):
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.5, shape) for name, (shape, _) in LAYOUT.items()}
    ids, labels = random.integers(VOCAB, size=(2, TOKENS)).tolist()
    ids[1], labels[2] = ids[0], -100

    losses, shards = zip(*run(sharded, nranks, weights, ids, labels), strict=True)
    loss, grads = unsharded(weights, ids, labels)
    np.testing.assert_allclose(losses, [loss] * nranks, 1e-13)
    for name, (_, axis) in LAYOUT.items():
        joined = np.concatenate([shard[name] for shard in shards], axis)
        np.testing.assert_allclose(joined, grads[name], 0, 1e-12, err_msg=name)
        assert np.abs(joined).max() > 0.1
