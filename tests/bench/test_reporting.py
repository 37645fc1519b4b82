"""Results as JSON, as verdicts on the targets, as tables and as a picture."""

import io
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from refimpl import InvalidArgumentError
from refimpl.bench import plot, results, tables, targets
from refimpl.bench.results import (
    BOTH,
    COPY,
    FORWARD,
    OURS,
    SIMPLE,
    BenchCase,
    Failure,
    Measurement,
    Results,
)

BIG = targets.GPU_CASE
AWKWARD = "[bold]a|b[/x] $^$ <i>*c*</i> \x1b[31m"


def run_of(*timings, **fields):
    """Make results from ``(case, subject, seconds)``."""
    found = [Measurement(case, name, s, s, case.nbytes, 0.0) for case, name, s in timings]
    return Results("refimpl bench", {"GPU": "a GPU"}, measurements=found, **fields)


def verdicts(run):
    return {v.what: (round(v.value, 3), round(v.limit, 3), v.met) for v in targets.judge(run)}


def test_passes_are_judged_in_copies_of_the_same_run():
    found = verdicts(run_of((BIG, COPY, 2), (BIG, FORWARD, 0.9), (BIG, BOTH, 2.6)))
    assert found["forward, in copies"] == (0.45, 0.5, True)
    assert found["both in one call, in copies"] == (1.3, 1.25, False)
    assert found["most bytes a row beyond the gradient"] == (0, 32, True)


def test_other_types_and_the_options_get_a_tenth_more():
    half = BenchCase("cuda", 8192, 128256, "float16")
    smoothed = BenchCase("cuda", 8192, 128256, "float16", options=True)
    times = [(half, COPY, 1), (half, FORWARD, 0.54), (smoothed, COPY, 1), (smoothed, FORWARD, 0.6)]
    assert verdicts(run_of(*times)) == {
        "forward, in copies": (0.54, 0.55, True),
        "forward, over the plain loss": (1.111, 1.1, False),
    }


def test_the_race_is_against_the_fastest_peer_of_each_kind():
    times = {OURS: 2, "liger": 3, "eager": 20, "liger-parallel": 5, "megatron": 30}
    found = verdicts(run_of(*((BIG, *entry) for entry in times.items())))
    assert found["speed-up over the fastest peer"] == (1.5, 1, True)
    assert found["speed-up over the fastest vocabulary-parallel peer"] == (2.5, 3, False)


def test_a_layer_is_judged_by_torchs_and_a_mapping_by_megatrons():
    case, mapping = targets.GPU_LAYERS, "c_split and backward, on 2 ranks"
    host = {f"refimpl.torch {mapping}": 3e-5, f"Megatron {mapping}": 2e-5}
    run = run_of((case, results.LINEAR, 2), (case, "RowParallelLinear", 2.04), host_seconds=host)
    assert verdicts(run) == {
        "RowParallelLinear, over nn.Linear": (1.02, 1.03, True),
        "host time over Megatron's": (1.5, 1, False),
    }
    assert tables.tables_of(run)[1].rows[1] == ("", "RowParallelLinear", "2040.000", "1.020")


def test_scaling_and_host_time_are_judged():
    few, many = (BenchCase("cuda", *shape, "bfloat16") for shape in targets.SCALING_SHAPES)
    host = {"ops.cross_entropy": 6e-5, "group.all_reduce": 1e-5, results.THEIR_ALL_REDUCE: 2e-5}
    assert verdicts(run_of((few, FORWARD, 1), (many, FORWARD, 12), host_seconds=host)) == {
        "forward, time for ten times the rows": (12, 11, False),
        "host time in microseconds": (60, 50, False),
        "host time over torch.distributed's": (0.5, 1, True),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_gives_back_what_was_saved(tmp_path, encoding):
    run = run_of((BIG, COPY, 1.5), failures=[Failure(BIG, "liger", AWKWARD)], missing={"é": "no"})
    (path := tmp_path / "run.json").write_text(run.to_json(), encoding)
    assert results.load(path) == run


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "it has version 3, and this refimpl reads up to 2"),
        ('"format": "refimpl bench"', '"format": "other"', "did not write it"),
        ('"rows": 8192', '"rows": "many"', "'many' is not a valid int"),
        ('"rows": 8192', '"rows": 0', "a time or a size is 0"),
        ('"rows": 8192', '"rows": 1' + "0" * 300, "is not a valid int"),
        ('"wall_seconds": 1.5', '"wall_seconds": NaN', "nan is not a valid float"),
        ('"bfloat16"', '"bfloat17"', "bfloat17"),
        ('"missing"', '"absent"', r"missing or unknown: \['absent', 'missing'\]"),
        ('"failures": []', '"failures": [', "line"),
        ('"failures": []', '"failures": ' + "[" * 100_000, "recursion"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, old, new, message):
    text = run_of((BIG, COPY, 1.5)).to_json()
    (path := tmp_path / "run.json").write_text(text.replace(old, new))
    with pytest.raises(InvalidArgumentError, match=rf"cannot read .*run\.json.*{message}"):
        results.load(path)


def test_a_file_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(" " * results.MAX_FILE_BYTES))
    with pytest.raises(InvalidArgumentError, match="larger than 16 MiB"):
        results.load(path)


def test_the_tables_hold_the_ratios():
    times = {COPY: 2e-3, FORWARD: 1e-3, OURS: 3e-3, "liger": 6e-3, "rung one": 4e-3, SIMPLE: 5e-3}
    shown = tables.tables_of(run_of(*((BIG, *entry) for entry in times.items())))
    _, operators, race, ladder, _ = (table.rows for table in shown)
    assert operators == [(str(BIG), "2.000", "0.500", "", "", "", "2.500")]
    assert race[1] == ("", "Liger", "6.000", "6.000", "2.00", "2004")
    assert ladder == [(str(BIG), "rung one", "4.000", "525", "25%")]


def test_text_from_the_results_stays_text(tmp_path):
    run = run_of((BIG, OURS, 1), (BIG, "liger", 2))
    run.machine["GPU"], literal = AWKWARD, AWKWARD.replace("\x1b", "\\x1b")
    shown = tables.tables_of(run)

    tables.show(shown, Console(file=(terminal := io.StringIO()), width=200))
    assert literal in terminal.getvalue()

    tokens = MarkdownIt().enable("table").parse(tables.markdown(shown))
    cells = [[(c.type, c.content) for c in token.children or ()] for token in tokens]
    assert [("text", literal)] in cells

    plot.draw(run, path := tmp_path / "run.svg")  # As mathematics, "$^$" would raise.
    assert "Liger" in path.read_text()


@pytest.mark.parametrize("version", [1, 2])
def test_results_of_each_version_open_whole(version):
    path = Path(__file__).parents[1] / "data" / f"bench-v{version}.json"
    stored = json.loads(path.read_text()) | {"version": 2}
    for entry in (*stored["measurements"], *stored["failures"]):
        entry["case"] = {"op": "cross_entropy", "hidden": 0} | entry["case"]
    assert json.loads(results.load(path).to_json()) == stored


def test_a_head_races_each_peer_with_our_best_setting_that_is_as_small_and_accurate(tmp_path):
    settings = {
        results.PRODUCTS: (10, 2004, 0),
        OURS: (10.4, 2200, 1.7e-3),
        f"{OURS}, small": (14, 100, 1.7e-3),
        f"{OURS}, rough": (11, 100, 4e-3),
        "compile": (13, 3000, 1.7e-3),
        "liger, default": (12.6, 200, 3e-3),
        "fla": (50, 50, 3e-3),
    }
    run = run_of()
    for name, (seconds, size, error) in settings.items():
        run.measurements += [Measurement(targets.GPU_HEAD, name, 1, seconds, size << 20, error)]
    assert verdicts(run) == {
        "refimpl: time in bare products": (1.04, 1.05, True),
        "refimpl: MiB": (2200, 2100, False),
        "speed-up over torch.compile, as small and as accurate": (1.25, 1, True),
        "speed-up over Liger, default, as small and as accurate": (0.9, 1, False),
        "speed-up over FLA, as small and as accurate": (0, 1, False),
    }
    assert ("", "Liger, default", "12600.0", "1.26", "200", "3.0e-03") in tables.tables_of(run)[
        1
    ].rows
    plot.draw(run, path := tmp_path / "run.svg")
    assert "beyond the gradients" in path.read_text()


def test_a_library_keeps_its_mark_in_a_panel_that_lacks_another(monkeypatch):
    figures, other = [], BenchCase("cuda", 8, 8, "bfloat16", op=results.HEAD, hidden=8)
    monkeypatch.setattr(plot.Figure, "savefig", lambda self, *_, **__: figures.append(self))
    timings = [(results.PRODUCTS, 1), (OURS, 2), ("liger", 3), ("fla", 4)]
    fewer = [(other, *it) for it in timings if it[0] != "liger"]
    plot.draw(run_of(*((targets.GPU_HEAD, *it) for it in timings), *fewer), None)
    first, second = ({it.get_label(): it.get_marker() for it in x.lines} for x in figures[0].axes)
    assert first["FLA"] == second["FLA"] != first["Liger"]
