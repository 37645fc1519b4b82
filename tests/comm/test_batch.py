"""Group start and end, and coalescing."""

import pytest

from refimpl import InvalidArgumentError
from refimpl.spec import collectives as spec
from tests.comm.forms import neighbours, ring_in_a_batch
from tests.comm.gate import A_MOMENT, completes, shut, slow_producer
from tests.comm.values import RANKS, apply, assert_results, blank, per_rank

XS = per_rank(2, 4)


@pytest.mark.parametrize("nranks", RANKS)
def test_a_batch_of_different_calls_is_one_step(run, nranks):
    def body(group, x):
        sums, joined, passed = blank(x), blank(x, nranks * x.size), blank(x)
        before = group.sequence_number()
        with group.coalesce() as tasks:
            group.all_reduce(sums, x, sync_op=False)
            group.all_gather(joined, x, sync_op=False)
            group.recv(passed, neighbours(group)[1], sync_op=False)
            group.send(x, neighbours(group)[0], sync_op=False)
        assert [task.name for task in tasks] == ["all_reduce", "all_gather", "recv", "send"]
        assert {task.sequence for task in tasks} == {before + 1} == {group.sequence_number()}
        tasks[0].wait()
        return sums, joined, passed

    xs = per_rank(nranks, 5)
    sums, joined, passed = zip(*run(apply, nranks, body, xs), strict=True)
    assert_results(sums, spec.all_reduce(xs), xs)
    assert_results(joined, spec.all_gather(xs), xs)
    assert_results(passed, [xs[rank - 1] for rank in range(nranks)], xs)


def test_messages_to_one_peer_keep_their_order(run):
    def body(group, x):
        out = blank(x)
        with group.coalesce():
            for i in range(x.size):
                group.send(x, 1 - group.rank, offset=i, numel=1)
            for i in reversed(range(x.size)):
                group.recv(out, 1 - group.rank, offset=i, numel=1)
        return out

    assert_results(run(apply, 2, body, XS), [XS[1][::-1], XS[0][::-1]], XS)


def test_a_task_has_its_event_only_once_the_batch_has_ended(run):
    def body(group, x):
        out = ring_in_a_batch(group, x)
        with slow_producer(x) as late:
            with group.coalesce():
                group.send(late, 1 - group.rank, sync_op=False)
                task = group.recv(out, 1 - group.rank, sync_op=False)
                assert not task.is_completed()
            assert not completes(task, A_MOMENT)
        task.wait()
        return out

    assert_results(run(apply, 2, body, XS), XS[::-1], XS)


def test_one_synchronous_call_makes_the_calc_stream_wait_for_the_batch(run):
    def body(group, x):
        out = ring_in_a_batch(group, x)
        with shut(group.context().stream):
            with group.coalesce():
                group.send(x, 1 - group.rank)
                group.recv(out, 1 - group.rank, sync_op=False)
            return completes(group.device.calc_stream.record(), A_MOMENT)

    assert run(apply, 2, body, XS) == [False, False]


def test_group_start_and_end_nest(run):
    def body(group, x):
        group.group_start()
        with group.coalesce():
            group.group_start()
            task = group.all_reduce(x, x)
            group.group_end()
        assert (group.in_batch, task.sequence) == (True, 0)
        group.group_end()
        assert (group.in_batch, task.sequence) == (False, group.sequence_number())
        return x

    assert_results(run(apply, 2, body, XS), spec.all_reduce(XS), XS)


def nests(group, x):
    with group.coalesce():
        pass


def raises(group, x):
    raise InvalidArgumentError("the user's own")


MISTAKES = {
    "does not nest": nests,
    "the user's own": raises,
    r"each group_start\(\) needs one": lambda group, x: group.group_start(),
    r"needs one group_end\(\)": lambda group, x: group.group_end(),
    "a barrier cannot be part": lambda group, x: group.barrier(),
    "runs on one stream": lambda group, x: group.broadcast(x, x, use_calc_stream=True),
    "call 0 .* and call 1 .* share memory": lambda group, x: group.send(x[1:2], 1 - group.rank),
    "to itself, but receives": lambda group, x: group.send(blank(x), group.rank),
    "must have the shape": lambda group, x: group.all_reduce(blank(x, 1), x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_after_a_mistake_none_of_the_batch_runs_and_the_group_goes_on(run, message):
    def body(group, x):
        before, tasks = group.sequence_number(), []

        def batch():
            with group.coalesce():
                tasks.append(group.all_reduce(x, x))
                MISTAKES[message](group, x)

        with pytest.raises(InvalidArgumentError, match=message):
            batch()
        with pytest.raises(InvalidArgumentError, match="never ran"):
            tasks[0].wait()
        assert (group.in_batch, group.sequence_number()) == (False, before)
        group.all_reduce(x, x)
        return x

    assert_results(run(apply, 2, body, XS), spec.all_reduce(XS), XS)


def test_waiting_inside_the_batch_is_refused(run):
    def body(group, x):
        with group.coalesce():
            group.all_reduce(x, x).wait()

    with pytest.raises(InvalidArgumentError, match="not enqueued until its batch ends"):
        run(apply, 1, body, XS)


def test_an_empty_batch_does_nothing_and_an_end_needs_a_start(run):
    def body(group):
        before = group.sequence_number()
        with group.coalesce() as tasks:
            pass
        with pytest.raises(InvalidArgumentError, match="has no group_start"):
            group.group_end()
        return tasks, group.sequence_number() - before

    assert run(body, 2) == [([], 0)] * 2
