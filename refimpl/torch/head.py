"""The fused language-model head as PyTorch's users call it."""

import numbers
from typing import Any

import torch

from refimpl.errors import InvalidArgumentError
from refimpl.kernels.cross_entropy.options import LossOptions
from refimpl.ops.head.arguments import Operands, sort_arguments
from refimpl.sharding import shard_range
from refimpl.torch import dtensor, groups, head_operators, replicas
from refimpl.torch.calling import check_inputs, check_tensor
from refimpl.torch.groups import Group
from refimpl.torch.head_operators import HeadCall
from refimpl.torch.loss import TokenStats
from refimpl.torch.passes import LossCall
from refimpl.torch.shards import ShardedModule


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    group: Group = None,
    *,
    bias: torch.Tensor | None = None,
    token_weight: torch.Tensor | None = None,
    workspace_bytes: int | None = None,
    sequence_parallel: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Return ``cross_entropy(hidden @ weight.T + bias, labels)``, without all of those logits.

    The arguments are those of :func:`refimpl.ops.linear_cross_entropy`. ``weight`` may be a
    ``DTensor`` that is sharded on its first axis. Under autocast the products take its type.

    A sum or a mean takes three matrix products, since the forward pass finds the gradients too. So
    evaluate under ``torch.no_grad()``, which takes one. A loss for each row takes four. The
    gradient of ``hidden`` is summed over the group. All ranks must freeze the same tensors.
    """
    options |= {"bias": bias, "token_weight": token_weight}
    options |= {"workspace_bytes": workspace_bytes, "sequence_parallel": sequence_parallel}
    return head_operators.forward(_call("labels", hidden, weight, labels, group, options))[0]


def linear_token_stats(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    group: Group = None,
    *,
    bias: torch.Tensor | None = None,
    workspace_bytes: int | None = None,
    sequence_parallel: bool = False,
    **options: Any,
) -> TokenStats:
    """Return :func:`token_stats` of the logits, in the way of :func:`linear_cross_entropy`."""
    options["bias"] = bias
    options |= {"workspace_bytes": workspace_bytes, "sequence_parallel": sequence_parallel}
    given = _call("stats", hidden, weight, labels, group, options)
    return TokenStats(*head_operators.forward(given))


def linear_cross_entropy_and_grad(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    group: Group = None,
    *,
    bias: torch.Tensor | None = None,
    token_weight: torch.Tensor | None = None,
    workspace_bytes: int | None = None,
    sequence_parallel: bool = False,
    upstream: torch.Tensor | float | None = None,
    weight_grad: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    """Return ``(loss, hidden_grad, weight_grad)``, and the gradient of a bias last. No autograd.

    It takes three products for any reduction, and the least memory.

    Args:
        upstream: The gradient of the loss: a number, or a tensor of the loss's shape. Default: 1.
        weight_grad: A tensor to add the weight's gradient into, as in gradient accumulation. The
            sum over chunks is taken in its type, which is the weight's or float32.
    """
    options |= {"bias": bias, "token_weight": token_weight}
    options |= {"workspace_bytes": workspace_bytes, "sequence_parallel": sequence_parallel}
    with torch.no_grad():
        given = _call("labels", hidden, weight, labels, group, options)
        given = given._replace(needs=[x is not None for x in given.layer()])
        mine = given.operands.hidden
        if isinstance(upstream, numbers.Real):
            upstream = mine.new_ones((), dtype=given.acc_t()) * upstream
        factor = _local("upstream", upstream, mine)
        out = _local("weight_grad", weight_grad, mine, _vocabulary(weight, None, None), 0)
        loss, *grads = head_operators.forward_backward(given, factor, out)
        total = _like(grads[1], weight) if weight_grad is None else weight_grad
        found = loss, _like(grads[0], hidden), total
        return found if bias is None else (*found, _like(grads[2], bias))


class LinearCrossEntropyLoss(torch.nn.Module):
    """:func:`linear_cross_entropy` with the ``weight`` and any ``bias`` of ``layer``.

    ``layer`` is the model's last linear layer, or the embedding that is tied to it. A
    :class:`ColumnParallelLinear` or a :class:`VocabParallelEmbedding` gives the group, its place in
    the vocabulary and ``sequence_parallel`` itself. The layer is not called, nor are its hooks.
    """

    class_weight: torch.Tensor | None

    def __init__(self, layer: torch.nn.Module, group: Group = None, **options: Any) -> None:
        super().__init__()
        _check_layer(layer)
        sort_arguments("labels", None, None, None, options)  # Refuses an unknown option now.
        if isinstance(layer, ShardedModule):
            options = _options_of(layer, group) | options
        self.layer, self.group = layer, group
        self.register_buffer("class_weight", options.pop("class_weight", None))
        self.options = options

    def forward(self, hidden: torch.Tensor, labels: torch.Tensor, **more: Any) -> torch.Tensor:
        """Return the loss. ``more`` is what changes with the batch, such as ``token_weight``."""
        layer: Any = self.layer
        group = layer.own_group() if isinstance(layer, ShardedModule) else self.group
        own = {"bias": getattr(layer, "bias", None), "class_weight": self.class_weight}
        options: dict[str, Any] = own | self.options | more
        return linear_cross_entropy(hidden, layer.weight, labels, group, **options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _check_layer(layer: torch.nn.Module) -> None:
    """Refuse a layer that is more than its weight and bias, such as one with a LoRA adapter."""
    check_tensor("the layer's weight", getattr(layer, "weight", None))
    for name, _ in layer.named_parameters():
        if name.split(".")[0] not in ("weight", "bias", "parametrizations"):
            raise InvalidArgumentError(
                f"the head would leave out the layer's {name}; compute the layer's whole weight, "
                f"and pass that to linear_cross_entropy"
            )


def _options_of(layer: ShardedModule, group: Group) -> dict[str, Any]:
    axis, sections = layer.splits["weight"]
    if axis or len(sections) > 1 or getattr(layer, "transposed", False):
        raise InvalidArgumentError("the layer's weight must be split into one range of its rows")
    if group is not None and group is not layer.group:
        raise InvalidArgumentError("the layer is split over another group; leave the group out")
    start = shard_range(sections[0], layer.rank, layer.ranks)[0]
    split = layer.sequence_parallel
    return {"vocab_start": start, "vocab_size": sections[0], "sequence_parallel": split}


def _call(
    kind: str, hidden: Any, weight: Any, labels: Any, group: Group, keywords: dict[str, Any]
) -> HeadCall:
    """Sort the arguments, and replace each ``DTensor`` by this rank's part."""
    given, (options, objective, workspace, split) = sort_arguments(
        kind, hidden, weight, labels, keywords
    )
    vocabulary = _vocabulary(weight, group, options.vocab_start)
    if vocabulary is not None:
        size = vocabulary.size if options.vocab_size is None else options.vocab_size
        group, options = vocabulary.group, LossOptions(vocabulary.start, size, *options[2:])
    for name, x in (("hidden", hidden), ("weight", weight), ("labels", labels)):
        check_tensor(name, x)
    hidden = dtensor.local("hidden", hidden, vocabulary, 0 if split else None)
    dense = labels.is_floating_point()
    operands = Operands(
        hidden,
        _local("weight", weight, hidden, vocabulary, 0),
        _detached(_local("labels", labels, hidden, vocabulary, -1 if dense else None)),
        _local("bias", given.bias, hidden, vocabulary, 0),
        _constant("token_weight", given.token_weight, hidden),
        _constant("class_weight", given.class_weight, hidden),
        _detached(_local("label_weight", given.label_weight, hidden)),
    )
    if split and groups.world_size(group) > 1 and _needs_grad(hidden):
        replicas.check_block(hidden, group, nearest=16)
    needs = [_needs_grad(x) for x in (operands.hidden, operands.weight, operands.bias)]
    place = hidden.device.type
    casts = place in ("cpu", "cuda") and torch.is_autocast_enabled(place)
    autocast = torch.get_autocast_dtype(place) if casts else None
    call = LossCall(*groups.place_in(group), options, objective)
    return HeadCall(operands, needs, autocast, workspace, split, groups.address_of(group)[0], call)


def _local(
    name: str,
    x: Any,
    hidden: torch.Tensor,
    vocabulary: dtensor.Vocabulary | None = None,
    axis: int | None = None,
) -> Any:
    """Return this rank's part of an optional tensor, which must be where ``hidden`` is."""
    if x is not None:
        x = dtensor.local(name, check_tensor(name, x), vocabulary, axis)
        check_inputs(hidden=hidden, **{name: x})
    return x


def _constant(name: str, x: Any, hidden: torch.Tensor) -> Any:
    if _needs_grad(x := _local(name, x, hidden)):
        raise InvalidArgumentError(f"{name} gets no gradient; pass {name}.detach()")
    return x


def _detached(target: torch.Tensor | None) -> torch.Tensor | None:
    return None if target is None else target.detach()


def _vocabulary(weight: Any, group: Group, start: int | None) -> dtensor.Vocabulary | None:
    if not dtensor.is_dtensor(weight):
        return None
    return dtensor.vocabulary_of("weight", weight, 0, group, start)


def _needs_grad(x: torch.Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _like(grad: torch.Tensor, x: Any) -> torch.Tensor:
    """Return the gradient of a ``DTensor`` as one."""
    if not dtensor.is_dtensor(x):
        return grad
    layout = {"shape": x.shape, "stride": torch.empty(x.shape, device="meta").stride()}
    whole: torch.Tensor = type(x).from_local(grad, x.device_mesh, x.placements, **layout)
    return whole
