"""The fused head under autograd, against float64 PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import refimpl
from refimpl import InvalidArgumentError
from refimpl.torch import head, head_operators
from refimpl.torch.devices import device_of, view
from tests.torch.helpers import compiled


def draw(place="cpu", dtype=torch.float32, batch=(4, 3), features=5, classes=37):
    """Return hidden states, a weight and a bias that need gradients, and labels."""
    generator = torch.Generator().manual_seed(0)
    shapes = (*batch, features), (classes, features), (classes,)
    layer = [torch.randn(shape, generator=generator).to(place, dtype) for shape in shapes]
    labels = torch.randint(classes, batch, generator=generator)
    labels.view(-1)[1::5] = -100
    return *(x.requires_grad_() for x in layer), labels.to(place)


def unfused(hidden, weight, bias, labels, reduction, token_weight=None):
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    scale = (labels != -100) * (1.0 if token_weight is None else token_weight.double())
    loss = loss.view(labels.shape) * scale
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / scale.sum()}[reduction]


def step(loss, layer):
    """Return the loss and its gradients, for an upstream gradient that is no power of two."""
    upstream = torch.linspace(0.3, 2, loss.numel(), device=loss.device).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, layer, upstream.to(loss.dtype))]


def assert_close(found, wanted, tolerance=1e-5):
    for actual, expected in zip(found, wanted, strict=True):
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=tolerance, atol=tolerance
        )


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.fixture
def products(monkeypatch):
    """The types of the operands of each matrix product."""
    seen, gemm = [], head_operators._gemm
    monkeypatch.setattr(head_operators, "_gemm", lambda *x: seen.append(x[1].dtype) or gemm(*x))
    return seen


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("workspace", [None, 400, 800])
def test_each_reduction_with_a_bias_and_token_weights(place, reduction, workspace):
    hidden, weight, bias, labels = draw(place)
    layer, token_weight = (hidden, weight, bias), torch.rand(labels.shape, device=place)
    options = {"bias": bias, "token_weight": token_weight, "workspace_bytes": workspace}
    loss = head.linear_cross_entropy(hidden, weight, labels, reduction=reduction, **options)
    wanted = step(unfused(*layer, labels, reduction, token_weight), layer)
    assert_close(step(loss, layer), wanted)

    upstream = torch.linspace(0.3, 2, loss.numel(), device=place).view(loss.shape)
    options |= {"reduction": reduction, "upstream": upstream}
    assert_close(head.linear_cross_entropy_and_grad(hidden, weight, labels, **options), wanted)
    total = torch.ones_like(weight)
    found = head.linear_cross_entropy_and_grad(hidden, weight, labels, weight_grad=total, **options)
    assert found[2] is total
    assert_close([total], [1 + wanted[2]])


def test_token_stats_with_any_of_its_results_used(place):
    hidden, weight, _, labels = draw(place)
    log_p, counts = F.linear(hidden.double(), weight.double()).log_softmax(-1), labels != -100
    entropy = -(log_p.exp() * log_p).sum(-1) * counts
    log_prob = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * counts
    for mix in (lambda _, entropy: entropy, lambda log_prob, entropy: log_prob + 0.1 * entropy):
        stats = head.linear_token_stats(hidden, weight, labels, workspace_bytes=400)
        wanted = torch.autograd.grad(
            mix(log_prob, entropy).sum(), (hidden, weight), retain_graph=True
        )
        assert_close(torch.autograd.grad(mix(*stats[:2]).sum(), (hidden, weight)), wanted)
    assert torch.equal(stats.argmax, torch.where(counts, log_p.argmax(-1), -1))


def test_only_the_products_that_are_needed(products):
    hidden, weight, _, labels = draw()

    def count(hidden, weight, reduction):
        products.clear()
        loss = head.linear_cross_entropy(hidden, weight, labels, reduction=reduction)
        if loss.requires_grad:
            layer = [x for x in (hidden, weight) if x.requires_grad]
            wanted = step(unfused(hidden, weight, None, labels, reduction), layer)
            assert_close(step(loss, layer), wanted)
        return len(products)

    assert [count(hidden, weight, reduction) for reduction in ("mean", "none")] == [3, 4]
    assert [count(hidden.detach(), weight, reduction) for reduction in ("mean", "none")] == [2, 3]
    assert [count(hidden, weight.detach(), reduction) for reduction in ("mean", "none")] == [2, 3]
    with torch.no_grad():
        assert count(hidden, weight, "mean") == 1


def test_tied_weights_a_second_backward_and_a_loss_that_is_changed_in_place():
    _, weight, _, labels = draw()
    embedding, ids = torch.nn.Embedding.from_pretrained(weight, freeze=False), labels.clamp(min=0)
    module = copy.deepcopy(head.LinearCrossEntropyLoss(embedding, reduction="mean"))
    embedding, loss = module.layer, module(module.layer(ids), labels)
    loss /= 3
    loss.backward(retain_graph=True)
    loss.backward()
    wanted = unfused(embedding(ids), embedding.weight, None, labels, "mean") * 2 / 3
    assert_close([embedding.weight.grad], torch.autograd.grad(wanted, embedding.weight))


def test_autocast_multiplies_in_its_type_and_keeps_float32_gradients(place, products):
    hidden, weight, bias, labels = draw(place, batch=(64,))
    layer = hidden, weight, bias
    with torch.autocast(place, torch.bfloat16):
        loss = head.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction="mean")
    assert {x.name for x in products} == {"bfloat16"}
    found = step(loss, layer)
    for actual, expected in zip(found, step(unfused(*layer, labels, "mean"), layer), strict=True):
        assert actual.dtype == torch.float32
        assert relative_error(actual, expected) < 2**-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_single_product_is_rounded_once_whatever_torchs_settings(place, dtype):
    """cuBLAS splits the sums of such products, and torch lets it add the parts in 16 bits."""
    generator, settings = torch.Generator().manual_seed(0), torch.backends.cuda.matmul
    for rows, classes in [(64, 1025), (512, 129), (8192, 9)]:
        grad = torch.randint(-16, 17, (rows, classes + 7), generator=generator).to(place, dtype)
        hidden = torch.randint(-16, 17, (rows, 16), generator=generator).to(place, dtype)
        left, out = grad[:, :classes].T, hidden.new_empty(classes, 16)
        head_operators._gemm(*(view("x", x, device_of(x)) for x in (out, left, hidden)), False)()
        assert torch.equal(out, (left.double() @ hidden.double()).to(dtype))
    assert settings.allow_bf16_reduced_precision_reduction
    assert settings.allow_fp16_reduced_precision_reduction


def test_a_float16_loss_scale_after_the_forward_pass_loses_nothing(place):
    hidden, weight, _, labels = draw(place, torch.float16, (1024,), 4, 4096)
    layer = hidden, (weight / 16).detach().requires_grad_()
    loss = head.linear_cross_entropy(*layer, labels, reduction="mean")
    found = torch.autograd.grad(65536 * loss, layer)
    exact = [x.detach().double().requires_grad_() for x in layer]
    wanted = torch.autograd.grad(65536 * unfused(*exact, None, labels, "mean"), exact)
    others = torch.from_numpy(np.setdiff1d(np.arange(4096), labels.cpu())).to(place)
    assert relative_error(found[0], wanted[0]) < 2**-10
    assert relative_error(found[1][others], wanted[1][others]) < 2**-10


def sharded_step(group, place):
    rank, outcomes = group.rank() if callable(group.rank) else group.rank, []
    for reduction, split in [("mean", False), ("mean", True), ("none", True)]:
        hidden, weight, bias, labels = draw(place)
        mine = slice(*(0, 30, 37)[rank : rank + 2])
        rows = slice(2 * rank, 2 * rank + 2) if split else slice(None)
        layer = [x.detach().requires_grad_() for x in (hidden[rows], weight[mine], bias[mine])]
        options = {"vocab_start": mine.start, "vocab_size": 37, "workspace_bytes": 800}
        options |= {"bias": layer[2], "reduction": reduction, "sequence_parallel": split}
        found = step(head.linear_cross_entropy(*layer[:2], labels, group, **options), layer)
        loss, *grads = step(
            unfused(hidden, weight, bias, labels, reduction), (hidden, weight, bias)
        )
        assert_close(found, [loss, grads[0][rows], grads[1][mine], grads[2][mine]])
        outcomes.append(found[0].tolist())
    return outcomes


def test_the_module_takes_its_shard_from_a_parallel_layer():
    hidden, weight, bias, labels = draw()
    linear = torch.nn.Linear(5, 37)
    linear.load_state_dict({"weight": weight, "bias": bias})

    def on_rank(group):
        layer = refimpl.torch.ColumnParallelLinear.from_module(
            linear, group, sequence_parallel=True
        )
        mine = hidden.detach().chunk(2)[group.rank].requires_grad_()
        loss = head.LinearCrossEntropyLoss(layer, reduction="mean")(mine, labels)
        return step(loss, (mine, layer.weight, layer.bias))

    losses, *grads = zip(*refimpl.spawn(on_rank, 2, backend="local"), strict=True)
    layer = hidden, weight, bias
    assert_close([losses[0], *map(torch.cat, grads)], step(unfused(*layer, labels, "mean"), layer))


@pytest.mark.parametrize("debug", [False, True])
def test_over_a_refimpl_group(debug):
    first, second = refimpl.spawn(sharded_step, 2, args=("cpu",), backend="local", debug=debug)
    assert first == second


def with_dtensors(group, place):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    hidden, weight, bias, labels = draw(place)
    wanted = step(unfused(hidden, weight, bias, labels, "mean"), (hidden, weight, bias))
    mesh = DeviceMesh.from_group(group, place)
    weight, bias = (distribute_tensor(x.detach(), mesh, [Shard(0)]) for x in (weight, bias))
    layer = hidden, weight.requires_grad_(), bias.requires_grad_()
    options = {"bias": bias, "reduction": "mean"}
    for found in (
        step(head.linear_cross_entropy(hidden, weight, labels, **options), layer),
        head.linear_cross_entropy_and_grad(hidden, weight, labels, upstream=0.3, **options),
    ):
        assert_close([*found[:2], *(x.full_tensor() for x in found[2:])], wanted)
    return sharded_step(group, place)


@pytest.mark.exhaustive
def test_over_torch_distributed_and_with_dtensors(torch_ranks):
    first, second = torch_ranks(with_dtensors)
    assert first == second


@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=pytest.mark.exhaustive)])
def test_it_compiles_with_no_graph_break(place, reduction):
    hidden, weight, bias, labels = draw(place)

    def loss(hidden, labels, scale):
        options = {"bias": bias, "reduction": reduction, "logit_scale": scale}
        return head.linear_cross_entropy(hidden, weight, labels, **options)

    layer, fast = (hidden, weight, bias), compiled(loss, place)
    for rows, scale in [(4, 1.0), (3, 0.5)]:
        arguments = hidden[:rows] * 1, labels[:rows], scale
        wanted = torch.autograd.grad(loss(*arguments).sum(), layer, retain_graph=True)
        assert_close(torch.autograd.grad(fast(*arguments).sum(), layer), wanted)


@pytest.mark.parametrize("adds", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_one_call_compiles_too(place, adds):
    hidden, weight, bias, labels = draw(place)
    layer, total = (hidden, weight, bias), torch.zeros_like(weight) if adds else None
    options = {"bias": bias, "reduction": "mean", "upstream": 0.3, "weight_grad": total}
    fast = compiled(lambda *x: head.linear_cross_entropy_and_grad(*x, **options), place)
    wanted = step(unfused(*layer, labels, "mean"), layer)
    assert_close(fast(hidden, weight, labels), wanted)
    assert_close([total] * adds, wanted[2:3] * adds)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["mean", "none", "stats"])
def test_gradcheck_and_opcheck(place, form):
    hidden, weight, bias, labels = draw(place, torch.float64, (3,), 2, 9)
    options = {"softcap": 3.0} | ({} if form == "stats" else {"reduction": form})
    kind = "stats" if form == "stats" else "labels"

    def call(hidden, weight, bias):
        return head._call(kind, hidden, weight, labels, None, options | {"bias": bias})

    layer = hidden, weight, bias
    assert torch.autograd.gradcheck(lambda *x: head_operators.forward(call(*x))[:3], layer)
    torch.library.opcheck(torch.ops.refimpl.head, call(*layer).spread())
    if form != "stats":
        frozen = call(*(x.detach() for x in layer))._replace(needs=[True] * 3).spread()
        for total in (None, torch.zeros_like(weight)):
            torch.library.opcheck(torch.ops.refimpl.head_and_grad, (None, total, *frozen))


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cuda_graph_captures_it(reduction):
    hidden, weight, _, labels = draw("cuda", torch.bfloat16, (256,), 64, 1000)

    def run():
        options = {"reduction": reduction, "workspace_bytes": 1 << 18}
        return step(head.linear_cross_entropy(hidden, weight, labels, **options), (hidden, weight))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = run()
    hidden.detach().mul_(0.5)
    graph.replay()
    assert all(map(torch.equal, captured, run()))


def captured_step(group):
    hidden, weight, _, labels = draw(group.device.name, classes=38)
    layer = hidden, weight.detach().chunk(2)[group.rank].requires_grad_()

    def run():
        return step(head.linear_cross_entropy(*layer, labels, group, reduction="mean"), layer)

    sharded_step(group, group.device.name)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    hidden.detach().mul_(0.5)
    graph.replay()
    assert_close(captured, run())
    graph.reset()  # NCCL cannot close a communicator that a graph still uses.


@pytest.mark.parametrize("backend", [pytest.param("nccl", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("debug", [False, True])
def test_a_cuda_graph_captures_its_overlapped_all_reduce(backend, debug):
    refimpl.spawn(captured_step, 2, backend=backend, debug=debug)


def test_what_cannot_be_differentiated_is_refused():
    hidden, weight, bias, labels = draw()
    with pytest.raises(InvalidArgumentError, match="token_weight gets no gradient"):
        head.linear_cross_entropy(hidden, weight, labels, token_weight=hidden[..., 0])
    with pytest.raises(InvalidArgumentError, match="hidden is float32, but bias is float64"):
        head.linear_cross_entropy(hidden, weight, labels, bias=bias.double())
    for reduction in ("mean", "none"):
        loss = head.linear_cross_entropy(hidden, weight, labels, reduction=reduction).sum()
        (grad,) = torch.autograd.grad(loss, hidden, create_graph=True)
        for other in (hidden, weight):
            with pytest.raises(NotImplementedError, match="second derivative"):
                torch.autograd.grad(loss + grad.square().sum(), other, retain_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logit_scale": torch.ones((), requires_grad=True)}, "logit_scale must be a number"),
        ({"ignore_index": None}, "ignore_index must be a 64-bit integer"),
        ({"vocab_size": True}, "vocab_size must be an integer"),
        ({"weight": torch.empty(37, 5, device="meta")}, "weight is on meta, but hidden is on cpu"),
        ({"token_weight": torch.empty(4, 3, device="meta")}, "token_weight is on meta"),
    ],
)
def test_what_the_dispatcher_would_misread_is_refused(change, message):
    hidden, weight, _, labels = draw()
    for function in (head.linear_cross_entropy, head.linear_cross_entropy_and_grad):
        with pytest.raises(InvalidArgumentError, match=message):
            function(**{"hidden": hidden, "weight": weight, "labels": labels} | change)


def test_the_module_refuses_a_layer_with_an_adapter_and_follows_a_parametrization():
    hidden, _, _, labels = draw()
    linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(5, 37))
    loss, layer = head.LinearCrossEntropyLoss(linear)(hidden, labels), [*linear.parameters()]
    wanted = unfused(hidden, linear.weight, linear.bias, labels, "none")
    assert_close(step(loss, layer), step(wanted, layer))
    linear.lora_A = torch.nn.Linear(5, 2)
    with pytest.raises(InvalidArgumentError, match=r"leave out the layer's lora_A\.weight"):
        head.LinearCrossEntropyLoss(linear)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_graph_that_was_traced_with_a_frozen_input_gives_it_a_gradient(reduction):
    hidden, weight, _, labels = draw()
    graph = make_fx(lambda *x: head.linear_cross_entropy(*x, labels, reduction=reduction))
    loss, layer = graph(hidden.detach(), weight)(hidden, weight), (hidden, weight)
    assert_close(step(loss, layer), step(unfused(*layer, None, labels, reduction), layer))
