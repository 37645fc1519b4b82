"""The fused head against ``spec``, for each way of chunking, and what it must get right."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import refimpl
from refimpl import CommMismatchError, InvalidArgumentError, dtypes
from refimpl.device.core import Observer
from refimpl.jit.simulator import SimulatedGpu
from refimpl.kernels.cross_entropy.options import LossOptions
from refimpl.ops import head
from refimpl.ops.head import plan
from refimpl.spec import head as spec
from tests.ops.head import check, join, problem, relative_error, solve, solve_shard

FORMS = ("together", "apart", "stats")


def upstreams_for(form, arguments):
    if arguments.get("reduction", "none") != "none":
        return [np.float32(0.3)]
    shape = (3 if form == "stats" else 1, *arguments["hidden"].shape[:-1])
    return [*np.random.default_rng(1).standard_normal(shape).astype(np.float32)]


def solve_and_check(device, form, arguments):
    upstreams = upstreams_for(form, arguments)
    found = solve(device, None, form, arguments, upstreams)
    check(form, arguments, upstreams, *found)
    return found


class Names(Observer):
    """The work that was enqueued, and the waits, with the stream of each."""

    def __init__(self, device):
        self.seen = []
        device.observers.append(self)

    def enqueuing(self, stream, name, work, reads, writes):
        self.seen.append((name, stream.name.split()[0]))
        return work

    def stream_waited(self, stream, event):
        self.seen.append(("wait", stream.name.split()[0]))

    def count(self, start):
        return sum(name.startswith(start) for name, _ in self.seen)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workspace", [None, 2 * 40 * 4, 10 * 16 * 4])
def test_each_way_of_chunking(device, form, workspace):
    for batch in [(2, 5), (), (0,)]:
        if form == "together" or not workspace or workspace >= 10 * 8 * 4:
            arguments = problem(batch, bias=batch == (2, 5)) | {"workspace_bytes": workspace}
            solve_and_check(device, form, arguments)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_token_weights_and_padding_where_nothing_counts(device, reduction):
    arguments = problem((10,), bias=True) | {"reduction": reduction, "vocab_size": 21}
    arguments["labels"] = np.where(arguments["labels"] < 0, -100, arguments["labels"] % 21)
    arguments["weight"][21:] = arguments["bias"][21:] = np.nan
    arguments["token_weight"] = np.where(arguments["labels"] < 0, np.nan, np.linspace(-1, 3, 10))
    for form in ("together", "apart"):
        _, grads = solve_and_check(device, form, arguments | {"workspace_bytes": 4 * 40 * 4})
        assert not grads[0][3].any()
        assert not grads[1][21:].any()


@pytest.mark.parametrize("nranks", [2, pytest.param(4, marks=pytest.mark.more_ranks)])
def test_uneven_and_empty_shards_and_sequence_parallelism(run, nranks):
    cuts = (30,) if nranks == 2 else (0, 30, 31)
    for form, options in [
        ("together", {"reduction": "mean"}),
        ("together", {"vocab_size": 37, "workspace_bytes": 400}),  # Rank 0 or 1 takes four.
        ("together", {"vocab_size": 37, "workspace_bytes": 400, "sequence_parallel": True}),
        ("apart", {"workspace_bytes": 400, "reduction": "sum", "sequence_parallel": True}),
        ("stats", {"workspace_bytes": 400}),
    ]:
        arguments = problem((4, 3), bias=True) | options
        upstreams = upstreams_for(form, arguments)
        found = run(solve_shard, nranks, form, arguments, upstreams, cuts)
        check(form, arguments, upstreams, *join(arguments, found))


@st.composite
def problems(draw):
    ranks, form = draw(st.integers(1, 4)), draw(st.sampled_from(FORMS))
    rows, classes = ranks * draw(st.integers(1, 5)), draw(st.integers(2, 90))
    dtype = draw(st.sampled_from(["float16", "bfloat16", "float32", "float64"]))
    seed, bias = draw(st.integers(0, 99)), draw(st.booleans())
    arguments = problem((rows,), draw(st.integers(0, 9)), classes, dtype, seed, bias)
    rng, least = np.random.default_rng(seed), rows * 8 * np.dtype(dtype).itemsize
    arguments["workspace_bytes"] = draw(st.none() | st.integers(least, 12 * least))
    arguments["sequence_parallel"] = draw(st.booleans())
    if draw(st.booleans()):
        arguments["vocab_size"] = size = draw(st.integers(2, classes))
        arguments["labels"] = np.where(arguments["labels"] < 0, -100, arguments["labels"] % size)
    everything = draw(st.booleans())  # Each set of options is a set of kernels to compile.
    arguments |= {"softcap": 5.0, "logit_scale": 0.7} if everything else {}
    if form != "stats":
        arguments["reduction"] = draw(st.sampled_from(["none", "sum", "mean"]))
        arguments |= {"token_weight": rng.random(rows) + 0.1} if draw(st.booleans()) else {}
        if everything:
            arguments |= {"label_smoothing": 0.1, "z_loss": 0.01}
            arguments["class_weight"] = rng.random(classes) + 0.5
        elif (soft := draw(st.sampled_from([None, None, "ids", "dense"]))) == "ids":
            arguments["labels"] = np.stack([arguments["labels"], rng.integers(2, size=rows)], -1)
            arguments["label_weight"] = rng.random((rows, 2))
        elif soft:
            arguments["labels"] = (rng.random((rows, classes)) / classes).astype(dtype)
    cuts = draw(st.lists(st.integers(0, classes), min_size=ranks - 1, max_size=ranks - 1))
    return form, arguments, sorted(cuts)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@settings(max_examples=600, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
@given(problems())
def test_options_chunks_and_ranks_at_random(run, drawn):
    form, arguments, cuts = drawn
    upstreams = upstreams_for(form, arguments)
    found = run(solve_shard, len(cuts) + 1, form, arguments, upstreams, cuts)
    check(form, arguments, upstreams, *join(arguments, found))


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_the_cuda_kernels_in_the_simulator(form):
    arguments = problem((3,), classes=20, dtype="float16", bias=True) | {"workspace_bytes": 96}
    with SimulatedGpu() as gpu:
        solve_and_check(gpu, form, arguments)


def test_the_number_of_products_and_collectives_and_their_overlap():
    def step(group, form, options):
        names, arguments = Names(group.device), problem((12,), classes=32) | options
        arguments["weight"] = np.split(arguments["weight"], 2)[group.rank]
        solve(group.device, group, form, arguments, [None])
        return [names.count(x) for x in ("matmul", "all_gather", "all_reduce")], names.seen

    def on_two(*arguments):
        return refimpl.spawn(step, 2, args=arguments, backend="local")[0]

    weighted = {"reduction": "mean", "token_weight": np.ones(12)}
    counts, seen = on_two("together", weighted | {"workspace_bytes": 4 * 16 * 4})
    assert counts == [3 * 3, 3, 3]  # Three chunks of rows.
    at = seen.index(("all_reduce", "comm"))
    assert seen[at + 1 : at + 3] == [("matmul weight_grad", "calc"), ("wait", "calc")]
    counts, _ = on_two("stats", {"workspace_bytes": 12 * 8 * 4})
    assert counts == [4 * 2, 1, 1]  # Two chunks of columns.


def test_the_weight_gradient_is_rounded_once_however_many_chunks(device):
    # Small whole numbers make the logits exact, so that only the gradients are rounded.
    rng = np.random.default_rng(0)
    hidden, weight = (rng.integers(-2, 3, shape) / 2 for shape in [(2048, 4), (64, 4)])
    arguments = problem((2048,), 4, 64, "bfloat16")
    arguments |= {"hidden": hidden.astype("bfloat16"), "weight": weight.astype("bfloat16")}
    wanted = spec.linear_cross_entropy(**arguments, reduction="sum")[2]
    for rows in (2048, 64, 8):
        options = {"reduction": "sum", "workspace_bytes": rows * 64 * 2}
        _, grads = solve(device, None, "together", arguments | options, [None])
        assert relative_error(grads[1], wanted) < 2**-8


@pytest.mark.parametrize("form", ["together", pytest.param("stats", marks=pytest.mark.exhaustive)])
def test_a_small_float16_gradient_does_not_underflow(device, form):
    # Each probability is about 2**-12, so its gradient is far below float16's least number.
    arguments = problem((64,), 4, 4096, "float16")
    arguments["weight"] *= np.float16(0.1)
    upstreams = [np.float32(2.0**-20)] * (3 if form == "stats" else 1)
    on_device = {name: device.array(x) for name, x in arguments.items()}
    total = device.array(np.zeros((4096, 4), np.float32))
    if form == "stats":
        result = head.linear_token_stats(**on_device)
        head.linear_token_stats_grad(result, *upstreams, weight_grad=total)
        wanted = spec.linear_token_stats(*arguments.values(), *upstreams)[-2]
    else:
        head.linear_cross_entropy_and_grad(**on_device, upstream=upstreams[0], weight_grad=total)
        wanted = spec.linear_cross_entropy(*arguments.values(), *upstreams)[-2]
    others = np.setdiff1d(np.arange(4096), arguments["labels"])
    assert relative_error(total.numpy()[others], wanted[others]) < 2**-9


@pytest.mark.parametrize("mass", [1e-3, 1e3])
@pytest.mark.parametrize("form", ["dense", pytest.param("ids", marks=pytest.mark.exhaustive)])
def test_nor_does_that_of_soft_labels_of_any_mass(device, form, mass):
    arguments, rng = problem((64,), 4, 4096, "float16"), np.random.default_rng(0)
    arguments["weight"] *= np.float16(0.1)
    if form == "dense":
        arguments["labels"] = (mass / 2048 * rng.random((64, 4096))).astype(np.float32)
    else:
        arguments["labels"] = rng.integers(4096, size=(64, 3))
        arguments["label_weight"] = (mass * rng.random((64, 3))).astype(np.float32)
    on_device = {name: device.array(x) for name, x in arguments.items()}
    total, upstream = device.array(np.zeros((4096, 4), np.float32)), 2.0**-20
    head.linear_cross_entropy_and_grad(**on_device, upstream=upstream, weight_grad=total)
    wanted = spec.linear_cross_entropy(**arguments, upstream=upstream)[2]
    assert relative_error(total.numpy(), wanted) < 2**-9


def test_it_adds_into_a_given_gradient_and_takes_any_layout(device):
    arguments = problem((2, 5))
    once = spec.linear_cross_entropy_and_grad(**arguments, reduction="sum", weight_grad=1)
    wanted = spec.linear_cross_entropy_and_grad(**arguments, reduction="sum", weight_grad=once[2])
    hidden = device.array(arguments["hidden"].transpose(2, 0, 1)).transpose(1, 2, 0)
    labels, total = device.array(arguments["labels"]), device.array(np.ones((37, 8), np.float32))
    weights = [
        device.array(arguments["weight"].T).transpose(),
        device.array(arguments["weight"].repeat(2, 1))[:, ::2],
    ]
    for weight in weights:
        options = {"reduction": "sum", "workspace_bytes": 3 * 40 * 4, "weight_grad": total[:, :5]}
        _, hidden_grad, _ = head.linear_cross_entropy_and_grad(hidden, weight, labels, **options)
        np.testing.assert_allclose(hidden_grad.numpy(), wanted[1], atol=1e-5)
    np.testing.assert_allclose(total.numpy()[:, :5], wanted[2], atol=1e-5)
    assert (total.numpy()[:, 5:] == 1).all()


def test_a_batch_invariant_row_has_the_same_bits_alone(device):
    arguments = problem((300,), 70, 5000) | {"batch_invariant": True}
    (together,), _ = solve_and_check(device, "together", arguments)
    for rows in (slice(299, 300), slice(17, 150)):
        few = arguments | {name: arguments[name][rows] for name in ("hidden", "labels")}
        (alone,), _ = solve(device, None, "apart", few, [None])
        assert alone.tobytes() == together[rows].tobytes()


def test_a_batch_invariant_head_takes_no_kernel_that_sums_in_its_own_order():
    with refimpl.open_device("cpu") as device:
        names = Names(device)
        solve(device, None, "together", problem() | {"batch_invariant": True}, [None])
    assert (names.count("cross_entropy statistics"), names.count("cross_entropy forward")) == (1, 0)


@pytest.mark.parametrize("form", ["together", "stats"])
def test_no_more_logits_exist_than_the_workspace_holds(form):
    arguments = problem((512,), 8, 8192) | {"workspace_bytes": 1 << 20}  # The logits are 16 MiB.
    with refimpl.open_device("cpu") as device:
        solve(device, None, form, arguments, [None])
        tracemalloc.start()
        solve(device, None, form, arguments, [None])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    ("shape", "rows_by_sum"),
    [
        ((8192, 4096, 128256), {True: 4096, False: 2048}),
        ((32768, 2048, 151936), {True: 2048, False: 2048}),
        ((32768, 4096, 16032), {True: 4096, False: 4096}),
    ],
)
def test_a_gpus_default_chunks_are_those_that_were_timed(shape, rows_by_sum):
    rows, features, classes = shape
    layer = "cuda", dtypes.bfloat16, features, classes, 1, LossOptions()
    sizes = plan.Sizes(*layer, workspace_bytes=None, batch_invariant=False, soft_labels=False)
    for keeps_sum, wanted in rows_by_sum.items():
        assert plan.by_rows(sizes, rows, plan.chunk_rows(sizes, keeps_sum)).rows[0].stop == wanted


def test_a_bad_label_is_named_by_the_callers_row(device):
    arguments = problem((12,)) | {"workspace_bytes": 2 * 40 * 4}
    arguments["labels"][9] = 37
    with pytest.raises(InvalidArgumentError, match="row 9 has label 37"):
        solve(device, None, "together", arguments, [None])


def test_ranks_that_disagree_are_told_the_callers_row():
    def step(group):
        arguments = problem((12,), classes=16) | {"workspace_bytes": 2 * 16 * 4}
        arguments["labels"][9] = group.rank
        solve(group.device, group, "together", arguments, [None])

    with pytest.raises(CommMismatchError, match="row 9 has label 0 on rank 0"):
        refimpl.spawn(step, 2, backend="local")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.zeros((5, 37), np.float32)}, r"weight \[width, H\]"),
        ({"weight": np.zeros((37, 5))}, "hidden is float32, but weight is float64"),
        ({"hidden": np.zeros((7, 5), np.int32)}, "hidden must be float16"),
        ({"bias": np.zeros(5, np.float32)}, r"bias must .* \[37\]"),
        ({"labels": np.zeros(6, np.int64)}, r"needs labels of shape \[7\]"),
        ({"token_weight": np.zeros(1)}, r"token_weight .* \[7\]"),
        ({"workspace_bytes": 100}, "the smallest chunk takes 224"),
        ({"workspace_bytes": 1.5}, "workspace_bytes must be an integer"),
        ({"vocab_size": 38}, "vocab_size is 38"),
        ({"weight_grad": np.zeros((37, 5), np.float16)}, "weight_grad must be float32"),
    ],
)
def test_bad_arguments_are_refused_before_any_product(change, message):
    with refimpl.open_device("cpu") as device:
        names = Names(device)
        with pytest.raises(InvalidArgumentError, match=message):
            solve(device, None, "together", problem() | change, [None])
        assert not names.count("matmul")


def test_an_unknown_option_and_overwritten_inputs_are_refused(device):
    arguments = {name: device.array(x) for name, x in problem().items()}
    with pytest.raises(TypeError, match="no option 'z_loss'"):
        head.linear_token_stats(**arguments, z_loss=0.1)
    result = head.linear_cross_entropy(**arguments)
    with pytest.raises(InvalidArgumentError, match="weight_grad overlaps"):
        head.linear_cross_entropy_grad(result, weight_grad=arguments["weight"])
    device.copy(arguments["weight"], np.zeros((37, 5), np.float32))
    with pytest.raises(InvalidArgumentError, match="weight of this result was overwritten"):
        head.linear_cross_entropy_grad(result)
