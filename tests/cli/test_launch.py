"""What ``refimpl launch`` refuses. Its jobs are tested in tests/launch."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.py", "absent.py: there is no such file"),
        ("-n 0 job.py", "--ranks"),
        ("-n 2 --backend local job.py", "are threads"),
        ("--backend gloo job.py", "backend must be"),
        ("--timeout 0 job.py", "positive number"),
        ("--nodes 2 job.py", "need --master"),
        ("--nodes 2 --master localhost job.py", "--master must be HOST:PORT"),
        ("--nodes 2 --node-rank 2 --master localhost:1 job.py", "less than --nodes"),
        ("--nodes 2 --node-rank 1 --master localhost:1 job.py", "set REFIMPL_SECRET"),
        ("--nodes 9000 --master localhost:1 job.py", "at most 8192 ranks"),
    ],
)
def test_bad_usage_starts_nothing(cli, words, message, monkeypatch):
    monkeypatch.delenv("REFIMPL_SECRET", raising=False)
    Path("job.py").write_text("open('ran', 'w')")
    status, _, err = cli("launch", *words.split())
    assert status == 2
    assert message in err
    assert not Path("ran").exists()
