"""``case_tests`` in a user's own test file."""

import subprocess
import sys
from pathlib import Path

USERS_FILE = """
from refimpl.conformance import case_tests
from tests.conformance.candidates import with_fault

test_loss = case_tests(with_fault("width"), ranks=2, cases=["plain", "smoothing", "softcap"])
"""


def test_each_case_is_a_test(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_FILE)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", str(tmp_path)]
    out = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True
    ).stdout.decode()
    for case, ending in {"plain": "PASSED", "smoothing": "FAILED", "softcap": "SKIPPED"}.items():
        assert f"test_loss[{case}-float32-r2] {ending}" in out
    assert "matches: smoothing divided by the shard's width" in out
