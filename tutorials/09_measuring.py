r"""
9. Measuring a kernel
=====================

**Your kernel takes half a millisecond. Is that good?**

:Goal: Work out a kernel's least possible time, time it with events, and ask a profiler why.
:Needs: Lessons 6 and 7. No GPU: the times of the kernels were then recorded on one.
:Time: About 35 minutes.

A time means nothing until it stands beside the least that the hardware allows. So first work that
out, then measure, and only if the two are far apart go looking for the reason.
"""

# %%
# Time with events
# ----------------
# A launch returns at once, and the kernel runs later. So a clock on the host times the launch, and
# not the kernel. An *event* is a marker in the device's queue of work, which notes the time when
# the device reaches it. Put one on each side. (Lesson 10 is about these queues, called *streams*.)
#
# .. admonition:: Predict
#    :class: hint
#
#    ``course.pretend`` launches a kernel that takes 50 ms. What will each clock say?

import statistics
import time

import numpy as np

import refimpl
from refimpl import course
from refimpl.bench import ladder as benchmark
from refimpl.course import loads
from refimpl.course.figures import kernels as figures

device = refimpl.open_device(course.device_kind())
stream = device.calc_stream


def seconds_of(launch, samples=5):
    launch()  # Warm up: the first call may compile, and finds the caches cold.
    found = []
    for _ in range(samples):
        start, stop = device.new_event(timing=True), device.new_event(timing=True)
        stream.record(start)
        launch()
        stream.record(stop)
        stop.synchronize()
        found.append(stop.seconds_since(start))
    return statistics.median(found)


def slow_kernel():
    course.pretend("slow", 0.05, stream)


by_events = seconds_of(slow_kernel)
began = time.perf_counter()
slow_kernel()
by_the_host = time.perf_counter() - began
print(f"the host's clock: {1e3 * by_the_host:.1f} ms; events: {1e3 * by_events:.1f} ms")

# %%
# Warm up, repeat, and take the median. Two more traps remain. An input that fits in the GPU's *L2
# cache*, some tens of megabytes, never comes from HBM after the first run, so use a larger one. And
# a kernel of a few microseconds is over before the host has launched the next, so the events time
# the host unless other work is queued ahead.
#
# The yardstick
# -------------
# *Bandwidth* is the bytes that memory moves in a second. Measure it with a plain copy, which reads
# each byte and writes it. Here is this machine's:

source = device.array(np.ones(1 << 25, np.float32))
target = device.empty(source.shape, source.dtype)
seconds = seconds_of(lambda: device.copy(target, source))
print(f"a copy on {device.name} moves {2 * source.nbytes / seconds / 1e9:.0f} GB/s")
device.close()

# %%
# The ladder
# ----------
# ``refimpl.kernels.ladder`` has the ideas of lessons 3 to 7 as five kernels, each one idea above
# the last. They are templates, so that they can read bfloat16 and load 16 bytes. A forward pass
# must read each logit once, so it can at best match the copy's bandwidth.
#
# .. admonition:: Predict
#    :class: hint
#
#    We time two shapes of equal size, with long rows and with short ones. Shuffles speed up the
#    merge at the end of a row, and nothing else. In which shape will they matter?

results = benchmark.run() if device.kind == "cuda" else loads.recorded()
print("measured just now on" if device.kind == "cuda" else "no GPU here; recorded on", end=" ")
print(results.machine["GPU"])
for case, found in results.by_case().items():
    bandwidth = 2 * case.nbytes / found.pop("copy").device_seconds
    print(f"\n{case}: at {bandwidth / 1e9:.0f} GB/s, {1e3 * case.nbytes / bandwidth:.3f} ms")
    for name, it in found.items():
        share = case.nbytes / it.device_seconds / bandwidth
        print(f"  {name:26}{1e3 * it.device_seconds:7.3f} ms{share:6.0%} of the bandwidth")
figures.ladder(results)

# %%
# Here is how that reads on an H200. With long rows, a block for each row is 17 times as fast as a
# thread: it brings both coalescing and more threads. One pass gains another 1.7. Shuffles change
# nothing, since the merge is a sliver of a long row's work. Wide loads come near the copy.
#
# With short rows each of 256 threads has only four logits, so the merge is most of the work, and
# shuffles do help. Wide loads do not: half of the threads have none to make. There is no best
# kernel, only a best one for a shape, which is why lesson 8's kernel chooses its launch.
#
# The roofline
# ------------
# Why is bandwidth the right yardstick? A GPU has two limits: bytes a second, and floating-point
# operations (*FLOPs*) a second. It works at both at once, so the slower sets the time. A kernel's
# *arithmetic intensity* is its FLOPs for each byte that it must move, and the *roofline* is the
# most FLOPs a second that each intensity allows:
#
# .. math:: \min(\text{peak FLOP/s},\; \text{bandwidth} \times \text{intensity})
#
# The loss does about four operations on a 2-byte logit: a maximum, a subtraction, an exponential
# and a sum. For the peak we take the H200's rating for bfloat16 matrix products, and for the rest
# the recorded times.

case, found = next(iter(loads.recorded().by_case().items()))
bandwidth, peak = 2 * case.nbytes / found["copy"].device_seconds, 989e12
flops = 4 * case.rows * case.width
points = {
    name.removeprefix("rung "): (flops / case.nbytes, flops / found[name].device_seconds)
    for name in ("rung thread_per_row", "rung block_reduction", "rung wide_loads")
}
print(f"the loss: {flops / case.nbytes:.0f} FLOPs a byte; the ridge: {peak / bandwidth:.0f}")
figures.roofline(bandwidth, peak, points)

# %%
# Left of the *ridge* a kernel is *memory-bound*, and right of it *compute-bound*. The loss is far
# to the left. Once it touches the roof, only moving fewer bytes can help, as lesson 19 does.
#
# A kernel far *under* the roof is waiting, and is called *latency-bound*. An SM hides one warp's
# wait by running another, and holds up to 64 on this GPU. The share of those places that is filled
# is the *occupancy*. Registers and shared memory limit it, and so does a small grid:

places = 132 * 64  # SMs, times warps.
print(f"a thread for each of {case.rows} rows fills {case.rows / 32 / places:.0%} of the places")

# %%
# Ask the profiler
# ----------------
# NVIDIA's profiler, *Nsight Compute*, reads the GPU's own counters for each kernel that a program
# launches. This asks for five of them, at the first launch of each rung:
#
# .. code-block:: bash
#
#    ncu --clock-control none --kernel-id :::1 --launch-count 5 --kill yes --metrics \
#    gpu__time_duration.sum,\
#    dram__throughput.avg.pct_of_peak_sustained_elapsed,\
#    sm__throughput.avg.pct_of_peak_sustained_elapsed,\
#    sm__warps_active.avg.pct_of_peak_sustained_active,\
#    l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum \
#    refimpl bench --ladder
#
# On an H200, with the long rows, it prints a table like this for each:
#
# .. code-block:: text
#
#    refimpl_thread_per_row (32, 1, 1)x(256, 1, 1), Context 1, Stream 13, Device 0, CC 9.0
#      -------------------------------------------------- ----------- ------------
#      Metric Name                                        Metric Unit Metric Value
#      -------------------------------------------------- ----------- ------------
#      dram__throughput.avg.pct_of_peak_sustained_elapsed           %         2.61
#      gpu__time_duration.sum                                      ms         8.56
#      l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum          sector  536,881,152
#      sm__throughput.avg.pct_of_peak_sustained_elapsed             %         3.36
#      sm__warps_active.avg.pct_of_peak_sustained_active            %        12.49
#      -------------------------------------------------- ----------- ------------
#
# ``dram__throughput`` is the share of HBM's bandwidth in use, and ``sm__throughput`` that of the
# SMs' busiest unit. ``sm__warps_active`` is the occupancy, but only of the SMs that have work: 32
# of the 132 here, so it is four times our 3%. The sectors are those of global loads, which the
# simulator counted for you in lesson 7. :doc:`Its page </layers/jit>` names more counters.
#
# ======================  ============  ======  =======  =========  ===========
# Rung                    Microseconds  Memory  Compute  Occupancy  Sectors
# ======================  ============  ======  =======  =========  ===========
# ``thread_per_row``      8560          3%      3%       12%        536,881,152
# ``block_reduction``     439           28%     84%      60%        33,570,816
# ``online_single_pass``  286           39%     76%      94%        16,793,600
# ``warp_shuffles``       275           41%     79%      93%        16,793,600
# ``wide_loads``          149           75%     62%      69%        16,793,600
# ======================  ============  ======  =======  =========  ===========
#
# .. admonition:: Predict
#    :class: hint
#
#    The logits fill 16,777,216 sectors. Why does the first rung load 32 times as many, and the
#    second twice as many?
#
# Read a profile in this order:
#
# 1. Are there more sectors than the bytes fill? The first rung gets one 2-byte logit from each
#    32-byte sector, and like the second it reads every row twice. Coalesce, and read once.
# 2. Are memory and compute both low? Then the kernel waits, as the first does. Launch more threads,
#    or keep more loads in flight in each.
# 3. Is compute high? The middle three pay for an address, a load and a loop's step at every logit,
#    which our roofline did not count. Do more for each instruction, as wide loads do.
# 4. Is memory high? Then it is near the roof. Move fewer bytes, or stop.
# 5. Only then look at bank conflicts and barriers.
#
# Exercise
# --------
# The logits come from a matrix product: ``[rows, hidden]`` times ``[hidden, vocabulary]``, with all
# three matrices in bfloat16. Return the least time that it can take, on a GPU of this ``bandwidth``
# in bytes a second and this ``peak`` in FLOPs a second. A multiplication and an addition are a FLOP
# each. Then try 8,192 rows, as in training, and one row, as in generating text.


def head_seconds(rows, hidden, vocabulary, bandwidth, peak):
    raise NotImplementedError


course.check("head_seconds", head_seconds)

# %%
# .. admonition:: Solution
#    :collapsible: closed
#
#    With few rows the intensity is about the number of rows. So one row is memory-bound: it reads
#    the whole weight to use each number once. With 8,192 the product is compute-bound.
#
#    .. code-block:: python
#
#       def head_seconds(rows, hidden, vocabulary, bandwidth, peak):
#           nbytes = 2 * (rows * hidden + hidden * vocabulary + rows * vocabulary)
#           flops = 2 * rows * hidden * vocabulary
#           return max(nbytes / bandwidth, flops / peak)
#
# Read next
# ---------
# - `All About Rooflines <https://jax-ml.github.io/scaling-book/roofline/>`__, in "How To Scale Your
#   Model": the roofline for matrix products, and for the links between chips.
# - Triton's `do_bench <https://github.com/triton-lang/triton/blob/main/python/triton/testing.py>`__:
#   ``seconds_of``, which also empties the L2 cache before each run.
# - ``refimpl/bench/timer.py``, and ``refimpl bench --ladder``.
# - :doc:`Performance </performance>`: refimpl's own figures, and their method.
