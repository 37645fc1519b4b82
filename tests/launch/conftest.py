"""Every test of launching also checks that its jobs leave nothing behind."""

import os
import signal
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.launch.jobs import MARK, eventually, marked_processes


def _sockets():
    links = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            links.add(os.readlink(path))
    return {link for link in links if link.startswith("socket:")}


def _shared_memory():
    return {path for kind in ("mpich", "nccl", "ucx") for path in Path("/dev/shm").glob(f"{kind}*")}


@pytest.fixture(autouse=True)
def jobs_hear_signals():
    """Under nohup or ``&``, pytest ignores some signals, and so would the jobs that it starts."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    ignored = [number for number in stops if signal.getsignal(number) is signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)  # A new program does not inherit a handler.
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    monkeypatch.setenv(MARK, uuid.uuid4().hex)
    monkeypatch.delenv("REFIMPL_DEBUG", raising=False)  # It would explain the failures first.
    threads, sockets, memory = set(threading.enumerate()), _sockets(), _shared_memory()
    yield

    def left():
        new_threads = set(threading.enumerate()) - threads
        ours = [thread for thread in new_threads if thread.name.startswith("refimpl")]
        return [*marked_processes(), *ours, *(_sockets() - sockets), *(_shared_memory() - memory)]

    # Another test's job, in a parallel run, has files of shared memory while it starts.
    clean = eventually(lambda: not left())
    remains = left()
    for process in marked_processes():
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    assert clean, remains
