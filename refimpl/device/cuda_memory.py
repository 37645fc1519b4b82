"""A GPU's memory, in stream order.

Allocating and freeing are steps of a stream, like kernels, so neither makes the host wait. Memory
that is freed while its stream still works on it can go to that stream's next tensor at once: the
new tensor's work comes later in the same queue.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from refimpl.device.driver import check, cu
from refimpl.device.tensor import Storage

if TYPE_CHECKING:
    from refimpl.device.cuda_stream import CudaStream

POOL = cu.CUmemPool_attribute

# A step of training frees and allocates the same few small sizes again and again. Keeping those
# blocks saves two calls of the driver for each tensor. A stream keeps at most 16 MiB of them.
KEPT_BYTES = 256 << 10
_KEPT_SIZES = 16
_KEPT_PER_SIZE = 4


class Block(Storage):
    """Memory from a pool. It goes back, in its stream's order, with the last tensor."""

    __slots__ = ("address", "nbytes")
    home: CudaStream

    def __init__(self, address: int, nbytes: int, home: CudaStream) -> None:
        self.owner = None
        self.writable = True
        self.address = address
        self.nbytes = nbytes
        self.home = home

    # The defaults are bound now, since a module's names may be gone when Python exits.
    def __del__(self, free: Any = cu.cuMemFreeAsync, most: int = _KEPT_PER_SIZE) -> None:
        kept = self.home.kept_blocks.get(self.nbytes)
        if kept is not None and len(kept) < most:
            kept.append(self.address)
        else:
            free(self.address, self.home.raw)


def allocate(pool: Any, nbytes: int, home: CudaStream) -> Block:
    """Take ``nbytes`` from the blocks that ``home`` has kept, or else from ``pool``."""
    kept = home.kept_blocks.get(nbytes)
    if kept:
        try:
            return Block(kept.pop(), nbytes, home)
        except IndexError:  # Another thread was quicker.
            pass
    elif kept is None and nbytes <= KEPT_BYTES and not home.borrowed:
        if len(home.kept_blocks) >= _KEPT_SIZES:
            home.free_kept_blocks()
        home.kept_blocks[nbytes] = []
    home.device.make_current()
    return Block(int(check(cu.cuMemAllocFromPoolAsync(nbytes, pool, home.raw))), nbytes, home)


def create_pool(index: int) -> Any:
    """Make a memory pool on GPU ``index``."""
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    pool = check(cu.cuMemPoolCreate(properties))
    # A pool may make one stream wait for another to reuse its memory: an order that nobody
    # asked for, and that can deadlock two streams which wait for different peers.
    no_hidden_waits = POOL.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES
    check(cu.cuMemPoolSetAttribute(pool, no_hidden_waits, 0))
    # Nor may it take over another stream's freed memory on the strength of a wait. Then new memory
    # can be in use only by its own stream, which is the rule that the race checker applies.
    check(cu.cuMemPoolSetAttribute(pool, POOL.CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, 0))
    return pool


def keep_free_memory(pool: Any, keep: bool) -> None:
    """Without this a pool hands its free memory back at every host wait, and must map it again."""
    threshold = cu.cuuint64_t(2**64 - 1 if keep else 0)
    check(cu.cuMemPoolSetAttribute(pool, POOL.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold))


def forget_peak(pool: Any) -> None:
    """Start a new record of the most memory in use."""
    check(cu.cuMemPoolSetAttribute(pool, POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH, cu.cuuint64_t(0)))
