"""The manager, and the flag that chooses between it and the older library."""

import pytest

import refimpl
from refimpl import InvalidArgumentError, ops
from refimpl.comm.manager import UNIFIED_COMM
from refimpl.spec import collectives as spec
from tests.comm.values import apply, assert_results, per_rank
from tests.ops.operator_forms import library

XS = per_rank(2, 3)


def test_has_get_create_and_release(run):
    def body(group, x):
        manager, results = group.world.manager, []
        for _ in range(2):  # The second ring must not find the first one's unique id.
            assert not manager.has("41")
            for missing in (manager.get, manager.release):
                with pytest.raises(InvalidArgumentError, match="ring 41 has no comm context"):
                    missing("41")
            context = manager.create("41")
            assert manager.has("41")
            assert manager.get("41") is manager.create("41") is context
            results.append(ops.c_allreduce_sum(x, 41))
            manager.release("41")
            assert context.closed
        with pytest.raises(InvalidArgumentError, match="ring id as text"):
            manager.create(41)
        return results

    for results in zip(*run(apply, 2, body, XS), strict=True):
        assert_results(results, spec.all_reduce(XS), XS)


def test_a_context_is_whole_when_a_barrier_is_its_first_call(run):
    def body(world):
        with world.new_group([0, 1]) as group:
            group.barrier()
            context = group.context()
            context.wait_for_calc()
            context.make_calc_wait()
            return context.device is group.device, context.stream is group.device.calc_stream

    assert run(body, 2) == [(True, False)] * 2


@pytest.mark.parametrize("unified", [True, False])
def test_the_flag_chooses_where_an_operators_communicator_is_kept(run, unified):
    def body(world, x):
        manager = world.world.manager
        with library(world, unified), world.new_group([0, 1]) as group:
            result = ops.c_allreduce_sum(x, group)
            place = group.ring_id, group.device.index
            assert manager.has(group.ring_id) == unified
            assert (place in manager.registry) != unified
        assert not manager.has(group.ring_id)
        assert place not in manager.registry
        return result

    assert_results(run(apply, 2, body, XS), spec.all_reduce(XS), XS)


def unified_in_a_new_job():
    return refimpl.spawn(lambda group: group.world.manager.unified, 1, backend="local")[0]


@pytest.mark.parametrize(
    ("text", "unified"),
    [(None, True), ("", True), ("1", True), ("True", True), ("0", False), ("false", False)],
)
def test_the_flag_is_read_from_the_environment(monkeypatch, text, unified):
    monkeypatch.delenv(UNIFIED_COMM, raising=False)
    if text is not None:
        monkeypatch.setenv(UNIFIED_COMM, text)
    assert unified_in_a_new_job() is unified


def test_a_bad_flag_is_named(monkeypatch):
    monkeypatch.setenv(UNIFIED_COMM, "maybe")
    with pytest.raises(InvalidArgumentError, match=f"{UNIFIED_COMM} must be 1, 0, true or false"):
        unified_in_a_new_job()
    for flags in ({"FLAGS_other": 1}, {UNIFIED_COMM: 2}, True):
        with pytest.raises(InvalidArgumentError, match=UNIFIED_COMM):
            refimpl.spawn(lambda _, flags=flags: ops.set_flags(flags), 1, backend="local")
