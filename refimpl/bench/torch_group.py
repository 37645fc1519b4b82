"""A ``torch.distributed`` group among ranks of this machine, which listens on loopback alone."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


def loopback_environment() -> dict[str, str]:
    """Return the variables that keep Gloo and NCCL off the network."""
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


@contextmanager
def torch_group(kind: str, store: dist.Store, rank: int = 0, size: int = 1) -> Iterator[None]:
    """Open torch's default group, for tensors on a device of this kind."""
    os.environ.update(loopback_environment())
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
