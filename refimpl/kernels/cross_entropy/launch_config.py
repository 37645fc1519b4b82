"""The grid of each kernel of the loss, from the shape and the GPU. They were tuned on Hopper."""

from typing import NamedTuple

from refimpl.device.gpu import Gpu
from refimpl.errors import InvalidArgumentError
from refimpl.jit.kernel_spec import MAX_BLOCKS_YZ, LaunchConfig, ceil_div, power_of_two
from refimpl.jit.template import VECTOR_BYTES
from refimpl.kernels.cross_entropy.block_reduce import SLOT_BYTES, WARP_SIZE

_SHORT_ROW_BLOCK = 128
_CACHE_LINE = 128
#: The launch bound of KL's forward pass. It allows 80 registers, and with 64 the loop would spill.
KL_MAX_THREADS = 768
# A block counts its vectors in 32 bits, and looks a few thousand ahead.
_MAX_VECTORS_PER_BLOCK = 2**31 - 2**13


class RowSplit(NamedTuple):
    """How a launch divides each row among blocks."""

    vectors_per_block: int
    #: The vectors start at a multiple of this many bytes.
    alignment: int


class RowLaunch(NamedTuple):
    """A launch, how it divides each row, and whether it stages rows in shared memory."""

    config: LaunchConfig
    split: RowSplit
    staged: bool


def lay_out(
    rows: int, vectors: int, threads: int, blocks: int, clustered: bool, staged: bool = False
) -> RowLaunch:
    """Give each row ``blocks`` blocks of ``threads`` threads."""
    together = 1
    if threads <= WARP_SIZE and blocks == 1:
        together = power_of_two(rows, 1, _SHORT_ROW_BLOCK // threads)
    down = ceil_div(rows, together)
    layers = ceil_div(down, MAX_BLOCKS_YZ)
    share = ceil_div(ceil_div(vectors, blocks), 8) * 8  # Whole cache lines.
    if share > _MAX_VECTORS_PER_BLOCK:
        raise InvalidArgumentError(f"a row of {vectors} vectors is too long for this GPU's kernels")
    shared_bytes = SLOT_BYTES + staged * together * share * VECTOR_BYTES
    config = LaunchConfig(
        (blocks, ceil_div(down, layers), layers),
        (threads, together, 1),
        shared_bytes,
        clustered and blocks > 1,
    )
    # A long row repays starting on a cache line. A short one would be mostly edges.
    alignment = _CACHE_LINE if vectors >= 1024 else VECTOR_BYTES
    return RowLaunch(config, RowSplit(share, alignment), staged)


def forward(gpu: Gpu, rows: int, vectors: int, can_stage: bool, widest: int = 256) -> RowLaunch:
    """Configure a pass that only reads."""
    # Halving the longest rows shortens the end of the launch, when only a few blocks still run.
    halves = min(2, _largest_cluster(gpu)) if vectors > 20_000 else 1
    blocks = max(_blocks_to_fill(gpu, rows, vectors), halves)
    # A thread's share of the merge is paid once, so it pays to give each 32 vectors or more. Where
    # blocks are few, it takes more threads to keep enough loads in flight.
    if rows * blocks < 4 * gpu.multiprocessors:
        threads = power_of_two(vectors // blocks // 16, 8, 512)
    else:
        threads = power_of_two(vectors // blocks // 64 + 1, 8 if vectors > 64 else 4, widest)
    return lay_out(rows, vectors, threads, blocks, clustered=True)


def forward_kl(gpu: Gpu, rows: int, vectors: int, can_stage: bool) -> RowLaunch:
    """Configure :func:`forward` for KL. Its merge is long, and fewer threads pay for fewer."""
    return forward(gpu, rows, vectors, can_stage, widest=128)


def batch_invariant(gpu: Gpu, rows: int, vectors: int, can_stage: bool) -> RowLaunch:
    """Configure :func:`forward` so that a row's width alone decides the order of its sums."""
    for_many = forward(gpu, 4 * gpu.multiprocessors, vectors, False).config
    launch = lay_out(rows, vectors, for_many.threads[0], for_many.blocks[0], clustered=True)
    return launch._replace(split=launch.split._replace(alignment=1))


def backward(gpu: Gpu, rows: int, vectors: int, can_stage: bool) -> RowLaunch:
    """Configure the gradient: many small blocks, as in a copy."""
    threads = power_of_two(vectors // 4, 8, 128)
    return lay_out(rows, vectors, threads, max(1, ceil_div(vectors, 4 * threads)), clustered=False)


def forward_backward(gpu: Gpu, rows: int, vectors: int, can_stage: bool) -> RowLaunch:
    """Configure both passes, with the row in shared memory if it fits."""
    # With 64 KB a block, three share a multiprocessor and keep its memory traffic steady.
    blocks = max(
        _blocks_to_fill(gpu, rows, vectors),
        power_of_two(ceil_div(vectors * VECTOR_BYTES, 64 * 1024), 1, _largest_cluster(gpu)),
    )
    threads = power_of_two(vectors // blocks // 16, 8, 256)
    launch = lay_out(rows, vectors, threads, blocks, clustered=True, staged=True)
    if can_stage and gpu.capability >= (8, 0) and launch.config.shared_bytes <= gpu.shared_bytes:
        return launch
    return forward(gpu, rows, vectors, False)


def _largest_cluster(gpu: Gpu) -> int:
    # Every whole GPU with clusters takes 8 blocks, and 16 need a large Hopper. A MIG slice may be
    # too small for either.
    if gpu.capability < (9, 0) or "MIG" in gpu.name:
        return 1
    return 16 if gpu.capability == (9, 0) and gpu.multiprocessors >= 128 else 8


def _blocks_to_fill(gpu: Gpu, rows: int, vectors: int) -> int:
    """Split long rows when they are too few to give every multiprocessor work."""
    wanted = min(gpu.multiprocessors // rows, vectors // 1024)
    return power_of_two(wanted, 1, _largest_cluster(gpu))
