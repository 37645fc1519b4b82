import itertools

import pytest

from refimpl import InvalidArgumentError, shard_range


def test_shards_tile_the_axis_and_differ_by_at_most_one():
    for length, size in itertools.product(range(20), range(1, 8)):
        shards = [range(*shard_range(length, rank, size)) for rank in range(size)]
        assert list(itertools.chain(*shards)) == list(range(length))
        widths = [len(shard) for shard in shards]
        assert widths == sorted(widths, reverse=True)
        assert widths[0] - widths[-1] <= 1


@pytest.mark.parametrize("arguments", [(-1, 0, 1), (4, 2, 2), (4, -1, 2), (4, 0, 0)])
def test_impossible_shards_are_refused(arguments):
    with pytest.raises(InvalidArgumentError):
        shard_range(*arguments)
