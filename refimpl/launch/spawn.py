"""Run a function once per rank, on this machine."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from refimpl.comm.store import DEFAULT_TIMEOUT
from refimpl.errors import InvalidArgumentError
from refimpl.launch import backends
from refimpl.launch.processes import run_processes
from refimpl.launch.rank import Job
from refimpl.launch.threads import run_threads

MAX_RANKS = 256

Result = TypeVar("Result")


def spawn(
    fn: Callable[..., Result],
    nranks: int,
    *,
    args: Sequence[Any] = (),
    backend: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    debug: bool = False,
    trace: str | os.PathLike[str] | None = None,
) -> list[Result]:
    """Call ``fn(group, *args)`` on each of ``nranks`` ranks, and return the results in rank order.

    If a rank raises, the others are stopped and its exception is raised here, naming the rank.
    ``timeout`` bounds each wait on a peer, in seconds.
    """
    if not isinstance(nranks, int) or not 1 <= nranks <= MAX_RANKS:
        raise InvalidArgumentError(f"nranks must be from 1 to {MAX_RANKS}, not {nranks!r}")
    if not timeout > 0:
        raise InvalidArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}")
    job = Job(fn, tuple(args), nranks, backends.choose(backend), timeout, debug, trace)
    return run_threads(job) if job.backend == "local" else run_processes(job)
