"""Operators. Each checks its arguments, launches kernels and calls collectives, on any device."""

from refimpl.ops.layout import contiguous
from refimpl.ops.loss import (
    CrossEntropyResult,
    cross_entropy,
    cross_entropy_and_grad,
    cross_entropy_grad,
)
from refimpl.ops.softmax_loss import c_softmax_with_cross_entropy, c_softmax_with_cross_entropy_grad

__all__ = [
    "CrossEntropyResult",
    "c_softmax_with_cross_entropy",
    "c_softmax_with_cross_entropy_grad",
    "contiguous",
    "cross_entropy",
    "cross_entropy_and_grad",
    "cross_entropy_grad",
]
