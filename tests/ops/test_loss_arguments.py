"""What the loss refuses, before it enqueues anything."""

import numpy as np
import pytest

import refimpl
from refimpl import InvalidArgumentError, ops


@pytest.fixture
def problem(device):
    return device.array(np.ones((4, 6), np.float32)), device.array([0, 1, 2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_start": 3}, "no other rank holds"),
        ({"vocab_start": -1}, "vocab_start must be an integer from 0 up"),
        ({"vocab_size": 7}, "only 6 columns"),
        ({"vocab_size": 0}, "vocab_size must be"),
        ({"vocab_size": 5.0}, "vocab_size must be"),
        ({"ignore_index": None}, "ignore_index must be"),
        ({"ignore_index": -100.0}, "ignore_index must be"),
        ({"ignore_index": 2**63}, "ignore_index must be"),
        ({"label_smoothing": 1.5}, "label_smoothing must be a number from 0 to 1"),
        ({"label_smoothing": float("nan")}, "label_smoothing must be"),
        ({"label_smoothing": [0.1]}, "label_smoothing must be"),
        ({"smoothing": "other"}, "'uniform' or 'others'"),
        ({"z_loss": -1}, "z_loss must be"),
        ({"softcap": 0}, "softcap must be"),
        ({"softcap": float("inf")}, "softcap must be"),
        ({"logit_scale": "2"}, "logit_scale must be"),
        ({"logit_scale": 1e-60}, "logit_scale must be 0 or"),
        ({"class_weight": [1, 2, 3]}, "whole vocabulary of 6"),
        ({"class_weight": np.ones(7)}, "whole vocabulary of 6"),
        ({"class_weight": np.ones((6, 1))}, "whole vocabulary"),
        ({"class_weight": "heavy"}, "class_weight must be"),
        ({"reduction": "avg"}, "reduction must be"),
    ],
)
def test_bad_options(problem, options, message):
    ops.cross_entropy(*problem)  # Good options that were seen before must not excuse equal ones.
    for function in (ops.cross_entropy, ops.cross_entropy_and_grad):
        with pytest.raises(InvalidArgumentError, match=message):
            function(*problem, **options)


def test_bad_tensors(device, problem):
    x, y = problem
    with refimpl.open_device("cpu") as other:
        for logits, labels, message in [
            (x.numpy(), y, "logits must be a refimpl Tensor"),
            (x, [0, 1, 2, 3], "labels must be a refimpl Tensor"),
            (x, other.array([0, 1, 2, 3]), "another device context"),
            (device.array(np.ones((4, 6), int)), y, "logits must be float16"),
            (x, device.array([0.0, 1, 2, 3]), "labels must be int32 or int64"),
            (x, y[:3], r"need labels of shape \[4\] or \[4, 1\], not \[3\]"),
            (x, y.reshape(1, 4), "need labels of shape"),
            (x[0, 0], y[0], "scalar"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                ops.cross_entropy(logits, labels)


def test_bad_upstream_and_out(device, problem):
    wide, y = device.array(np.ones((4, 8), np.float32)), problem[1]
    result = ops.cross_entropy(wide[:, :6], y)
    spare = device.empty((4, 6), "float32")
    for arguments, message in [
        ({"upstream": [1.0, 2.0]}, "loss's shape"),
        ({"upstream": y}, "upstream must be float16"),
        ({"out": device.empty((4, 6), "float16")}, "shape and type"),
        ({"out": device.empty((6, 4), "float32")}, "shape and type"),
        ({"out": wide[:, 1:7]}, "out overlaps an input"),
        ({"out": spare, "upstream": spare[:, 0]}, "out overlaps an input"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ops.cross_entropy_grad(result, **arguments)
    with pytest.raises(InvalidArgumentError, match="what cross_entropy returned"):
        ops.cross_entropy_grad(result.loss)


def test_an_out_that_is_read_only_or_too_scattered_is_refused():
    with refimpl.open_device("cpu") as device:
        x, y = device.empty((2, 2, 2, 3), "float32"), device.array(np.full((2, 2, 2), -100))
        frozen = np.zeros(x.shape, np.float32)
        frozen.flags.writeable = False
        scattered = device.empty((3, 3, 3, 3), "float32")[1:, 1:, 1:]
        for out, message in [(device.wrap(frozen), "read-only"), (scattered, "leading axes")]:
            with pytest.raises(InvalidArgumentError, match=message):
                ops.cross_entropy_and_grad(x, y, out=out)


def test_a_second_gradient_is_refused_once_the_logits_are_gone(problem):
    x, y = problem
    result = ops.cross_entropy(x, y)
    ops.cross_entropy_grad(result, out=x)
    with pytest.raises(InvalidArgumentError, match="overwritten"):
        ops.cross_entropy_grad(result)
