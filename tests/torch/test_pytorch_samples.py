"""The inputs on which PyTorch tests its own losses. They take seconds to import."""

import pytest
import torch
import torch.nn.functional as F

import refimpl.torch

pytestmark = pytest.mark.exhaustive


def options_of(keywords):
    names = {"weight": "class_weight", "linear_bias": "bias"}
    return {"reduction": "mean"} | {
        names.get(k, k): v for k, v in keywords.items() if k != "options"
    }


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs.nan_to_num())  # Our mean of no rows is 0.
    found, wanted = (
        torch.autograd.grad(x.sum(), inputs, retain_graph=True) for x in (ours, theirs)
    )
    torch.testing.assert_close(found, [x.nan_to_num() for x in wanted])


def test_cross_entropy_with_hard_and_soft_labels(place):
    from torch.testing._internal import common_methods_invocations as functions
    from torch.testing._internal import common_modules as modules

    torch.manual_seed(0)
    where = None, place, torch.float64, True
    samples = [(x.input, *x.args, x.kwargs) for x in functions.sample_inputs_cross_entropy(*where)]
    for each in modules.module_inputs_torch_nn_CrossEntropyLoss(*where, False):
        samples.append((*each.forward_input.args, each.constructor_input.kwargs))
    for logits, target, keywords in samples:
        axis = min(1, logits.ndim - 1)  # PyTorch has the classes there.
        labels = target.movedim(axis, -1) if target.is_floating_point() else target
        ours = refimpl.torch.cross_entropy(logits.movedim(axis, -1), labels, **options_of(keywords))
        assert_same(ours, F.cross_entropy(logits, target, **keywords), [logits])
    assert sum(target.is_floating_point() for _, target, _ in samples) > 40


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with PyTorch 2.13")
def test_linear_cross_entropy(place):
    from torch.testing._internal import common_methods_invocations as functions

    torch.manual_seed(0)
    samples = functions.sample_inputs_linear_cross_entropy(None, place, torch.float64, True)
    # A weight of more axes stands for several losses a row there.
    samples = [x for x in samples if x.args[0].ndim == 2]
    for sample in samples:
        arguments = sample.input, *sample.args
        ours = refimpl.torch.linear_cross_entropy(*arguments, **options_of(sample.kwargs))
        assert_same(ours, F.linear_cross_entropy(*arguments, **sample.kwargs), arguments[:2])
    assert len(samples) > 40
