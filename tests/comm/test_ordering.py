"""The table of ``sync_op`` and ``use_calc_stream``, and tasks. A gate stands in for slow work."""

from contextlib import nullcontext

import numpy as np
import pytest

from refimpl import CommTimeoutError, InvalidArgumentError
from refimpl.comm import CommContext
from refimpl.spec import collectives as spec
from tests.comm.gate import A_MOMENT, PATIENCE, WRONG, completes, planted, shut, slow_producer
from tests.comm.values import apply, assert_results, blank, per_rank

XS = per_rank(2, 6)
SUMS = spec.all_reduce(XS)
ROWS = {
    "calc stream": {"sync_op": True, "use_calc_stream": True},
    "synchronous": {"sync_op": True, "use_calc_stream": False},
    "asynchronous": {"sync_op": False, "use_calc_stream": False},
}


def on_two_ranks(run, body):
    def warmed_up(group, x):
        group.all_reduce(blank(x), x).synchronize()
        return body(group, x)

    return run(apply, 2, warmed_up, XS)


def reduce_a_late_input(group, x, how, watch=A_MOMENT):
    out = blank(x)
    with slow_producer(x) as late:
        task = group.all_reduce(out, late, **how)
        ended_early = completes(task, watch)
    task.wait()
    return out, ended_early


@pytest.mark.parametrize("row", ROWS)
def test_a_call_returns_at_once_and_runs_after_the_calc_streams_work(run, row):
    results = on_two_ranks(run, lambda group, x: reduce_a_late_input(group, x, ROWS[row]))
    assert_results([out for out, _ in results], SUMS, XS)
    assert not any(ended_early for _, ended_early in results)


def test_without_that_wait_the_data_is_wrong(run):
    def body(group, x):
        with planted(group, CommContext, "wait_for_calc", lambda _: None):
            return reduce_a_late_input(group, x, ROWS["synchronous"], PATIENCE)[0]

    with pytest.raises(WRONG, match=r"is np.float64\(0.0\)|all_reduce"):
        assert_results(on_two_ranks(run, body), SUMS, XS)


@pytest.mark.parametrize("row", ROWS)
def test_which_calls_run_on_the_comm_stream_and_hold_up_the_calc_stream(run, row):
    def body(group, x):
        out, seen, calc = blank(x), blank(x), group.device.calc_stream
        with shut(group.context().stream):
            task = group.all_reduce(out, x, **ROWS[row])
            call_ended = completes(task, PATIENCE if row == "calc stream" else A_MOMENT)
            calc_went_on = completes(calc.record(), A_MOMENT if row == "synchronous" else PATIENCE)
            if row == "asynchronous":
                task.wait()
                assert not completes(calc.record(), A_MOMENT)
            group.device.copy(seen, out)
        return seen, (call_ended, calc_went_on)

    results = on_two_ranks(run, body)
    assert_results([seen for seen, _ in results], SUMS, XS)
    expected = [row == "calc stream", row != "synchronous"]
    assert [states for _, states in results] == [expected] * 2


def test_an_asynchronous_call_overlaps_later_work_on_the_calc_stream(run):
    def body(group, x):
        out, calc = blank(x), group.device.calc_stream
        with shut(group.context().stream):  # The call cannot end before the later work begins.
            task = group.all_reduce(out, x, sync_op=False)
            later = shut(calc)
            later.__enter__()
        try:
            assert completes(task)
            assert not calc.record().is_completed()
        finally:
            later.__exit__(None, None, None)
        return out

    assert_results(on_two_ranks(run, body), SUMS, XS)


def test_an_asynchronous_call_on_the_calc_stream_is_refused(run):
    def body(group, x):
        with pytest.raises(InvalidArgumentError, match="use_calc_stream=True needs sync_op=True"):
            group.all_reduce(x, x, sync_op=False, use_calc_stream=True)
        return x

    assert_results(on_two_ranks(run, body), XS, XS)


def test_calls_on_both_streams_match_in_the_order_that_they_were_made(run):
    def body(group, x):
        sums, largest = blank(x), blank(x)
        with shut(group.context().stream) if group.rank == 0 else nullcontext():
            task = group.all_reduce(sums, x, sync_op=False)
            completes(group.all_reduce(largest, x, "max", use_calc_stream=True), A_MOMENT)
        task.wait()
        return sums, largest

    sums, largest = zip(*on_two_ranks(run, body), strict=True)
    assert_results(sums, SUMS, XS)
    assert_results(largest, spec.all_reduce(XS, "max"), XS)


@pytest.mark.parametrize("wait", ["synchronize", "wait"])
def test_a_timeout_is_kept_and_the_task_can_be_waited_for_again(run, wait):
    def body(group, x):
        with slow_producer(x) as late:
            task = group.all_reduce(late, late, sync_op=False)
            with pytest.raises(CommTimeoutError, match=r"0.02 s for all_reduce, sequence number"):
                getattr(task, wait)(timeout=0.02)
            for bad in (-1, np.nan, "1"):
                with pytest.raises(InvalidArgumentError, match="timeout must be seconds"):
                    getattr(task, wait)(bad)
        getattr(task, wait)(timeout=PATIENCE)
        assert task.is_completed()
        return late

    assert_results(on_two_ranks(run, body), SUMS, XS)


@pytest.mark.parametrize("way", ["synchronize", "blocks_host", "barrier", "barrier's wait"])
def test_what_blocks_the_host_until_a_slow_rank_is_done(run, way):
    def body(group, x):
        store, key = group.world.store, f"done {way}"
        task = None
        if group.rank == 1:
            with shut(group.device.calc_stream):
                if "barrier" in way:
                    task = group.barrier(sync_op=False)
                else:
                    task = group.all_reduce(x, x, sync_op=False)
                assert not completes(task, 4 * A_MOMENT)
                store.set(key, b"")
            task.wait()
            return True
        if way == "barrier":
            task = group.barrier()
        elif way == "barrier's wait":
            (task := group.barrier(sync_op=False)).wait()
        elif way == "synchronize":
            (task := group.all_reduce(x, x)).synchronize()
        else:
            task = group.all_reduce(x, x, sync_op=False)
            task.blocks_host = True
            task.wait()
        return task.is_completed() and store.check(key)

    assert on_two_ranks(run, body) == [True, True]


def test_a_wait_chain_extends_a_task_to_another_streams_work(run):
    def body(group, x):
        seen, side = blank(x), group.device.new_stream("side")
        task = group.all_reduce(x, x, sync_op=False)
        task.synchronize()
        with pytest.raises(InvalidArgumentError, match="stream must be"):
            task.update_wait_chain("side")
        with shut(side):
            group.device.copy(seen, x, side)
            task.update_wait_chain(side)
            assert not completes(task, A_MOMENT)
            task.wait()
            assert not completes(group.device.calc_stream.record(), A_MOMENT)
        return seen

    assert_results(on_two_ranks(run, body), SUMS, XS)


def test_a_pair_has_a_stream_of_its_own_which_waits_for_the_calc_stream(run):
    def body(group, x):
        def pass_on(tensor):
            return group.send(tensor, 1) if group.rank == 0 else group.recv(tensor, 0)

        pass_on(blank(x)).synchronize()
        with shut(group.context().stream):
            with slow_producer(x) as late:
                task = pass_on(late)
                assert not completes(task, A_MOMENT)
            assert completes(task)
        return late

    assert_results(on_two_ranks(run, body), [XS[0], XS[0]], XS)
