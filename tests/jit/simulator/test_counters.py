"""The simulator's counts follow NVIDIA's rules, and on a GPU they equal Nsight Compute's."""

import collections
import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from refimpl import InvalidArgumentError, ops
from refimpl.debug import enqueue_kernel
from refimpl.jit.simulator import SimulatedGpu, profile, simulate
from tests.jit.simulator.traffic import GLOBAL, SHARED, launch_of

METRICS = {
    "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": ("global load", "requests"),
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": ("global load", "sectors"),
    "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum": ("global store", "requests"),
    "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum": ("global store", "sectors"),
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum": ("shared load", "wavefronts"),
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum": ("shared load", "bank_conflicts"),
}


def counters_of(name):
    kernel, threads, arguments = launch_of(name)
    return simulate(kernel, *arguments, blocks=1, threads=threads)


@pytest.mark.parametrize("name", GLOBAL)
def test_requests_and_sectors(name):
    counts = counters_of(name).total("global load", "x")
    assert (counts.requests, counts.sectors) == GLOBAL[name][-1]


@pytest.mark.parametrize("name", SHARED)
def test_wavefronts_and_bank_conflicts(name):
    counts = counters_of(name).total("shared load")
    assert (counts.wavefronts, counts.bank_conflicts) == SHARED[name][-1]


def test_the_table_has_a_row_for_each_line_and_kind():
    rows = [row.split()[:5] for row in str(counters_of("a-column")).splitlines()[1:]]
    assert [row[:4] for row in rows if row[0] != "syncthreads"] == [
        ["global", "load", "33", "132"],
        ["shared", "store", "33", "0"],
        ["global", "store", "1", "4"],
        ["shared", "load", "1", "31"],
    ]


@pytest.mark.parametrize("names", [("global loads",), ("global load", "y")])
def test_a_misspelt_name_is_refused_and_not_counted_as_nothing(names):
    with pytest.raises(InvalidArgumentError, match=names[-1]):
        counters_of("coalesced").total(*names)


@pytest.fixture(scope="module")
def profiled():
    """Each pattern's metrics, from one run of the profiler."""
    profiler = ["ncu", "--csv", "--clock-control", "none", "--metrics", ",".join(METRICS)]
    command = [*profiler, sys.executable, "-m", "tests.jit.simulator.traffic"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    names, found = [*GLOBAL, *SHARED], collections.defaultdict(dict)
    for row in csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"')):
        metrics = found[names[int(row["ID"])]]
        metrics[row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
    return found


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
@pytest.mark.parametrize("name", GLOBAL | SHARED)
def test_the_profiler_counts_the_same(name, profiled):
    counters, measured = counters_of(name), profiled[name]
    assert measured == {m: getattr(counters.total(kind), it) for m, (kind, it) in METRICS.items()}


def test_a_profile_lists_a_device_s_launches_of_both_kinds():
    kernel, threads, (*arrays, stride, start) = launch_of("stride-2")
    with SimulatedGpu() as device:
        out, x = map(device.array, arrays)
        launch = {"reads": [x], "writes": [out], "blocks": 1, "threads": threads}
        with profile(device) as launches:
            enqueue_kernel(kernel, out, x, stride, start, **launch)
            ops.cross_entropy(x[:1024].reshape((1, 1024)), device.array([0]))
        enqueue_kernel(kernel, out, x, stride, start, **launch)
    mine, loss = launches
    assert mine.total("global load", "x").sectors == 8
    assert sum(it.counts().nbytes for it in loss.requests if it.size == 16) == 4096
