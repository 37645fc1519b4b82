"""On a GPU the loss is one more operator on torch's stream, in torch's memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import refimpl.torch
from refimpl import InvalidArgumentError
from refimpl.torch import cross_entropy
from tests.torch.helpers import assert_right, compiled, draw, slow_copy

pytestmark = pytest.mark.gpu


def step(x, y):
    loss = cross_entropy(x, y, reduction="mean")
    return loss, *torch.autograd.grad(loss, x)


def warm():
    x, y = draw((64, 1000), "cuda", torch.bfloat16)
    step(x.detach().requires_grad_(), y)
    torch.cuda.synchronize()
    return x, y


def test_follows_the_current_stream_and_never_blocks_the_host():
    x, y = warm()
    late = torch.zeros_like(x, requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(late, y)  # The first allocations on a stream may wait for the GPU.
        filled = slow_copy(late, x)
        results = step(late, y)
        assert not filled.query()
    torch.cuda.synchronize()
    assert_right(*results, x, y, reduction="mean")


def test_a_thread_that_has_never_used_cuda_can_call_it():
    x, y = warm()  # Fills torch's cache, so that the thread's allocations do not reach CUDA.
    with ThreadPoolExecutor(1) as thread:
        assert_right(*thread.submit(step, x, y).result(), x, y, reduction="mean")


def test_nothing_that_torch_does_for_it_waits_for_the_gpu():
    x, y = warm()
    options = {"class_weight": torch.rand(1000, device="cuda"), "reduction": "mean"}
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = cross_entropy(x, y, **options)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(loss, x.grad, x, y, **options)


def test_a_cuda_graph_replays_on_new_data_and_reports_a_bad_label():
    x, y = warm()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(x, y)
    for seed in (1, 2):
        for old, new in zip((x, y), draw(x.shape, "cuda", x.dtype, seed), strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        assert_right(*results, x, y, reduction="mean")
    y[5] = 1000
    graph.replay()
    assert results[0].isnan()
    with pytest.raises(InvalidArgumentError, match=r"row 5 has label 1000.*an earlier one"):
        step(x.detach().requires_grad_(), y.clamp(max=999))
    refimpl.torch.synchronize()


def test_the_compilers_own_cuda_graphs():
    fn = compiled(lambda x, y: cross_entropy(x, y), "cuda", mode="reduce-overhead")
    for seed in range(4):  # It warms up, records, and only then replays.
        x, y = draw((64, 1000), "cuda", torch.bfloat16, seed)
        loss = fn(x, y)
        assert_right(loss, *torch.autograd.grad(loss.sum(), x), x, y)


@pytest.mark.parametrize("transposed", [False, True])
def test_memory_beyond_the_gradient_is_a_few_numbers_a_row(transposed):
    x, y = draw((1024, 4096), "cuda", torch.bfloat16)
    x = x.mT.contiguous().mT if transposed else x
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(x, y)
    assert x.nbytes <= torch.cuda.max_memory_allocated() - before <= x.nbytes + 32 * 1024
