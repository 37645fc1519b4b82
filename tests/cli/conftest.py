"""Running the ``refimpl`` command in this process, in an empty folder."""

import sys
from typing import NamedTuple

import pytest

from refimpl.cli import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """``cli("loss", "a.npy", ...)`` gives the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["refimpl", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Ended(exit.value.code or 0, *capsys.readouterr())

    return call
