"""How an axis is divided among ranks."""

from refimpl.errors import InvalidArgumentError


def shard_range(length: int, rank: int, size: int) -> tuple[int, int]:
    """Return the ``(start, stop)`` of ``rank``'s shard of ``length`` items among ``size`` ranks.

    Shards differ by at most one item, and the longer ones come first.

    >>> [shard_range(5, rank, 3) for rank in range(3)]
    [(0, 2), (2, 4), (4, 5)]
    """
    if length < 0 or not 0 <= rank < size:
        raise InvalidArgumentError(
            f"shard_range needs length >= 0 and 0 <= rank < size, "
            f"but got length={length}, rank={rank}, size={size}"
        )
    width, longer = divmod(length, size)
    start = rank * width + min(rank, longer)
    return start, start + width + (rank < longer)
