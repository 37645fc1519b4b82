"""The loss's tuned CUDA kernels. They take the steps of ``refimpl/simple.py``, under its names.

With several ranks, a step is :func:`local_stats_kernel`, an all-gather, ``merge_ranks_kernel`` and
:func:`backward_kernel`. With one rank there is nothing to gather, so :func:`forward_kernel` fuses
the first two kernels, and :func:`forward_backward_kernel` all three.

All but KL's forward pass are bound by memory bandwidth. So a thread moves 16 bytes at a time, next
to its neighbours' 16, and asks for four such vectors before it uses the first. A row need not start
or end on a 16-byte boundary: the few columns at its edges go one by one. An ignored row's logits
are never read.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from refimpl.jit.intrinsics import (
    Packed,
    Vector,
    cp_async,
    cp_async_wait_all,
    item,
    load_shared_vector,
    load_vector,
    replace,
    splat,
    store_vector,
    to_address,
    to_int32,
    unpack,
)
from refimpl.jit.template import (
    SIZE,
    STRIDED,
    VEC_SIZE,
    VECTOR_BYTES,
    Pointer,
    acc_t,
    cuda_kernel,
    device_function,
    scalar_t,
)
from refimpl.kernels.cross_entropy.block_reduce import (
    SLOT_BYTES,
    block_reduce,
    is_row_leader,
    row_index,
    sync_row,
    wait_for_readers,
)
from refimpl.kernels.cross_entropy.launch_config import RowSplit
from refimpl.kernels.cross_entropy.online_softmax import (
    ForwardOutputs,
    GradArgs,
    GradCoeffs,
    LogitsShard,
    SoftmaxStats,
    apply_upstream,
    check_label,
    constant_row,
    empty_stats,
    find_argmax,
    grad_of,
    load_coeffs,
    load_other,
    load_target_logit,
    load_upstream,
    loss_and_coeffs,
    online_update,
    save_row,
    scale,
    value_of,
    values_of,
)
from refimpl.kernels.cross_entropy.options import (
    DENSE,
    KL,
    OTHER_ALIKE,
    SKIP_LABEL,
    STAGED,
    UNALIGNED,
    LossParams,
    other_t,
)
from refimpl.kernels.cross_entropy.rank_stats import Agreed, write_header, write_message
from refimpl.kernels.rows import Rows, col_stride, load_label, row_pointer

if TYPE_CHECKING:
    from numba import cuda


class Tile(NamedTuple):
    """This block's part of a row. The row's first block also takes the columns at the edges."""

    #: The row's column 0, and the stride of its columns.
    data: Pointer[scalar_t]
    stride: int
    #: The block's first column, and how many vectors it takes from there.
    first_col: int
    vectors: int
    #: How many columns come before the row's first vector, and how many lie in its vectors.
    head: int
    body: int
    #: How many edge columns this block takes.
    edges: int
    #: The byte of shared memory at which the vectors are staged.
    staging: int
    #: The same row of the second tensor, if there is one.
    other: Pointer[other_t]
    other_stride: int


# The kernels. In each grid, x runs along a row, and y and z run over the rows.


@cuda_kernel
def local_stats_kernel(
    shard: LogitsShard, params: LossParams, message: Pointer[acc_t], agreed: Agreed, split: RowSplit
) -> None:
    """Reduce each row of ``logits[rows, width]`` to its statistics, in this rank's message."""
    row = row_index()
    if row >= shard.rows:
        return
    label = load_label(shard.labels, row)
    target_logit, stats = load_target_logit(shard, row, label, params), empty_stats()
    if label != params.ignore_index:
        tile = tile_of(shard.logits, shard, row, 0, shard.valid_cols, split)
        stats = block_reduce(thread_reduce(tile, shard.vocab_start, label, params), params)
        wait_for_readers()
    if is_row_leader():
        stats = find_argmax(stats, shard, row, params)
        write_message(message, shard.rows, row, stats, target_logit, label, params)
        if row == 0:
            write_header(message, shard, agreed)


@cuda_kernel
def backward_kernel(
    shard: LogitsShard, params: LossParams, saved: Pointer[acc_t], args: GradArgs, split: RowSplit
) -> None:
    """Write ``grad = upstream * (softmax - target)``, recomputing the softmax from the logits.

    The blocks of a row share nothing, so there may be any number.
    """
    row = row_index()
    if row >= shard.rows:
        return
    label = load_label(shard.labels, row)
    coeffs = apply_upstream(load_coeffs(saved, row), args, row, params)
    if label != params.ignore_index:
        tile = tile_of(shard.logits, shard, row, 0, shard.valid_cols, split)
        backward_row(shard, row, label, tile, split, params, coeffs, args.grad)
    else:
        write_zeros(tile_of(args.grad, shard, row, 0, shard.width, split))


@cuda_kernel
def forward_kernel(
    shard: LogitsShard, params: LossParams, out: ForwardOutputs, split: RowSplit
) -> None:
    """Write ``loss = logsumexp(logits) - logits[label]``, for rows that are whole."""
    row = row_index()
    if row >= shard.rows:
        return
    label = load_label(shard.labels, row)
    if label != params.ignore_index:
        tile = tile_of(shard.logits, shard, row, 0, shard.valid_cols, split)
        forward_row(shard, row, label, tile, params, out)
        wait_for_readers()
    elif is_row_leader():
        save_row(out, row, *constant_row(0.0))


@cuda_kernel
def forward_backward_kernel(
    shard: LogitsShard, params: LossParams, out: ForwardOutputs, args: GradArgs, split: RowSplit
) -> None:
    """Do both passes over rows that are whole.

    Staged in shared memory, a row is read once and written once, as in a copy. Several blocks fit
    on a multiprocessor, so one's loads overlap another's arithmetic and stores.
    """
    row = row_index()
    if row >= shard.rows:
        return
    label, upstream = load_label(shard.labels, row), load_upstream(args, row)
    if label != params.ignore_index:
        tile = tile_of(shard.logits, shard, row, 0, shard.valid_cols, split)
        coeffs = scale(forward_row(shard, row, label, tile, params, out), upstream)
        backward_row(shard, row, label, tile, split, params, coeffs, args.grad)
        wait_for_readers()
    else:
        write_zeros(tile_of(args.grad, shard, row, 0, shard.width, split))
        if is_row_leader():
            save_row(out, row, *constant_row(0.0))


# The forward pass of a row


@device_function
def forward_row(
    shard: LogitsShard, row: int, label: int, tile: Tile, params: LossParams, out: ForwardOutputs
) -> GradCoeffs:
    # The target logit is loaded before the barriers: after them the gradient may overwrite it.
    # `load_target_logit` has a branch, in which the thread would stall on the load. Here a bad
    # label loads column 0 instead, and the loop hides the latency.
    raw_target_logit = tile.data[(label if 0 <= label < shard.valid_cols else 0) * tile.stride]
    if STAGED:
        stage(tile)
    stats = block_reduce(thread_reduce(tile, 0, label, params), params)
    target_logit = value_of(raw_target_logit, params)
    loss, coeffs = loss_and_coeffs(stats, target_logit, label, shard.valid_cols, params)
    if is_row_leader():
        check_label(row, label, shard.valid_cols, params, out.fault)
        save_row(out, row, loss, coeffs)
    return coeffs


@device_function
def thread_reduce(tile: Tile, vocab_start: int, label: int, params: LossParams) -> SoftmaxStats:
    """Run online softmax over this thread's columns, but for the label's."""
    stats, skipped = empty_stats(), vector_of(tile, label - vocab_start)
    if not STAGED:  # The loop's loads would push the label's vector out of the cache.
        stats = reduce_edges(stats, tile, skipped, vocab_start, label, params)
    a = cuda.threadIdx.x
    while a < tile.vectors:
        b, c, d, following = next_vectors(tile, a)
        # All four loads go out before the first is used, so that their latencies overlap.
        loaded = fetch(tile, a), fetch(tile, b), fetch(tile, c), fetch(tile, d)
        if not KL:
            stats = reduce_vector(stats, loaded[0], tile, a, skipped, vocab_start, params)
            stats = reduce_vector(stats, loaded[1], tile, b, skipped, vocab_start, params)
            stats = reduce_vector(stats, loaded[2], tile, c, skipped, vocab_start, params)
            stats = reduce_vector(stats, loaded[3], tile, d, skipped, vocab_start, params)
        elif b < tile.vectors:  # KL's rescale is dear, so its two vectors share one.
            first, second = values_in(loaded[0], params), values_in(loaded[1], params)
            stats = online_update(stats, first[0] + second[0], first[1] + second[1], 0, params)
        else:
            stats = reduce_vector(stats, loaded[0], tile, a, skipped, vocab_start, params)
        a = following
    if STAGED:  # Here the loop reads only shared memory, and this order is the faster.
        stats = reduce_edges(stats, tile, skipped, vocab_start, label, params)
    return stats


@device_function
def reduce_edges(
    stats: SoftmaxStats, tile: Tile, skipped: int, vocab_start: int, label: int, params: LossParams
) -> SoftmaxStats:
    """Run the scalar loop: over the row's unaligned head and tail, and the label's vector.

    Only here is each column compared with the label.
    """
    edge = cuda.threadIdx.x
    while edge < to_int32(tile.edges + (VEC_SIZE if skipped >= 0 else 0)):
        in_skipped = vector_col(tile, skipped) + edge - tile.edges
        col = edge_col(tile, edge) if edge < tile.edges else in_skipped
        if not SKIP_LABEL or vocab_start + col != label:
            y = load_other(tile.other, tile.other_stride, col)
            v, u = values_of(tile.data[col * tile.stride], y, params)
            stats = online_update(stats, (v,), (u,), vocab_start + col, params)
        edge = after(edge)
    return stats


@device_function
def reduce_vector(
    stats: SoftmaxStats,
    loaded: Packed,
    tile: Tile,
    vector: int,
    skipped: int,
    vocab_start: int,
    params: LossParams,
) -> SoftmaxStats:
    if vector >= tile.vectors or vector == skipped:
        return stats
    values, others = values_in(loaded, params)
    return online_update(stats, values, others, vocab_start + vector_col(tile, vector), params)


@device_function
def values_in(loaded: Packed, params: LossParams) -> tuple[Vector, Vector]:
    """Return ``values_of`` each column that :func:`fetch` loaded."""
    values, others = widen(loaded)
    for i in range(VEC_SIZE):
        v, u = values_of(item(values, i), item(others, i), params)
        values, others = replace(values, i, v), replace(others, i, u)
    return values, others


# The backward pass of a row


@device_function
def backward_row(
    shard: LogitsShard,
    row: int,
    label: int,
    tile: Tile,
    split: RowSplit,
    params: LossParams,
    coeffs: GradCoeffs,
    grad: Rows[scalar_t],
) -> None:
    target, stride, start = row_pointer(grad, row), col_stride(grad), shard.vocab_start

    # 1. Write this thread's columns, as if none were the label.
    a = cuda.threadIdx.x
    while a < tile.vectors:
        b, c, d, following = next_vectors(tile, a)
        loaded = fetch(tile, a), fetch(tile, b), fetch(tile, c), fetch(tile, d)
        write_vector(target, stride, loaded[0], tile, a, start, coeffs, params)
        write_vector(target, stride, loaded[1], tile, b, start, coeffs, params)
        write_vector(target, stride, loaded[2], tile, c, start, coeffs, params)
        write_vector(target, stride, loaded[3], tile, d, start, coeffs, params)
        a = following

    edge = cuda.threadIdx.x
    while edge < tile.edges:
        col = edge_col(tile, edge)
        x, y = tile.data[col * tile.stride], load_other(tile.other, tile.other_stride, col)
        target[col * stride] = grad_of(x, y, start + col, coeffs, params)
        edge = after(edge)

    # 2. Overwrite the label's, which spares the loop a comparison at every column.
    col = label - start
    in_my_vectors = tile.first_col <= col < vector_col(tile, tile.vectors)
    at_an_edge = 0 <= col < shard.valid_cols and not tile.head <= col < tile.head + tile.body
    if in_my_vectors or (at_an_edge and cuda.blockIdx.x == 0):
        sync_row()  # Without it the thread that has this column could write it last.
        if cuda.threadIdx.x == 0:
            target[col * stride] = coeffs.at_label

    # 3. Padding has no gradient.
    if shard.valid_cols < shard.width:
        write_zeros(tile_of(grad, shard, row, shard.valid_cols, shard.width, split))


@device_function
def write_vector(
    target: Pointer[scalar_t],
    stride: int,
    loaded: Packed,
    tile: Tile,
    vector: int,
    vocab_start: int,
    coeffs: GradCoeffs,
    params: LossParams,
) -> None:
    if vector < tile.vectors:
        (values, others), col = widen(loaded), vocab_start + vector_col(tile, vector)
        for i in range(VEC_SIZE):
            grad = grad_of(item(values, i), item(others, i), col + i, coeffs, params)
            values = replace(values, i, grad)
        store_vector(target + tile.first_col * stride + vector * (VEC_SIZE * stride), values)


@device_function
def write_zeros(tile: Tile) -> None:
    vector = cuda.threadIdx.x
    while vector < tile.vectors:
        store_vector(tile.data + vector_col(tile, vector) * tile.stride, splat(acc_t(0)))
        vector = after(vector)
    edge = cuda.threadIdx.x
    while edge < tile.edges:
        tile.data[edge_col(tile, edge) * tile.stride] = acc_t(0)
        edge = after(edge)


# Tiles and loads


@device_function
def tile_of(
    rows: Rows[scalar_t], shard: LogitsShard, row: int, start: int, stop: int, split: RowSplit
) -> Tile:
    """Return this block's part of the columns ``start`` to ``stop``, numbered from ``start``."""
    stride, cols = col_stride(rows), stop - start
    data = row_pointer(rows, row) + start * stride
    head = 0 if STRIDED else min((-to_address(data) & (split.alignment - 1) & 0xFF) // SIZE, cols)
    body = (cols - head) & -VEC_SIZE
    first = cuda.blockIdx.x * split.vectors_per_block
    vectors = to_int32(max(min(body // VEC_SIZE - first, split.vectors_per_block), 0))
    edges = to_int32(cols - body if cuda.blockIdx.x == 0 else 0)
    staging = SLOT_BYTES + cuda.threadIdx.y * split.vectors_per_block * VECTOR_BYTES
    other = row_pointer(shard.other, row), shard.other.col_stride
    return Tile(data, stride, head + first * VEC_SIZE, vectors, head, body, edges, staging, *other)


@device_function
def vector_col(tile: Tile, vector: int) -> int:
    return tile.first_col + vector * VEC_SIZE


@device_function
def vector_of(tile: Tile, col: int) -> int:
    """Return the tile's vector that has the label's column, or -1."""
    vector = ((col - tile.first_col) & -VEC_SIZE) // VEC_SIZE  # An exact division is one shift.
    return to_int32(vector if SKIP_LABEL and 0 <= vector < tile.vectors else -1)


@device_function
def edge_col(tile: Tile, edge: int) -> int:
    """Number the columns before the vectors, then those after them."""
    return edge if edge < tile.head else edge + tile.body


@device_function
def after(index: int) -> int:
    """Take a step of a block-stride loop: to the next vector, or edge, that is this thread's."""
    return to_int32(index + cuda.blockDim.x)


@device_function
def next_vectors(tile: Tile, a: int) -> tuple[int, int, int, int]:
    """Return the three vectors that a thread loads with ``a``, and the one that follows them."""
    b, c = after(a), after(after(a))
    if DENSE or KL:  # Two vectors of each tensor are four loads, and all that the registers hold.
        return b, tile.vectors, tile.vectors, c
    return b, c, after(c), after(after(c))


@device_function
def stage(tile: Tile) -> None:
    """Copy the tile to shared memory. A thread reads only what it copied, so it waits alone."""
    source = tile.data + tile.first_col
    vector = cuda.threadIdx.x
    while vector < tile.vectors:
        cp_async(tile.staging + vector * VECTOR_BYTES, source + vector * VEC_SIZE)
        vector = after(vector)
    cp_async_wait_all()


@device_function
def fetch(tile: Tile, vector: int) -> tuple[Packed, Packed]:
    """Load a vector, and the second tensor's, if the tile has one of that number."""
    wanted, col = vector < tile.vectors, vector_col(tile, vector)
    if STAGED:
        logits = load_shared_vector(tile.staging + vector * VECTOR_BYTES, wanted)
    elif UNALIGNED:
        logits = load_elements(tile.data + col, 1, wanted)
    else:
        source = tile.data + tile.first_col * tile.stride
        logits = load_vector(source + vector * (VEC_SIZE * tile.stride), wanted)
    if OTHER_ALIKE:
        return logits, load_vector(tile.other + tile.first_col + vector * VEC_SIZE, wanted)
    if DENSE or KL:
        other = tile.other + col * tile.other_stride
        return logits, load_elements(other, tile.other_stride, wanted)
    return logits, splat(acc_t(0))


@device_function
def load_elements(source: Pointer[Any], stride: int, wanted: bool) -> Vector:
    """Load what cannot be loaded at once."""
    values = splat(acc_t(0))
    if wanted:
        for i in range(VEC_SIZE):
            values = replace(values, i, source[i * stride])
    return values


@device_function
def widen(loaded: tuple[Packed, Packed]) -> tuple[Vector, Vector]:
    """Turn what :func:`fetch` loaded into ``acc_t``."""
    values = loaded[0] if UNALIGNED else unpack(loaded[0])
    return values, unpack(loaded[1]) if OTHER_ALIKE else loaded[1]
