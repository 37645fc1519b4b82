"""Exported cases, solved as a program in another language would, and the stored formats."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from refimpl import InvalidArgumentError, spec
from refimpl.conformance import Report, Status, export_cases, verify_cases

DATA = Path(__file__).parents[1] / "data"


def solve(folder, spoil=lambda case, grad: grad):
    """Use only the manifest and the files that it names."""
    for case in json.loads((folder / "manifest.json").read_text())["cases"]:
        inputs = [load_file(folder / shard["input"]) for shard in case["shards"]]
        logits, first = np.hstack([one["logits"] for one in inputs]), inputs[0]
        options = case["options"] | {"class_weight": first.get("class_weight")}
        loss, grad = spec.cross_entropy(logits, first["labels"], first["upstream"], **options)
        if (grad := spoil(case, grad)) is None:
            continue
        for shard in case["shards"]:
            mine = grad[:, shard["vocab_start"] :][:, : shard["width"]]
            result = {"loss": np.array(loss, "f4"), "grad": np.ascontiguousarray(mine, "f4")}
            save_file(result, folder / shard["result"])


@pytest.fixture
def folder(tmp_path):
    ids = export_cases(tmp_path / "cases", cases=["random", "uneven-shards", "everything"])
    assert ids == [f"{name}-float32-r2" for name in ("random", "uneven-shards", "everything")]
    return tmp_path / "cases"


def test_right_results_pass_and_missing_ones_are_not_run(folder):
    assert not verify_cases(folder).ok
    solve(folder, lambda case, grad: None if "vocab_size" in case["needs"] else grad)
    report = verify_cases(folder)
    assert report.ok
    assert [result.status for result in report.results] == ["passed", "passed", "not run"]


def test_wrong_results_are_named(folder):
    solve(folder, lambda case, grad: -grad)
    assert verify_cases(folder).matches == ["gradient has the wrong sign"]


def test_a_cut_or_missing_result_fails_its_case(folder):
    solve(folder)
    cut = folder / "results/random-float32-r2.rank0.safetensors"
    cut.write_bytes(cut.read_bytes()[:-4])
    (folder / "results/everything-float32-r2.rank1.safetensors").unlink()
    first, second, third = verify_cases(folder).results
    assert (first.status, second.status, third.status) == ("failed", "passed", "failed")
    assert cut.name in first.message
    assert "rank 1 wrote no result" in third.message


def test_export_overwrites_nothing(folder):
    with pytest.raises(InvalidArgumentError, match="not empty"):
        export_cases(folder)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "upgrade refimpl"),
        ('"id": "random', '"id": "../random', "is no id"),
        ('"needs"', '"wants"', "is damaged"),
        ("{", "", "is not JSON"),
    ],
)
def test_a_damaged_manifest(folder, old, new, words):
    solve(folder)
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    with pytest.raises(InvalidArgumentError, match=words):
        verify_cases(folder)


def test_cases_of_version_1_open(tmp_path):
    folder = Path(shutil.copytree(DATA / "cases-v1", tmp_path / "cases"))
    (folder / "results").mkdir()
    solve(folder)
    assert verify_cases(folder).counts["passed"] == 2


def test_an_id_keeps_its_data(tmp_path):
    export_cases(tmp_path / "new", cases=["shard-edges", "everything"])
    stored = sorted((DATA / "cases-v1/cases").glob("*.rank*"))
    assert len(stored) == 4
    for path in stored:
        for key, tensor in load_file(tmp_path / "new/cases" / path.name).items():
            np.testing.assert_allclose(tensor, load_file(path)[key], rtol=1e-6)


def test_a_report_of_version_1_opens_whole():
    report = Report.load(DATA / "report-v1.json")
    assert json.loads(report.to_json()) == json.loads((DATA / "report-v1.json").read_text())
    assert report.matches == ["smoothing divided by the shard's width"]
    assert {result.status for result in report.results} == set(Status) - {Status.NOT_RUN}
