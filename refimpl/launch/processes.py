"""Ranks as child processes. Each gets its job, and returns its result, over a pipe of its own."""

import subprocess
import sys
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

from refimpl.comm import TCPStore
from refimpl.errors import InvalidArgumentError, PeerFailedError
from refimpl.launch.rank import Job, name_rank

_EXIT_SECONDS = 10.0
# The child looks for modules where its parent does, so that it can rebuild the function.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from refimpl.launch.worker import main; main(int(sys.argv[1]))"
)


def run_processes(job: Job) -> list[Any]:
    """Run the job, and return each rank's result."""
    try:
        payload = cloudpickle.dumps(job)
    except Exception as error:
        raise InvalidArgumentError(f"fn and args cannot be sent to a process: {error}") from error
    store = TCPStore(is_server=True, timeout=job.timeout)
    children: list[subprocess.Popen[bytes]] = []
    pipes: list[Connection] = []
    try:
        for _ in range(job.nranks):
            ours, theirs = Pipe()
            pipes.append(ours)
            with theirs:
                command = [sys.executable, "-c", _CHILD, str(theirs.fileno()), *sys.path]
                children.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        for rank, pipe in enumerate(pipes):
            pipe.send((rank, store.port, payload))
        results = _collect(pipes, children)
        for child in children:
            child.wait(_EXIT_SECONDS)
        return results
    finally:
        for child in children:
            child.kill()
            child.wait()
        for pipe in pipes:
            pipe.close()
        store.close()


def _collect(pipes: list[Connection], children: list[subprocess.Popen[bytes]]) -> list[Any]:
    results: dict[int, Any] = {}
    while len(results) < len(pipes):
        waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
        ready = wait(waiting)
        for rank, pipe in enumerate(pipes):
            if pipe in ready:
                try:
                    succeeded, value = pipe.recv()
                except (EOFError, OSError):
                    status = children[rank].wait()
                    raise PeerFailedError(f"rank {rank} ended with status {status}") from None
                if not succeeded:
                    raise name_rank(value, rank)
                results[rank] = value
    return [results[rank] for rank in range(len(pipes))]
