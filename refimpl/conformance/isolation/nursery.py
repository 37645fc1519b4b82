"""The process that forks the ranks, and ends them.

It runs none of the candidate's code, so it outlives any crash. When the checker goes, however
that happens, the nursery sees its line close and takes the ranks with it.
"""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from refimpl.conformance.isolation.frameworks import FRAMEWORKS
from refimpl.conformance.isolation.messages import receive, send
from refimpl.conformance.isolation.worker import serve
from refimpl.errors import RefimplError


def main(descriptor: str, folder: str, framework: str, device: str) -> None:
    """For each number of ranks that the checker sends, run a team until it ends or is stopped."""
    packed, kind = sys.stdin.buffer.read(), FRAMEWORKS[framework]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Hundreds of cases may crash.
    kind.preload()
    with socket.socket(fileno=int(descriptor)) as line, contextlib.suppress(EOFError, OSError):
        while True:
            ranks = receive(line)
            work = partial(serve, Path(folder), packed)
            launch = partial(kind.launch, work, ranks=ranks, device=device, folder=Path(folder))
            send(line, _run_team(line, launch, kind.processes(ranks)))
            receive(line)  # The order to stop, which comes whether or not the team has ended.
    shutil.rmtree(folder, ignore_errors=True)


def _run_team(line: socket.socket, launch: Callable[[int], None], count: int) -> list[int | None]:
    """Return the exit status of each process that ended by itself."""

    def live(process: int) -> None:
        os.setpgid(0, 0)  # Whatever the candidate starts is then ended with it.
        line.close()
        try:
            launch(process)
        except RefimplError as error:
            sys.exit(str(error))

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=live, args=(process,)) for process in range(count)]
    try:
        for child in children:
            child.start()
        ready = wait([line, *(child.sentinel for child in children)])
        for child in children:
            if child.sentinel in ready:
                child.join(1)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.pid is not None:
                child.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.join()
