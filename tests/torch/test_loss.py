"""``refimpl.torch`` on one rank, in eager mode."""

import copy
import inspect
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import refimpl.torch
from refimpl import InvalidArgumentError, ops
from refimpl.torch import CrossEntropyLoss, cross_entropy
from tests.torch.helpers import assert_right, draw

EVERY_OPTION = {
    "vocab_size": 45,
    "ignore_index": 7,
    "label_smoothing": 0.1,
    "smoothing": "others",
    "z_loss": 1e-3,
    "softcap": 5.0,
    "logit_scale": 0.7,
    "reduction": "mean",
}


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_agrees_with_pytorch(place, reduction):
    x, y = draw((6, 50), place, torch.float64)
    ours, theirs = (fn(x, y, reduction=reduction) for fn in (cross_entropy, F.cross_entropy))
    upstream = torch.rand_like(theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=0)
    grads = (torch.autograd.grad(loss, x, upstream) for loss in (ours, theirs))
    torch.testing.assert_close(*grads, rtol=1e-12, atol=0)


def test_the_module_passes_every_option_on(place):
    x, y = draw((2, 3, 50), place)
    y = y.clamp(0, 44)
    y[0, 0] = 7
    weight = torch.linspace(0.5, 2, 45)
    module = CrossEntropyLoss(class_weight=weight, **EVERY_OPTION).to(place)
    loss = module(x, y)
    loss.backward()
    assert_right(loss, x.grad, x, y, class_weight=weight, **EVERY_OPTION)
    assert torch.equal(copy.deepcopy(module)(x, y), loss)
    assert repr(CrossEntropyLoss(z_loss=0.5)) == "CrossEntropyLoss(z_loss=0.5)"


@pytest.mark.parametrize("ours", [cross_entropy, CrossEntropyLoss.__init__])
def test_the_options_are_those_of_the_operator(ours):
    # A module gets label_weight with each batch.
    options = {"label_weight": None} | ours.__kwdefaults__
    assert options == ops.cross_entropy.__kwdefaults__ | {"inplace_backward": False}
    assert inspect.signature(ours).parameters["group"].default is None


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), id="sequence first"),
        pytest.param(lambda x: torch.cat([x, x], 1)[:, 1:4], id="shifted"),
        pytest.param(lambda x: x[:1].expand(2, -1, -1), id="expanded"),
        pytest.param(lambda x: torch.complex(x, x).conj().imag, id="lazily negated"),
    ],
)
@pytest.mark.parametrize("upstream_shape", [(), (2, 1), (2, 3)])
def test_any_strides_are_ordinary_input(place, layout, upstream_shape):
    x, y = draw((2, 3, 50), place)
    x, y = layout(x), y.mT.contiguous().mT
    before, upstream = x.clone(), torch.rand(upstream_shape, device=place).expand(2, 3)
    loss = cross_entropy(x, y)
    assert_right(loss, *torch.autograd.grad(loss, x, upstream), x, y, upstream)
    assert torch.equal(x, before)


def test_an_upstream_of_lazy_zeros_gives_zeros(place):
    x, y = draw((6, 50), place)
    cross_entropy(x, y).backward(torch._efficientzerotensor(6, device=x.device))
    assert not x.grad.any()


@pytest.mark.parametrize("shape", [(0, 50), (2, 0, 50), (50,)])
def test_no_rows_or_no_batch(place, shape):
    x = torch.randn(shape, device=place, requires_grad=True)
    y = torch.zeros(shape[:-1], dtype=torch.int32, device=place)
    loss = cross_entropy(x, y, reduction="mean")
    loss.backward()
    assert_right(loss, x.grad, x, y, reduction="mean")


def test_autocast_changes_nothing(place):
    layer = torch.nn.Linear(50, 50, device=place)
    x, y = draw((6, 50), place)
    with torch.autocast(place, torch.bfloat16):
        logits = layer(x)
        loss = cross_entropy(logits, y)
    logits.retain_grad()
    loss.sum().backward()
    assert logits.dtype == torch.bfloat16
    assert_right(loss, logits.grad, logits, y)
    assert layer.weight.grad.abs().sum() > 0


def test_the_graph_can_be_kept_recomputed_and_offloaded(place):
    x, y = draw((6, 50), place)

    def mean(x):
        return cross_entropy(2 * x, y, reduction="mean")

    kept = mean(x)
    (expected,) = torch.autograd.grad(kept, x, retain_graph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        moved = mean(x)
    for loss in (kept, moved, checkpoint(mean, x, use_reentrant=False)):
        assert torch.equal(*torch.autograd.grad(loss, x), expected)


def test_the_loss_keeps_the_logits_no_longer_than_autograd_does(place):
    x, y = draw((6, 50), place)

    def step(hooks):
        with hooks:
            loss = cross_entropy(logits := 2 * x, y, reduction="mean")
        return loss, weakref.ref(logits.untyped_storage())

    loss, logits = step(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t))
    assert logits() is None
    loss, logits = step(nullcontext())
    assert logits() is not None
    loss.backward()
    assert logits() is None


@pytest.mark.parametrize("moved", [0, 1])
def test_an_input_may_move_between_the_passes(place, moved):
    inputs = x, y = draw((6, 50), place)
    loss, old = cross_entropy(x, y), inputs[moved].data
    inputs[moved].data = old.clone()  # As in offloading by hand.
    old.zero_()
    assert_right(loss, *torch.autograd.grad(loss.sum(), x), x, y)


def test_the_loss_can_be_changed_in_place(place):
    x, y = draw((6, 50), place)
    loss, mask = cross_entropy(x, y), torch.arange(6.0, device=place)
    before = loss.clone()
    loss.mul_(mask).sum().backward()
    assert_right(before, x.grad, x, y, mask)


def test_inference_mode(place):
    with torch.inference_mode():
        x, y = draw((6, 50), place)
        assert_right(cross_entropy(x, y), None, x, y)


def test_logits_that_changed_before_the_backward_pass_are_noticed(place):
    x, y = draw((6, 50), place)
    logits = x + 1
    loss = cross_entropy(logits, y).sum()
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_is_refused(place):
    x, y = draw((6, 50), place)
    loss = cross_entropy(x, y)
    (grad,) = torch.autograd.grad(loss.sum(), x, create_graph=True)
    assert_right(loss, grad, x, y)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (grad.square().sum() + x.sum()).backward()


def test_a_bad_label_is_raised_once_and_names_its_row(place):
    x, y = draw((6, 50), place)
    bad = y.clone()
    bad[4] = 50

    def finish(labels):
        loss = cross_entropy(x, labels)
        refimpl.torch.synchronize()
        return loss

    with pytest.raises(InvalidArgumentError, match="row 4 has label 50"):
        finish(bad)
    assert_right(finish(y), None, x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"logits": x.detach().numpy()}, "logits must be a torch.Tensor, not ndarray"),
        (lambda x, y: {"logits": x.to(torch.complex64)}, "logits must be float16, "),
        (lambda x, y: {"logits": x.to_sparse()}, "logits must be dense"),
        (lambda x, y: {"labels": y.short()}, "labels must be int32 or int64, not torch.int16"),
        (lambda x, y: {"labels": y.float()}, "labels must be int32 or int64"),
        (lambda x, y: {"labels": y[:3]}, r"need labels of shape \[6\]"),
        (lambda x, y: {"labels": y.to("meta")}, "labels is on meta, but the logits are on cpu"),
        (lambda x, y: {"group": -100}, "process group that this rank is in"),
        (lambda x, y: {"class_weight": [1.0] * 50}, "class_weight must be a torch.Tensor"),
        (lambda x, y: {"class_weight": x[0]}, "class_weight gets no gradient"),
        (lambda x, y: {"reduction": "avg"}, "reduction must be"),
        (lambda x, y: {"label_smoothing": 2}, "label_smoothing must be"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    x, y = draw((6, 50))
    with pytest.raises(InvalidArgumentError, match=message):
        cross_entropy(**{"logits": x, "labels": y, **change(x, y)})
