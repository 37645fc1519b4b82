"""Running real jobs in a test, and finding what they leave behind."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from refimpl.launch.backends import mpi_vendor, why_unavailable

HERE = Path(__file__).parent
LAUNCH = [sys.executable, "-m", "refimpl", "launch"]
#: Seconds after which a job counts as hung. A busy machine never comes near it.
PATIENCE = 120
#: Every process that a test starts inherits this variable, with a value that is the test's own.
MARK = "REFIMPL_TEST_JOB"

ON_PROCESSES = [
    pytest.param("mpi", marks=pytest.mark.mpi),
    pytest.param("nccl", marks=pytest.mark.gpu),
    *([] if why_unavailable("flagcx") else [pytest.param("flagcx", marks=pytest.mark.gpu)]),
]


def needs_mpich():
    """Skip unless ranks on ``mpi`` can join up with no mpiexec."""
    if reason := why_unavailable("mpi"):
        pytest.skip(reason)
    if mpi_vendor() == "Open MPI":
        pytest.skip("Open MPI runs only under its own mpiexec")


def run_to_end(*words, **env):
    """Run a command with these variables added, and return its status and output."""
    done = subprocess.run(
        list(map(str, words)),
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    return done.returncode, done.stdout, done.stderr


def start(*words, **env):
    """Start a command whose two outputs go to one pipe."""
    return subprocess.Popen(
        list(map(str, words)),
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_by_hand(port, size, *words, ranks=None, **env):
    """Start ranks that no launcher watches, so that only they can notice a failure."""
    env |= {"WORLD_SIZE": str(size), "REFIMPL_STORE": f"127.0.0.1:{port}", "REFIMPL_SECRET": "s"}
    return [start(sys.executable, *words, RANK=str(rank), **env) for rank in ranks or range(size)]


def read_until(process, pattern, times=1):
    """Read output until ``pattern`` has come so many times, and return it."""
    text = ""
    while len(re.findall(pattern, text)) < times:
        line = process.stdout.readline()
        assert line, f"it ended without {pattern!r}:\n{text}"
        text += line
    return text


def finish(process):
    """Return a process's status and the rest of its output."""
    with process:
        try:
            text = process.stdout.read()
            return process.wait(PATIENCE), text
        finally:
            process.kill()  # Or a test that has timed out would wait for it at the end of `with`.


def marked_processes():
    """Map the id of each live process that this test has started to its environment."""
    mark, found = f"{MARK}={os.environ[MARK]}".encode(), {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in (variables := path.read_bytes().split(b"\0")):
                found[int(path.parent.name)] = variables
    return found


def eventually(answer, seconds=20):
    """Ask until the answer is true, or time is up, and return the last."""
    deadline = time.monotonic() + seconds
    while not (last := answer()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return last


def is_right_loss(text, size, backend):
    """Tell whether each rank of ``loss_script.py`` printed the same loss, and the right one."""
    from tests.launch.loss_script import expected

    lines = re.findall(r"rank (\d+) of (\d+) on (\w+): loss ([\d.]+);", text)
    ranks = sorted((int(rank), int(total), name) for rank, total, name, _ in lines)
    losses = {float(line[3]) for line in lines}
    return (
        ranks == [(rank, size, backend) for rank in range(size)]
        and len(losses) == 1
        and losses.pop() == pytest.approx(expected(), rel=1e-6)
    )
