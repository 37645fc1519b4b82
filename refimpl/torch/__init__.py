"""The vocabulary-parallel loss for PyTorch: autograd, on torch's tensors and torch's stream."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "refimpl.torch needs PyTorch; install refimpl's torch extra", name="torch"
    )

from refimpl.torch.devices import synchronize
from refimpl.torch.loss import CrossEntropyLoss, cross_entropy
from refimpl.torch.megatron import vocab_parallel_cross_entropy

__all__ = ["CrossEntropyLoss", "cross_entropy", "synchronize", "vocab_parallel_cross_entropy"]
