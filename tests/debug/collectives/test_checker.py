"""The collective checker names each mistake, and leaves right programs alone."""

import itertools
import json
import os
import random
import re
import threading
import time

import numpy as np
import pytest

import refimpl
from refimpl import CommMismatchError, CommTimeoutError
from refimpl.comm import calls
from refimpl.comm.store import MemoryStore
from refimpl.debug.collectives import checker, deadlock, report
from refimpl.debug.collectives.deadlock import ChannelCount, ChannelSlot, PendingCall, RankSnapshot
from refimpl.local import LocalCommContext
from tests.debug.collectives import mistakes
from tests.debug.collectives.mistakes import MISTAKES

SEEDS = int(os.environ.get("REFIMPL_TEST_SEEDS", "0")) or None
#: Each mistake ends its job, and a job of processes takes seconds to start.
QUICK = list(itertools.product((mistakes.count, mistakes.skipped), ("mpi", "nccl")))


def spawn(fn, nranks, *args, backend="local"):
    return refimpl.spawn(fn, nranks, args=args, backend=backend, debug=True, timeout=100)


def cases(programs, quick=()):
    """Each program on each backend. The quick tier has ``local``, and the ``quick`` pairs."""
    for program, backend in itertools.product(programs, ("local", "mpi", "nccl", "flagcx")):
        marks = [pytest.mark.gpu] * (backend in ("nccl", "flagcx"))
        marks += [pytest.mark.exhaustive] * (backend != "local" and (program, backend) not in quick)
        yield pytest.param(program, backend, marks=marks, id=f"{backend}-{program.__name__}")


@pytest.mark.parametrize(("program", "backend"), list(cases(MISTAKES, QUICK)), indirect=["backend"])
def test_a_mistake_is_named(program, backend):
    with pytest.raises(CommMismatchError, match="(?s)" + MISTAKES[program]) as caught:
        spawn(program, 3, backend=backend)
    assert re.search(r"mistakes\.py:\d+", str(caught.value))


def test_a_librarys_own_error_does_not_hide_the_mistake(monkeypatch):
    def fail(self, *_):
        raise self.vendor_error("internal error", remote=False)

    monkeypatch.setattr(LocalCommContext, "send", fail)
    with pytest.raises(CommMismatchError, match="ranks 0, 1 wait for each other"):
        spawn(mistakes.both_send_first, 2)
    with pytest.raises(refimpl.RefimplError, match=r"internal error\. If both ranks send first"):
        refimpl.spawn(mistakes.both_send_first, 2, backend="local", debug=False)


def test_the_table_has_every_rank_and_no_rank_gets_a_result(monkeypatch):
    monkeypatch.setattr("refimpl.debug.collectives.matching._STRAGGLER_SECONDS", 60)
    line, results, together = mistakes.count.__code__.co_firstlineno + 2, [], threading.Barrier(3)

    def step(group):
        together.wait()
        results.append(mistakes.count(group))

    with pytest.raises(CommMismatchError) as caught:
        spawn(step, 3)
    assert results == []
    assert str(caught.value).splitlines()[1:] == [
        f"  ranks 0, 1  all_reduce(4 x float32, sum)  {mistakes.__file__}:{line}",
        f"  rank 2      all_reduce(5 x float32, sum)  {mistakes.__file__}:{line}",
    ]


def _shaped(group, name, shapes):
    shape = shapes[group.rank]
    x, out = (group.device.array(np.ones(shape)) for _ in "xo")
    whole = group.device.array(np.ones((2 * shape[0], *shape[1:])))
    arguments = {
        "all_gather": (whole, x), "reduce_scatter": (out, whole), "gather": (whole, x, 0),
        "scatter": (x, whole, 0), "all_to_all": (out, x), "reduce": (out, x),
    }  # fmt: skip
    if name == "send":
        (group.recv if group.rank else group.send)(x, 1 - group.rank)
    else:
        getattr(group, name)(*arguments.get(name, (x, x)))


@pytest.mark.parametrize(
    "name",
    [
        "broadcast",
        "reduce",
        "all_gather",
        "reduce_scatter",
        "gather",
        "scatter",
        "all_to_all",
        "send",
    ],
)
def test_every_call_compares_shapes_but_a_flat_buffer_fits_any(name):
    with pytest.raises(CommMismatchError, match="on the shape"):
        spawn(_shaped, 2, name, [(2, 4), (4, 2)])
    for other in ((8,), (2, 1, 4)):
        spawn(_shaped, 2, name, [(2, 4), other])


def test_two_ranks_differ_in_order_though_each_agrees_with_the_first():
    turns = [threading.Event() for _ in range(4)]

    def step(group):
        pair, x = group.new_group([1, 2], eager_connect=True), group.device.array([1])
        group.barrier()
        if group.rank == 1:
            pair.all_reduce(x, x, sync_op=False)
        assert group.rank == 0 or turns[group.rank].wait(60)
        group.all_reduce(y := group.device.array([1]), y, sync_op=False)
        turns[group.rank + 1].set()

    with pytest.raises(CommMismatchError, match="ranks 1, 2 make their calls in different orders"):
        spawn(step, 3)


def test_each_rank_reads_as_much_of_the_store_however_many_there_are(monkeypatch):
    fetch, found = MemoryStore.fetch, []

    def counted(store, key, timeout):
        value = fetch(store, key, timeout)
        found.append(value is not None and "debug" in key)
        return value

    monkeypatch.setattr(MemoryStore, "fetch", counted)
    spawn(lambda group: group.barrier(), 32)
    assert 32 < sum(found) <= 8 * 32


def test_the_table_says_what_an_operator_made_the_call_for():
    def step(group):
        x = group.device.array([1.0] * (group.rank + 1))
        call = calls.all_reduce(group.members, x, x, "sum")._replace(purpose=f"{x.size} rows")
        group.context().submit([call], group.device.calc_stream)

    with pytest.raises(CommMismatchError, match=r"rank 1 +all_reduce\(2 x .*\) for 2 rows"):
        spawn(step, 2)


def test_catching_the_error_does_not_save_the_job():
    def step(group):
        with pytest.raises(CommMismatchError):
            mistakes.root(group)

    with pytest.raises(CommMismatchError):
        spawn(step, 2)


@pytest.mark.parametrize("waits", [False, True], ids=["ends", "waits"])
def test_a_call_without_its_match_is_found_though_it_moves_nothing(waits, monkeypatch):
    monkeypatch.setattr(LocalCommContext, "compares_sizes", waits)

    def step(group):
        if group.rank == 0:
            group.gather(group.device.empty(0, np.int8), group.device.empty(0, np.int8))

    with pytest.raises(CommMismatchError, match=r"rank 1 skipped it:\n +rank 0 +gather"):
        spawn(step, 2)


def test_without_debugging_a_timeout_names_the_call():
    def step(group):
        group.barrier()
        if group.rank == 0:
            group.world.timeout = 0.1
            group.all_reduce(x := group.device.array([1.0]), x).synchronize()
        group.world.wait_for("never", "rank 0 to fail")

    with pytest.raises(CommTimeoutError, match=r"all_reduce \(sequence number 2 on ring 0\)"):
        refimpl.spawn(step, 2, backend="local")


def test_a_call_does_not_wait_for_its_peer():
    made = threading.Event()

    def step(group):
        x = group.device.array([1.0])
        assert group.rank == 0 or made.wait(60)
        tasks = [group.all_reduce(x, x, sync_op=False) for _ in range(3)]
        assert group.rank or not tasks[0].is_completed()
        made.set()
        tasks[-1].wait()
        return x.numpy()[0]

    assert spawn(step, 2) == [8, 8]


def test_a_batch_proceeds_before_all_its_peers_have_come(monkeypatch):
    """Rank 2 sends only once rank 1 has got what the same batch of rank 0 sent."""
    monkeypatch.setattr(checker, "_POLL_SECONDS", 0.002)

    def step(group):
        x, y = group.device.array([group.rank]), group.device.array([-1])
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        time.sleep(0.03 * group.rank)
        with group.coalesce():
            group.recv(y, before)
            if group.rank == 0:
                group.send(x, after)
        if group.rank:
            y.numpy()
            with group.coalesce():
                group.send(x, after)
        return y.numpy()[0]

    assert spawn(step, 3) == [2, 0, 1]


def test_a_slow_rank_may_outlast_the_timeout_after_its_last_call():
    def step(group):
        group.barrier()
        group.world.timeout = 0.05
        time.sleep(0.3 * group.rank)
        return group.rank

    assert spawn(step, 2) == [0, 1]


def _random_calls(group, seed, skip=None):
    """Make calls on overlapping groups in one order, with ranks dawdling and waiting at random."""
    plan, mine = random.Random(seed), random.Random(f"{seed} {group.rank}")
    members = [range(4), [0, 1, 2], [1, 3], [0, 2, 3]]
    groups = [group, *map(group.new_group, members[1:])]
    made = 0
    for _ in range(14):
        number = plan.randrange(len(groups))
        kind = plan.choice(["all_reduce", "gather", "scatter", "all_to_all", "send", "ring"])
        first, second = plan.sample(range(len(members[number])), 2)
        if (g := groups[number]) is None or (kind == "send" and g.rank not in (first, second)):
            continue
        made += 1
        if (group.rank, made) == skip:
            continue
        time.sleep(mine.choice([0, 0, 0, 0.008]))
        x, whole = (g.device.array(np.ones(size, np.float32)) for size in (2, 2 * g.size))
        options = {"sync_op": mine.random() < 0.5}
        if kind == "send":
            call, peer = (g.send, second) if g.rank == first else (g.recv, first)
            task = call(x, peer, **options)
        elif kind == "ring":
            with g.coalesce():
                g.send(x, (g.rank + 1) % g.size, **options)
                task = g.recv(whole[:2], (g.rank - 1) % g.size, **options)
        else:
            arguments = {"gather": (whole, x, first), "scatter": (x, whole, first)}
            task = getattr(g, kind)(*arguments.get(kind, (whole, whole)), **options)
        if mine.random() < 0.3:
            task.synchronize()
    for each in groups[1:]:
        if each is not None:
            each.close()
    return made


def _random_programs(group, seeds):
    checker._POLL_SECONDS = 0.002  # Look for a hang all the time.
    return sum(_random_calls(group, seed) for seed in range(seeds))


@pytest.mark.parametrize(
    ("program", "backend"),
    list(cases([_random_programs], [(_random_programs, "mpi")])),
    indirect=["backend"],
)
def test_right_programs_raise_no_alarm(program, backend, monkeypatch):
    monkeypatch.setattr(checker, "_POLL_SECONDS", checker._POLL_SECONDS)
    seeds = SEEDS or {"local": 12, "mpi": 3}.get(backend, 1)
    assert min(spawn(program, 4, seeds, backend=backend)) > 3 * seeds


@pytest.mark.parametrize("seed", range(SEEDS or 12))
def test_any_skipped_call_is_a_mismatch_and_never_a_hang(seed, monkeypatch):
    monkeypatch.setattr(checker, "_POLL_SECONDS", 0.005)
    rank = seed % 4
    with pytest.raises(CommMismatchError, match=r"ranks? "):
        spawn(_random_calls, 4, seed, (rank, 1 + seed // 4 % 3))


def test_the_store_does_not_grow_with_the_calls(monkeypatch):
    monkeypatch.setattr(checker, "_POLL_SECONDS", 0.5)

    def step(group, count):
        for _ in range(count):
            group.barrier()
        return group.world.store

    few, many = (spawn(step, 3, count)[0] for count in (1, 100))
    assert isinstance(many, MemoryStore)
    assert len(many._values) == len(few._values)


def test_a_stale_snapshot_is_no_deadlock():
    """Rank 1 was once waiting for a call that rank 0 has made since, and has gone on."""
    step = PendingCall(1, "r", "call", "line", [ChannelSlot("r", 1, [0])], [])
    later = PendingCall(2, "r", "call", "line", [ChannelSlot("r", 2, [1])], [])
    states = {
        0: RankSnapshot({"r": ChannelCount(2, [1], "", "")}, [later], [2], False, ""),
        1: RankSnapshot({"r": ChannelCount(1, [0], "", "")}, [step], [1], False, ""),
    }
    assert RankSnapshot.from_json(json.loads(json.dumps(states[0]))) == states[0]
    assert deadlock.find_deadlock(states) is None


def test_a_table_stays_small_and_keeps_the_odd_ones_out():
    rows = [(rank, [f"call {rank // 10 if rank < 200 else 'odd'}"]) for rank in range(201)]
    lines = report.table(rows).splitlines()[1:]
    assert len(lines) == 13
    assert " ".join(lines[0].split()) == "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more call 0"
    assert lines[-2].split() == ["rank", "200", "call", "odd"]
