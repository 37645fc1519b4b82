"""Small cases with known answers, each on the shards that it names."""

import json
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl import ops, spec
from tests.accuracy import assert_loss_and_grad

CASES = json.loads((Path(__file__).parents[1] / "data" / "cross_entropy.json").read_text())
GOOD = [name for name, case in CASES.items() if "error" not in case]


def inputs(name, dtype):
    case = CASES[name]
    logits = np.array([[float(x) for x in row] for row in case["logits"]], dtype)
    options = dict(case["options"])
    return logits, np.array(case["labels"]), options.pop("upstream", None), options


def sharded(group, logits, labels, upstream, widths, options):
    start = sum(widths[: group.rank])
    x = group.device.array(logits[:, start : start + widths[group.rank]])
    result = ops.cross_entropy(x, group.device.array(labels), group, vocab_start=start, **options)
    grad = ops.cross_entropy_grad(result, upstream)
    return result.loss.numpy(), grad.numpy()


@pytest.mark.parametrize("name", GOOD)
def test_spec_gives_the_known_answer(name):
    logits, labels, upstream, options = inputs(name, np.float64)
    loss, grad = spec.cross_entropy(logits, labels, upstream, **options)
    np.testing.assert_allclose(loss, CASES[name]["loss"], rtol=1e-14)
    np.testing.assert_allclose(grad, CASES[name]["grad"], rtol=1e-14)


@pytest.mark.parametrize("name", GOOD)
def test_sharded_loss_gives_the_known_answer(run, name):
    logits, labels, upstream, options = inputs(name, np.float32)
    widths = CASES[name]["widths"]
    losses, grads = zip(*run(sharded, 2, logits, labels, upstream, widths, options), strict=True)
    assert losses[0].tobytes() == losses[1].tobytes()
    np.testing.assert_allclose(losses[0], CASES[name]["loss"], rtol=1e-6)
    assert_loss_and_grad(losses[0], np.hstack(grads), logits, labels, upstream, **options)


@pytest.mark.parametrize("name", GOOD)
def test_one_kernel_gives_the_known_answer(device, name):
    logits, labels, upstream, options = inputs(name, np.float32)
    x, y = device.array(logits), device.array(labels)
    result, grad = ops.cross_entropy_and_grad(x, y, upstream=upstream, **options)
    assert_loss_and_grad(result.loss.numpy(), grad.numpy(), logits, labels, upstream, **options)


def test_label_out_of_range_is_an_error_that_names_the_row(run):
    case = CASES["label-out-of-range"]
    logits, labels, upstream, options = inputs("label-out-of-range", np.float32)
    with pytest.raises(getattr(refimpl, case["error"]), match="row 0 has label 4"):
        run(sharded, 2, logits, labels, upstream, case["widths"], options)
