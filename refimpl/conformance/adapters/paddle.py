"""PaddlePaddle's losses on the CPU, where it has none for shards: every rank gets whole rows."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from refimpl import ProcessGroup, ops
from refimpl.dtypes import Array

# The ranks are threads, and Paddle's autograd crashes if two use it at once.
_one_rank_at_a_time = threading.Lock()


def softmax_with_cross_entropy(
    logits: Array, labels: Array, upstream: Array, group: ProcessGroup, *, ignore_index: int = -100
) -> tuple[Array, Array]:
    """``softmax_with_cross_entropy``."""

    def forward(x: Any, y: Any) -> Any:
        return F.softmax_with_cross_entropy(x, y[:, None], ignore_index=ignore_index)[:, 0]

    return _on_gathered(forward, logits, labels, upstream, group)


def cross_entropy(
    logits: Array,
    labels: Array,
    upstream: Array,
    group: ProcessGroup,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Array | None = None,
    reduction: str = "none",
) -> tuple[Array, Array]:
    """``cross_entropy``."""

    def forward(x: Any, y: Any) -> Any:
        weight = None if class_weight is None else paddle.to_tensor(class_weight)
        loss = F.cross_entropy(
            x, y, weight, ignore_index, reduction, label_smoothing=label_smoothing
        )
        return loss.reshape(list(upstream.shape))

    return _on_gathered(forward, logits, labels, upstream, group)


def _on_gathered(
    forward: Callable[[Any, Any], Any],
    logits: Array,
    labels: Array,
    upstream: Array,
    group: ProcessGroup,
) -> tuple[Array, Array]:
    if logits.itemsize == 2:
        raise NotImplementedError("Paddle's CPU kernel takes float32 and float64")
    whole = ops.c_concat(group.device.array(logits), group).numpy()
    with _one_rank_at_a_time:
        x = paddle.to_tensor(whole, stop_gradient=False)
        loss = forward(x, paddle.to_tensor(labels))
        (grad,) = paddle.grad(loss, x, paddle.to_tensor(upstream))
        return loss.numpy(), np.split(grad.numpy(), group.size, axis=1)[group.rank]
