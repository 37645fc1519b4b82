"""The life of one rank under ``spawn``, whether it is a thread or a process."""

from collections.abc import Callable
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


def run_rank(job: Job, world: World) -> Any:
    """Call the job's function, and wait for the work that it left on its streams."""
    with world.as_current():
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
