"""Ranks as child processes. Each gets its job, and returns its result, over a pipe of its own.

The children are new interpreters that never import ``__main__``. The function travels by value if
it was defined there or in a notebook, so a script needs no ``if __name__ == "__main__"``.
"""

import pickle
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

from refimpl.comm import Store, TCPStore
from refimpl.comm.news import News
from refimpl.comm.watchdog import in_background
from refimpl.errors import InvalidArgumentError, PeerFailedError
from refimpl.launch.children import Children, describe_ending
from refimpl.launch.rank import GRACE_SECONDS, Job, name_rank

_EXIT_SECONDS = 10.0
#: After Ctrl-C, how long the ranks get to unwind before they are killed.
_INTERRUPT_SECONDS = 1.0
_POLL_SECONDS = 0.2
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
    secret = secrets.token_hex(16)
    with ExitStack() as stack:
        store = stack.enter_context(closing(TCPStore(is_server=True, secret=secret)))
        pipes: list[Connection] = []
        stack.callback(lambda: [pipe.close() for pipe in pipes])
        children = stack.enter_context(Children())
        for rank in range(job.nranks):
            ours, theirs = Pipe()
            pipes.append(ours)
            with theirs:
                command = [sys.executable, "-c", _CHILD, str(theirs.fileno()), *map(str, sys.path)]
                children.start(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
            # A large job fills the pipe, and a child that is slow to read must hold up no other.
            in_background(partial(_hand_over, ours, (rank, store.port, secret), payload), "job")
        try:
            results = _collect(pipes, children, store)
        except KeyboardInterrupt:
            News(None, "was interrupted", {}).post(store)
            children.wait(_INTERRUPT_SECONDS)
            raise
        children.wait(_EXIT_SECONDS)
        return results


def _hand_over(pipe: Connection, address: tuple[int, int, str], payload: bytes) -> None:
    with suppress(OSError):  # The child has died, which the wait for its result will find.
        pipe.send(address)
        pipe.send_bytes(payload)


def _collect(pipes: list[Connection], children: Children, store: Store) -> list[Any]:
    """Wait for every rank's result. After a failure, let the others stop, and raise its cause."""
    results: list[Any] = [None] * len(pipes)
    errors: dict[int, BaseException] = {}
    running, deadline = set(range(len(pipes))), float("inf")
    while running and time.monotonic() < deadline:
        wait([pipes[rank] for rank in running], _POLL_SECONDS)
        for rank in sorted(running):
            if ending := _ending(rank, pipes[rank], children.processes[rank]):
                running.remove(rank)
                results[rank], error = ending
                if error is not None:
                    errors[rank] = error
                    # It may have failed too early to tell the others itself.
                    News.of_error(rank, error).post(store)
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if not errors:
        return results
    first = News.first_failure(store)
    assert first is not None and first.rank is not None
    raise errors.get(first.rank) or PeerFailedError(str(first))


def _ending(
    rank: int, pipe: Connection, process: subprocess.Popen[bytes]
) -> tuple[Any, BaseException | None] | None:
    """Return a rank's result and error, or ``None`` while it runs."""
    # A process that the rank has forked may keep the pipe open, so look at the rank itself too.
    alive = process.poll() is None
    if pipe.poll():
        with suppress(EOFError, OSError):
            result, error = pickle.loads(pipe.recv_bytes())
            return result, None if error is None else name_rank(error, rank)
    elif alive:
        return None
    return None, PeerFailedError(f"rank {rank} {describe_ending(process.wait())}")
