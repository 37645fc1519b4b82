"""The two passes of a GPU thread over its part of a row: statistics, and the gradient.

Both are bound by memory. So a thread moves 16 bytes at a time, next to its neighbours' 16, and
asks for four such vectors before it uses the first. A row need not start or end on a 16-byte
boundary: the few columns at its edges go one by one.
"""

from typing import TYPE_CHECKING, NamedTuple

from refimpl.kernels.primitives import (
    Packed,
    Values,
    exp2,
    finish_staging,
    larger,
    load,
    load_staged,
    load_vector,
    replace,
    splat,
    start_staging,
    store,
    store_vector,
    unpack,
)
from refimpl.kernels.row_math import (
    Options,
    Shard,
    Slopes,
    Stats,
    gradient_of,
    no_columns,
    rebase,
    value_of,
    weigh,
    weight_of,
)
from refimpl.kernels.rows import Rows, column_step, row_address
from refimpl.kernels.team import SLOT_BYTES, sync_row_in_block
from refimpl.kernels.template import (
    LANES,
    SIZE,
    SMOOTHING,
    STAGED,
    STRIDED,
    VECTOR_BYTES,
    WEIGHTED,
    device_function,
    real,
)

if TYPE_CHECKING:
    from numba import cuda

IN_FLIGHT = 4


class Split(NamedTuple):
    """How a launch divides each row."""

    #: The most vectors that one block takes.
    share: int
    #: The vectors start at a multiple of this many bytes.
    alignment: int


class Span(NamedTuple):
    """This block's part of a row. The row's first block also takes the columns at the edges."""

    #: The address of column 0, and the bytes from one column to the next.
    address: int
    step: int
    #: The block's first column, and how many vectors it takes from there.
    column: int
    vectors: int
    #: How many columns come before the row's first vector, and how many lie in its vectors.
    head: int
    body: int
    #: How many edge columns this block takes.
    edges: int


@device_function
def span_of(address: int, step: int, columns: int, split: Split) -> Span:
    """Divide ``columns`` columns, starting at ``address``, among the blocks of a row."""
    head = 0 if STRIDED else min((-address & split.alignment - 1) // SIZE, columns)
    vectors = (columns - head) // LANES
    first = cuda.blockIdx.x * split.share
    mine = max(min(vectors - first, split.share), 0)
    edges = columns - vectors * LANES if cuda.blockIdx.x == 0 else 0
    return Span(address, step, head + first * LANES, mine, head, vectors * LANES, edges)


@device_function
def logits_span(shard: Shard, row: int, split: Split) -> Span:
    """Return this block's part of a row of logits, short of the padding."""
    return span_of(row_address(shard.logits, row), column_step(shard.logits), shard.live, split)


@device_function
def edge_column(span: Span, edge: int) -> int:
    """Number the columns before the vectors, then those after them."""
    return edge if edge < span.head else edge + span.body


# Reading


@device_function
def stage(span: Span, split: Split) -> None:
    """Copy the span to shared memory. A thread reads only what it copied, so it waits alone."""
    source = span.address + span.column * SIZE
    vector = cuda.threadIdx.x
    while vector < span.vectors:
        start_staging(staged_offset(vector, split), source + vector * VECTOR_BYTES)
        vector += cuda.blockDim.x
    finish_staging()


@device_function
def staged_offset(vector: int, split: Split) -> int:
    offset: int = SLOT_BYTES + (cuda.threadIdx.y * split.share + vector) * VECTOR_BYTES
    return offset


@device_function
def fetch(span: Span, vector: int, split: Split) -> Packed:
    if STAGED:
        return load_staged(staged_offset(vector, split), vector < span.vectors)
    address = span.address + (span.column + vector * LANES) * span.step
    return load_vector(address, vector < span.vectors)


@device_function
def fetch_batch(span: Span, first: int, split: Split) -> tuple[Packed, ...]:
    """Ask for ``IN_FLIGHT`` vectors at once, so that their latencies overlap."""
    threads = cuda.blockDim.x
    return (
        fetch(span, first, split),
        fetch(span, first + threads, split),
        fetch(span, first + 2 * threads, split),
        fetch(span, first + 3 * threads, split),
    )


# The first pass


@device_function
def scan(span: Span, vocab_start: int, split: Split, options: Options) -> Stats:
    """Return the statistics of this thread's columns."""
    stats, threads = no_columns(), cuda.blockDim.x
    first = cuda.threadIdx.x
    while first < span.vectors:
        batch = fetch_batch(span, first, split)
        for k in range(IN_FLIGHT):
            vector = first + k * threads
            if vector < span.vectors:
                column = vocab_start + span.column + vector * LANES
                stats = absorb(stats, values_of(unpack(batch[k]), options), column, options)
        first += IN_FLIGHT * threads

    edge = cuda.threadIdx.x
    while edge < span.edges:
        column = edge_column(span, edge)
        value = value_of(load(span.address + column * span.step), options)
        stats = absorb(stats, (value,), vocab_start + column, options)
        edge += threads
    return stats


@device_function
def values_of(logits: Values, options: Options) -> Values:
    for lane in range(LANES):
        logits = replace(logits, lane, value_of(logits[lane], options))
    return logits


@device_function
def absorb(stats: Stats, values: Values, column: int, options: Options) -> Stats:
    """Merge neighbouring columns into a thread's statistics, taking them against the new top."""
    top = stats.top
    for lane in range(len(values)):
        top = larger(top, values[lane])
    stats = rebase(stats, top, options)

    # Summing the few new terms first keeps the long chain of additions short. Adding to -0.0
    # changes no number, so the compiler drops the first addition.
    total, gap, weight = real(-0.0), real(-0.0), real(-0.0)
    for lane in range(len(values)):
        below = top - values[lane]
        total += exp2(-below * options.rate)
        if SMOOTHING:
            w = weight_of(column + lane, options)
            gap += weigh(w, below) if WEIGHTED else below
            weight += w
    return Stats(top, stats.total + total, stats.gap + gap, stats.weight + weight)


# The second pass


@device_function
def write_gradient(
    span: Span,
    grad: Rows,
    row: int,
    vocab_start: int,
    slopes: Slopes,
    split: Split,
    options: Options,
) -> None:
    """Write the gradient of this thread's columns, as if none were the label."""
    target, step, threads = row_address(grad, row), column_step(grad), cuda.blockDim.x
    first = cuda.threadIdx.x
    while first < span.vectors:
        batch = fetch_batch(span, first, split)
        for k in range(IN_FLIGHT):
            vector = first + k * threads
            if vector < span.vectors:
                column, values = span.column + vector * LANES, unpack(batch[k])
                for lane in range(LANES):
                    at = vocab_start + column + lane
                    values = replace(values, lane, gradient_of(values[lane], at, slopes, options))
                store_vector(target + column * step, values)
        first += IN_FLIGHT * threads

    edge = cuda.threadIdx.x
    while edge < span.edges:
        column = edge_column(span, edge)
        x = load(span.address + column * span.step)
        store(target + column * step, gradient_of(x, vocab_start + column, slopes, options))
        edge += threads


@device_function
def correct_label(span: Span, grad: Rows, row: int, column: int, live: int, value: float) -> None:
    """Overwrite the label's gradient, which spares the loop a comparison at every column."""
    in_my_vectors = span.column <= column < span.column + span.vectors * LANES
    at_an_edge = 0 <= column < live and not span.head <= column < span.head + span.body
    if in_my_vectors or (at_an_edge and cuda.blockIdx.x == 0):
        sync_row_in_block()  # Without it the thread that has this column could write it last.
        if cuda.threadIdx.x == 0:
            store(row_address(grad, row) + column * column_step(grad), value)


@device_function
def write_zeros(grad: Rows, row: int, start: int, stop: int, split: Split) -> None:
    """Zero the gradient of padding, or of a whole ignored row."""
    step = column_step(grad)
    span = span_of(row_address(grad, row) + start * step, step, stop - start, split)
    vector = cuda.threadIdx.x
    while vector < span.vectors:
        store_vector(span.address + (span.column + vector * LANES) * step, splat(real(0)))
        vector += cuda.blockDim.x
    edge = cuda.threadIdx.x
    while edge < span.edges:
        store(span.address + edge_column(span, edge) * step, real(0))
        edge += cuda.blockDim.x
