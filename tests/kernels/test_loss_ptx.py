"""Each of the loss's CUDA kernels compiles without a GPU, to the instructions that make it fast."""

import re

import pytest

from refimpl import dtypes
from refimpl.jit import compiler
from refimpl.jit.kernel_spec import KernelSpec
from refimpl.jit.template import Variant
from refimpl.kernels import softmax
from refimpl.kernels.cross_entropy import cuda, rank_stats, reduction
from refimpl.kernels.cross_entropy.options import LossFlags
from tests.tiers import later, quick

HOPPER = (9, 0)
WIDE_LOAD, WIDE_STORE = "ld.global.v4.u32", "st.global.v4.u32"
EVERY_OPTION = {"smoothing": True, "weighted": True, "z_loss": True, "softcap": True}


def ptx_of(kernel, dtype, capability=HOPPER, strided=False, flags=None, **loss_flags):
    variant = Variant(dtypes.as_dtype(dtype), strided, flags or LossFlags(**loss_flags))
    spec = KernelSpec(kernel, variant)
    ptx = compiler.to_ptx(spec, capability)
    assert ".local" not in ptx
    # A pattern that ended in .f64 would backtrack for half a minute over Numba's long names.
    in_float64 = {name for name, rest in re.findall(r"(\w+)([\w. ]*)", ptx) if ".f64" in rest}
    assert dtype == "float64" or not in_float64
    assert len(re.findall(r"^\s*\.param .*_param_\d+", ptx, re.M)) == len(spec.packer()[0].format)
    assert f".entry {spec.symbol}(" in ptx
    assert compiler.link(ptx, capability).startswith(b"\x7fELF")
    return ptx


@pytest.mark.parametrize(
    ("kernel", "dtype"), [(cuda.local_stats_kernel, "float16"), (cuda.forward_kernel, "bfloat16")]
)
def test_the_forward_pass_has_four_wide_loads_in_flight(kernel, dtype):
    ptx = ptx_of(kernel, dtype)
    first_use = ptx.index("ex2.approx", ptx.index(WIDE_LOAD))
    assert ptx[:first_use].count(WIDE_LOAD) == 4
    assert "shfl.sync.bfly" in ptx


@pytest.mark.parametrize("dtype", ["bfloat16", later("float32")])
def test_the_backward_pass_loads_and_stores_16_bytes_at_a_time(dtype):
    ptx = ptx_of(cuda.backward_kernel, dtype)
    assert ptx.count(WIDE_LOAD) == 4
    assert ptx.count(WIDE_STORE) >= 4


def test_both_passes_in_one_kernel_read_global_memory_once():
    ptx = ptx_of(cuda.forward_backward_kernel, "bfloat16", staged=True, **EVERY_OPTION)
    assert re.search(r"cp\.async\.cg\.shared\.global .*, 16;", ptx)
    assert WIDE_LOAD not in ptx
    assert WIDE_STORE in ptx


@pytest.mark.parametrize("dtype", quick(["bfloat16", "float64"], "bfloat16"))
def test_an_older_gpu_gets_no_instruction_that_it_lacks(dtype):
    ptx = ptx_of(cuda.forward_backward_kernel, dtype, capability=(7, 5))
    assert WIDE_LOAD in ptx
    assert "cluster" not in ptx


def test_options_that_are_off_leave_no_instructions():
    def exponentials(**flags):
        return ptx_of(cuda.backward_kernel, "float32", strided=True, **flags).count("ex2.approx")

    # One for each of the four loads in flight, and one for the edges. A soft cap's tanh has more.
    assert exponentials() <= 5 < exponentials(softcap=True)


def test_the_reduction_compiles():
    assert "bar.sync" in ptx_of(reduction.reduce_cuda_kernel, "float32", weighted=True)
    assert "st.global" in ptx_of(reduction.partial_sums_kernel, "float32", weighted=True)


@pytest.mark.parametrize(
    "kernel",
    [
        rank_stats.merge_ranks_kernel,
        rank_stats.same_shards_kernel,
        softmax.local_max_kernel,
        softmax.rescale_kernel,
        softmax.softmax_and_loss_kernel,
        softmax.softmax_grad_kernel,
    ],
)
def test_the_small_kernels_compile(kernel):
    assert "st.global" in ptx_of(kernel, "float32", smoothing=True)
