"""The loss under ``torch.compile`` and torch's other tracers."""

import functools
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from refimpl.torch import CrossEntropyLoss, cross_entropy, vocab_parallel_cross_entropy
from tests.torch.helpers import assert_right, compiled, draw

STEPS = 0.1, 0.2, 0.3, 0.4, 0.5


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_compiles_without_a_graph_break(place, reduction):
    module = CrossEntropyLoss(reduction=reduction)
    fn = compiled(lambda x, y: module(x.mT, y), place)
    for rows in (6, 9, 11):  # The second shape makes the graph dynamic.
        x, y = draw((rows, 50), place, seed=rows)
        stored = x.detach().mT.contiguous().requires_grad_()
        loss = fn(stored, y)
        loss.sum().backward()
        assert_right(loss, stored.grad.mT, x, y, reduction=reduction)


# Inductor makes C++ of a symbolic float, and takes a minute to find out how to compile that.
@pytest.mark.parametrize(
    "place", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.exhaustive])]
)
def test_options_may_change_between_compiled_calls(place):
    x, y = draw((6, 50), place)
    fn = compiled(lambda x, y, options: cross_entropy(x, y, **options), place)
    for size, scale in ((50, 0.5), (49, 2.0)):  # The second call makes both symbolic.
        options, y = {"vocab_size": size, "logit_scale": scale}, y.clamp(max=size - 1)
        loss = fn(x, y, options)
        assert_right(loss, *torch.autograd.grad(loss.sum(), x), x, y, **options)


@pytest.mark.skipif(  # As a string, the condition is tested when the test starts.
    "torch.__version__ < '2.11' and torch.utils._python_dispatch.is_in_torch_dispatch_mode()",
    reason="threads that checkpointed at once left torch's global flag set, so it compiles nothing",
)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("logit_scale", STEPS),
        ("logit_scale", np.linspace(0.1, 0.5, 5)),
        pytest.param("softcap", range(2, 7), marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, STEPS, marks=pytest.mark.exhaustive)
            for name in ("softcap", "label_smoothing", "z_loss")
        ),
    ],
)
def test_a_schedule_compiles_twice_and_no_more(name, values):
    x, y = draw((6, 50))
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    fn = torch.compile(
        lambda x, t: cross_entropy(x, y, **{name: t}), backend=counter, fullgraph=True
    )
    for value in values:
        loss = fn(x, value)
        assert_right(loss, *torch.autograd.grad(loss.sum(), x), x, y, **{name: value})
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial(torch.compile, backend="aot_eager")]
)
def test_a_forward_mode_derivative_is_refused_and_never_zero(wrap):
    x, y = draw((6, 50))

    def by_func(x):
        return torch.func.jvp(lambda x: cross_entropy(x, y), (x,), (x,))[1]

    def by_dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(cross_entropy(forward_ad.make_dual(x, x), y)).tangent

    for derivative in (by_func, by_dual):
        with pytest.raises(
            (NotImplementedError, RuntimeError), match=r"forward.mode|setup_context"
        ):
            wrap(derivative)(x.detach())


def test_a_layer_and_the_drop_in_compile_under_autocast(place, monkeypatch):
    # Another test may have loaded Megatron, whose group would then be the default.
    monkeypatch.delitem(sys.modules, "megatron.core.parallel_state", raising=False)
    layer = torch.nn.Linear(50, 50, device=place)
    x, y = draw((2, 3, 50), place)

    def step(x, y):
        with torch.autocast(place, torch.bfloat16):
            logits = layer(x)
            return vocab_parallel_cross_entropy(logits, y), logits

    loss, logits = compiled(step, place)(x, y)
    assert logits.dtype == torch.bfloat16
    assert_right(loss, None, logits, y)
    grads = (torch.autograd.grad(loss.sum(), layer.weight) for loss in (loss, step(x, y)[0]))
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_operator_keeps_torchs_rules(place, reduction):
    x, y = draw((2, 3, 50), place, torch.bfloat16)
    call = ("", 0, 1, None, None, -100, 0.0, "uniform", 0.0, None, 1.0, reduction)
    arguments = (x, y, None, None, *call, "labels", False, 1.0, 0.0, 0.0, None)
    torch.library.opcheck(torch.ops.refimpl.loss.default, arguments)
    torch.library.opcheck(torch.ops.refimpl.cross_entropy.default, (x, y, None, *call))


def test_an_exported_program_runs():
    x, y = draw((6, 50))
    program = torch.export.export(CrossEntropyLoss(), (x.detach(), y))
    x, y = draw((6, 50), seed=1)
    assert_right(program.module()(x, y), None, x, y)


def test_meta_tensors_give_shapes():
    x, y = draw((2, 3, 50), "meta", torch.bfloat16)
    loss = cross_entropy(x, y)
    loss.sum().backward()
    assert (loss.shape, loss.dtype, x.grad.shape) == ((2, 3), torch.float32, x.shape)
