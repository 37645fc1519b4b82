"""``check``, ``compare`` and ``cases``: their exit statuses, and the files that they write."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from refimpl import spec
from refimpl.conformance import Report

CANDIDATES = """
from tests.conformance.candidates import right, with_fault

wrong = with_fault("width")
"""


@pytest.fixture(autouse=True)
def candidates(tmp_path):
    (tmp_path / "my loss.py").write_text(CANDIDATES)


def test_the_printed_command_reruns_the_failure(cli):
    status, out, _ = cli("check", "my loss.py:wrong", "-n", "1,2", "--case", "smoothing")
    assert (status, out.count("FAILED smoothing-float32-r")) == (1, 1)
    rerun = shlex.split(out.partition("rerun: refimpl ")[2].splitlines()[0])
    assert cli(*rerun, "--json", "report.json").status == 1
    assert [result.id for result in Report.load("report.json").results] == ["smoothing-float32-r2"]


@pytest.mark.parametrize(("case", "status"), [("plain", 0), ("softcap", 1), ("no-such", 2)])
def test_check_exits_0_only_if_something_passed(cli, case, status):
    assert cli("check", "my loss.py:right", "--ranks", "1", "--case", case).status == status


def test_the_report_never_replaces_the_candidate(cli):
    assert cli("check", "my loss.py:right", "--json", "my loss.py").status == 2
    assert Path("my loss.py").read_text() == CANDIDATES


def test_compare_takes_the_options_as_flags(cli):
    logits, labels = np.arange(12, dtype="f4").reshape(3, 4), np.array([0, 3, 1])
    loss, grad = spec.cross_entropy(logits, labels, z_loss=0.1)
    np.savez("run.npz", logits=logits, labels=labels, loss=loss, grad=grad)
    words = [
        word for key in ("logits", "labels", "loss", "grad") for word in (f"--{key}", "run.npz")
    ]
    assert cli("compare", *words, "--z-loss", 0.1).status == 0
    assert cli("compare", *words).status == 1
    assert cli("compare", *words[:4]).status == 2


def test_cases(cli):
    assert all(name in cli("cases", "list").out for name in ("masked-shard", "c-split", "barrier"))
    assert cli("cases", "export", "out", "--case", "plain").status == 0
    status, out, _ = cli("cases", "verify", "out")
    assert (status, "not run: no result was written" in out) == (1, True)
    assert cli("cases", "verify", "elsewhere").status == 2
