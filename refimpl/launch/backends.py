"""Which back ends can run here, and how a rank of each gets its device."""

import importlib.util
import os

from refimpl.comm.context import CommContext
from refimpl.device import DeviceContext, open_device
from refimpl.errors import BackendUnavailableError, InvalidArgumentError

NAMES = ("local", "nccl")
_GPU_EXTRA = "install refimpl's cu13 extra (cu12 for a CUDA 12 driver)"


def choose(backend: str) -> str:
    """Resolve ``"auto"``. A back end that is named is returned only if it can run."""
    if backend == "auto":
        return "local" if why_unavailable("nccl") else "nccl"
    if backend not in NAMES:
        raise InvalidArgumentError(f"backend must be auto, {', '.join(NAMES)}; not {backend!r}")
    if reason := why_unavailable(backend):
        raise BackendUnavailableError(f"back end {backend!r} cannot run: {reason}")
    return backend


def why_unavailable(backend: str) -> str | None:
    """Return what keeps ``backend`` from running, with the cure, or ``None`` if nothing does."""
    if backend == "local":
        return None
    from refimpl.device.driver import count_gpus

    try:
        count_gpus()
    except BackendUnavailableError as error:
        return str(error)
    if importlib.util.find_spec("nccl") is None:
        return f"nccl4py is missing; {_GPU_EXTRA}"
    return None


def open_gpu_rank(rank: int, size: int) -> tuple[DeviceContext, type[CommContext]]:
    """Set up one of ``size`` NCCL ranks, all on this machine."""
    from refimpl.device.driver import count_gpus

    gpus = count_gpus()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if size > gpus:
        # NCCL refuses two ranks on one GPU, unless it believes that they are on different hosts.
        os.environ.update(NCCL_HOSTID=f"refimpl-rank-{rank}", NCCL_IB_DISABLE="1")
    from refimpl.nccl import NcclCommContext

    return open_device(f"cuda:{rank % gpus}"), NcclCommContext
