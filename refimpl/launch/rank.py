"""The life of one rank under ``spawn``, whether it is a thread or a process."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from refimpl.comm import ProcessGroup
from refimpl.comm.world import World


class Job(NamedTuple):
    """What ``spawn`` was asked to run."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    nranks: int
    backend: str
    timeout: float
    debug: bool
    trace: str | os.PathLike[str] | None


def _observed(job: Job, world: World) -> AbstractContextManager[object]:
    debug = job.debug or os.environ.get("REFIMPL_DEBUG", "0") not in ("", "0")
    if not debug and job.trace is None:
        return nullcontext()
    from refimpl.debug import attach

    return attach(world, debug=debug, trace=job.trace)


def run_rank(job: Job, world: World) -> Any:
    """Call the job's function, and wait for the work that it left on its streams."""
    with world.as_current(), _observed(job, world):
        result = job.fn(ProcessGroup(world, eager_connect=True), *job.args)
        world.device.synchronize()
        return result


def name_rank(error: BaseException, rank: int) -> BaseException:
    """Make ``error`` say which rank raised it, keeping its type."""
    plain = type(error).__str__ is BaseException.__str__ and len(error.args) == 1
    if plain and isinstance(error.args[0], str):
        if not error.args[0].startswith(f"rank {rank} "):
            error.args = (f"rank {rank}: {error.args[0]}",)
    else:
        error.add_note(f"Raised on rank {rank}.")
    return error
