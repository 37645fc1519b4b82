"""Subgroups, connecting, sequence numbers and closing."""

import threading

import pytest

import refimpl
from refimpl import InvalidArgumentError, ProcessGroup
from refimpl.spec import collectives as spec
from tests.comm.forms import all_gather, all_reduce, broadcast, chain, neighbours
from tests.comm.tiers import exhaustive_on_a_gpu
from tests.comm.values import apply, assert_results, blank, per_rank


def keys_of(group):
    """List the communicators that a group has connected."""
    ours = (f"{group.ring_id} pair ", f"{group.ring_id} (")
    keys = (context.members.key for context in group.world.contexts)
    return sorted(k.removeprefix(group.ring_id) for k in keys if f"{k} (".startswith(ours))


@exhaustive_on_a_gpu()
def test_a_grid_of_subgroups_counts_roots_and_peers_in_its_own_ranks(run):
    def body(group, x):
        results = []
        for both in (([0, 1], [2, 3]), ([2, 0], [3, 1])):
            made = [group.new_group(ranks) for ranks in both]
            [mine] = filter(None, made)
            assert made.index(mine) == (group.rank in both[1])
            with mine:
                assert (mine.size, mine.ranks[mine.rank]) == (2, group.rank)
                results.append([all_gather(mine, x), broadcast(mine, x), chain(mine, x)])
        return results

    xs = per_rank(4, 3)
    results = run(apply, 4, body, xs)
    for axis, (low, high) in [(0, (0, 1)), (0, (2, 3)), (1, (0, 2)), (1, (1, 3))]:
        joined, from_root, received = zip(results[low][axis], results[high][axis], strict=True)
        assert_results(joined, spec.all_gather([xs[low], xs[high]]), xs)
        assert_results([*from_root, received[1]], [xs[high], xs[high], xs[low]], xs)


def test_a_subgroup_of_a_subgroup_outlives_its_parent(run):
    def body(group, x):
        parent = group.new_group([1, 2])
        if parent is None:
            return None
        with parent:
            child, alone = parent.new_group([0, 1]), parent.new_group([parent.rank])
        with child, alone:
            assert (child.ranks, alone.ranks) == ((1, 2), (group.rank,))
            return all_reduce(alone, all_reduce(child, x, "sum"), "sum")

    xs = per_rank(3, 4)
    assert_results(run(apply, 3, body, xs), [None, *spec.all_reduce(xs[1:])], xs)


@exhaustive_on_a_gpu()
def test_communicators_are_made_on_first_use_and_kept(run):
    def body(world, x):
        with world.new_group(range(3)) as group:
            seen = [keys_of(group)]
            chain(group, x)
            seen.append(keys_of(group))
            group.barrier()
            context = group.context()
            chain(group, x)
            group.barrier()
            assert group.context() is context
            seen.append(keys_of(group))
        return [*seen, keys_of(group)]

    pairs = [[" pair 0-1"], [" pair 0-1", " pair 1-2"], [" pair 1-2"]]
    assert run(apply, 3, body, per_rank(3, 2)) == [[[], own, ["", *own], []] for own in pairs]


@pytest.mark.parametrize("size", [3, 1])
def test_after_a_ring_exchange_every_rank_can_begin_by_sending(run, size):
    def body(world, x):
        with world.new_group(range(size), ring_exchange=True) as group:
            connected, (after, before), out = keys_of(group), neighbours(group), blank(x)
            assert len(connected) == min(size, 3)
            if size == 1:
                return x
            tasks = [group.send(x, after, sync_op=False), group.recv(out, before, sync_op=False)]
            for task in tasks:
                task.wait()
            assert keys_of(group) == connected
            return out

    xs = per_rank(size, 4)
    assert_results(run(apply, size, body, xs), [xs[rank - 1] for rank in range(size)], xs)


def test_eager_connect_makes_the_groups_communicator(run):
    def body(world):
        with world.new_group([0, 1], eager_connect=True) as group:
            return keys_of(group)

    assert run(body, 2) == [[""], [""]]


def test_the_group_and_each_pair_count_their_own_calls(run):
    def body(world, x):
        with world.new_group([0, 1]) as group:
            peer, counts = 1 - group.rank, []
            counts.append([group.sequence_number(), group.sequence_number(peer)])
            tasks = [group.all_reduce(x, x), group.barrier()]
            tasks.append(group.send(x, 1) if group.rank == 0 else group.recv(x, 0))
            counts.append([group.sequence_number(), group.sequence_number(peer)])
            assert "barrier, sequence number 2 on ring 0[0,1]" in repr(tasks[1])
            return counts, [task.sequence for task in tasks]

    assert run(apply, 2, body, per_rank(2, 2)) == [[[[0, 0], [2, 1]], [1, 2, 1]]] * 2


def test_closing_lets_calls_finish_and_refuses_later_ones(run):
    def body(world, x):
        group = world.new_group([0, 1])
        task = group.all_reduce(x, x, sync_op=False)
        group.close()
        group.close()
        assert group.closed
        assert task.is_completed()
        for call in (
            lambda: group.all_reduce(x, x),
            lambda: group.send(x, 1 - group.rank),
            lambda: group.new_group([0]),
            lambda: refimpl.ops.c_identity(x, group),
            group.barrier,
            group.connect,
            group.group_start,
        ):
            with pytest.raises(InvalidArgumentError, match="is closed"):
                call()
        assert keys_of(group) == []
        return all_reduce(world, x, "max")

    xs = per_rank(2, 4)
    assert_results(run(apply, 2, body, xs), spec.all_reduce(xs), xs)


def test_a_job_closes_what_its_ranks_left_open():
    def body(group):
        x, pair = group.device.array([1.0]), group.new_group([0, 1])
        pair.all_reduce(x, x)
        chain(pair, x)
        return pair, x

    before = set(threading.enumerate())
    for group, x in refimpl.spawn(body, 2, backend="local"):
        assert (group.closed, group.world.contexts) == (True, {})
        with pytest.raises(InvalidArgumentError, match="is closed"):
            group.all_reduce(x, x)
    assert set(threading.enumerate()) <= before


def test_long_subgroups_that_start_and_end_alike_have_different_names():
    def body(group):
        made = [group.new_group(set(range(10)) - {left_out}) for left_out in (4, 5)]
        return [each and each.ring_id for each in made]

    names = refimpl.spawn(body, 10, backend="local")
    assert names[0] == names[9]
    assert names[0][0] != names[0][1]


def test_a_ring_id_cannot_stand_for_two_sets_of_ranks(run):
    def body(group):
        with pytest.raises(InvalidArgumentError, match=r"ring 0 already joins the ranks \[0, 1\]"):
            ProcessGroup(group.world, 0, [group.rank])

    run(body, 2)
