"""The losses that race through autograd, each at its best settings.

Each takes ``[rows, width]`` logits and gives the mean loss, as a training step wants it. The
vocabulary-parallel ones run on a group of one rank.
"""

import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import refimpl.torch
from refimpl.bench.results import COMPILED_PEERS, OURS

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_LIGER, _MEGATRON = "liger_kernel.transformers", "megatron.core"
_FROM_LIBRARIES = {
    "liger": f"{_LIGER}.cross_entropy:LigerCrossEntropyLoss",
    "liger-parallel": f"{_LIGER}.vocab_parallel_cross_entropy:LigerVocabParallelCrossEntropy",
    "megatron": f"{_MEGATRON}.tensor_parallel.cross_entropy:vocab_parallel_cross_entropy",
    "megatron-fused": f"{_MEGATRON}.fusions.fused_cross_entropy:fused_vocab_parallel_cross_entropy",
}


def why_missing(peer: str, kind: str) -> str | None:
    """Return what keeps a peer from running on a device of this kind, or ``None``."""
    if peer not in _FROM_LIBRARIES:
        return None
    if kind != "cuda" and peer.startswith("liger"):
        return "it needs a GPU"
    try:
        _load(peer)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # Another library's import can fail in any way.
        return f"it cannot be imported: {error}"
    return None


def build(peer: str) -> Loss:
    """Return a peer's loss, or ours, ready to be compiled for one shape."""
    if peer == OURS:
        return refimpl.torch.CrossEntropyLoss(reduction="mean")
    if peer == "eager":
        return F.cross_entropy  # Faster, and less exact, than converting to float32 first.
    if peer in COMPILED_PEERS:
        torch.compiler.reset()  # Else a second shape would make the kernels general, and slower.
    if peer == "compile":
        return torch.compile(
            lambda x, y: F.cross_entropy(x.float(), y), mode="max-autotune-no-cudagraphs"
        )
    if peer == "liger":
        # It writes the gradient over the logits. With an upstream gradient of 1 that is all.
        loss: Loss = _load(peer)()
        return loss
    per_token = _load(peer)() if peer == "liger-parallel" else _load(peer)
    return lambda x, y: per_token(x[:, None], y[:, None], tp_group=dist.group.WORLD).mean()


def _load(peer: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Megatron warns of each extra that it lacks.
        return pkgutil.resolve_name(_FROM_LIBRARIES[peer])
