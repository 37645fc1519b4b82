"""What holds for the command as a whole."""

import subprocess
import sys

import pytest
from typer.main import get_command

import refimpl
from refimpl.cli import build_app, demo


@pytest.mark.parametrize("name", sorted(get_command(build_app()).commands))
def test_help(cli, name):
    status, out, _ = cli(name, "--help")
    assert status == 0
    assert f"refimpl {name}" in out


def test_an_unknown_command(cli):
    assert cli("dmeo").status == 2


def test_an_error_cannot_drive_the_terminal(cli, monkeypatch):
    def solve(*_):
        raise refimpl.PeerFailedError("rank 1 said\n\x1b[2J")

    monkeypatch.setattr(demo, "solve", solve)
    status, _, err = cli("demo")
    assert (status, err) == (2, "refimpl: rank 1 said\n\\x1b[2J\n")


def test_starting_up_loads_nothing_slow():
    """Every subcommand is imported for every run, even for ``--version``."""
    command = [sys.executable, "-X", "importtime", "-m", "refimpl", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    slow = {"numba", "llvmlite", "cuda.bindings", "cuda.core", "torch", "matplotlib", "mpi4py"}
    assert done.stdout == f"refimpl {refimpl.__version__}\n"
    assert "numpy" in loaded
    assert not loaded & slow
