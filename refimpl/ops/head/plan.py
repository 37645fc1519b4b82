"""How the head divides its logits into chunks, of which one exists at a time.

Each chunk of rows has collectives of its own, so all ranks must divide the rows alike. They cannot
ask each other without a host wait, so the rows' plan reads only what they are sure to agree on.
Each rank divides its own columns as it likes.
"""

from typing import NamedTuple

from refimpl import dtypes
from refimpl.errors import InvalidArgumentError
from refimpl.jit.kernel_spec import ceil_div
from refimpl.kernels.cross_entropy.options import LossOptions

#: The workspace's rows are a multiple of this many elements long, which tensor cores need.
ALIGNMENT = 8
#: A product is quickest when its sides are multiples of this.
TILE = 128
#: A float32 sum is read and written for each chunk. This many terms make that cheap.
ENOUGH_TERMS = 4096
#: On each device, the fewest rows and bytes for which a default chunk keeps it busy.
_FEWEST_ROWS = {"cpu": 256, "cuda": 2048}
_FEWEST_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}


class Plan(NamedTuple):
    """The chunks along each axis. There is at least one, and the first is the longest."""

    rows: list[slice]
    columns: list[slice]


class Sizes(NamedTuple):
    """What a plan depends on, besides the number of rows."""

    device: str
    dtype: dtypes.DType
    hidden_size: int
    width: int
    ranks: int
    options: LossOptions
    workspace_bytes: int | None
    batch_invariant: bool
    soft_labels: bool


def scale_follows_forward(sizes: Sizes) -> bool:
    """Tell whether the float16 loss scale needs what only the forward pass finds."""
    return sizes.soft_labels and sizes.dtype == dtypes.float16


def chunk_rows(sizes: Sizes, keeps_weight_sum: bool) -> int:
    """Return the most rows in a chunk of the three products, or 0 if four suit the call better.

    With ``keeps_weight_sum`` the three products would need memory of their own for the whole of the
    weight's gradient, in ``acc_t``.
    """
    # A batch-invariant row's sums would differ from those of a call without gradients.
    if sizes.batch_invariant or scale_follows_forward(sizes):
        return 0
    width = _agreed_width(sizes)
    row_bytes = aligned(width) * sizes.dtype.itemsize
    if sizes.workspace_bytes is None:
        wanted = _FEWEST_BYTES[sizes.device] // row_bytes if width else 0
        if keeps_weight_sum:
            # With as many rows as the weight has columns, a chunk is as large as the weight's
            # gradient, and can have the memory that the gradient takes later.
            wanted = max(wanted, sizes.hidden_size)
        return max(_FEWEST_ROWS[sizes.device], min(wanted, ENOUGH_TERMS))
    sum_bytes = width * sizes.hidden_size * dtypes.compute_dtype(sizes.dtype).itemsize
    if not width or (keeps_weight_sum and sum_bytes > sizes.workspace_bytes):
        return 0
    return sizes.workspace_bytes // row_bytes


def by_rows(sizes: Sizes, rows: int, most_rows: int) -> Plan:
    """Plan the three products. A rank whose shard is too wide for them still takes four."""
    chunks = _divide(rows, most_rows, 1)
    if sizes.workspace_bytes is not None:
        return Plan(chunks, by_columns(sizes, chunks[0].stop).columns)
    return Plan(chunks, [slice(0, sizes.width)])


def by_columns(sizes: Sizes, rows: int) -> Plan:
    """Plan the four products: all rows at once, and the vocabulary in chunks."""
    column_bytes, given = max(rows, 1) * sizes.dtype.itemsize, sizes.workspace_bytes
    least = min(ENOUGH_TERMS, aligned(sizes.width)) if sizes.batch_invariant else ALIGNMENT
    if given is not None and given < least * column_bytes:
        raise InvalidArgumentError(
            f"workspace_bytes is {given}, but the smallest chunk takes {least * column_bytes}: "
            f"{rows} rows by {least} columns of {sizes.dtype}"
        )
    if sizes.batch_invariant:  # The columns alone decide the order of a row's sums.
        most = ENOUGH_TERMS
    elif given is not None:
        most = given // column_bytes
    else:
        busy = _FEWEST_BYTES[sizes.device] // column_bytes
        most = max(busy, min(2 * sizes.hidden_size, ENOUGH_TERMS), TILE)
    return Plan([slice(0, rows)], _divide(sizes.width, most, ALIGNMENT))


def aligned(columns: int) -> int:
    """Return the length of a row of the workspace."""
    return ceil_div(columns, ALIGNMENT) * ALIGNMENT


def _agreed_width(sizes: Sizes) -> int:
    """Estimate the widest shard, as every rank does. Return 0 if nothing tells."""
    if sizes.ranks == 1 or sizes.options.vocab_start is None:  # Then all shards are equal.
        return sizes.width
    # An eighth to spare allows for padding.
    return ceil_div(9 * (sizes.options.vocab_size or 0), 8 * sizes.ranks)


def _divide(length: int, most: int, unit: int) -> list[slice]:
    """Cut an axis into nearly equal chunks, whose lengths round up to at most ``most``."""
    if ceil_div(length, unit) * unit <= most:
        return [slice(0, length)]
    unit = TILE if most >= 4 * TILE else unit
    units = ceil_div(length, unit)
    step = unit * ceil_div(units, ceil_div(units, most // unit))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
