"""``refimpl launch``: run a script once per rank, label its output, and end the job as a whole.

Each machine runs one launcher, and that of node 0 serves the store. Launchers follow the job's
news as ranks do, and add to it how each of their processes ended.
"""

import math
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from threading import Lock
from typing import IO, NamedTuple, NoReturn, TextIO

from refimpl.comm import TCPStore
from refimpl.comm.news import VANISHED, News
from refimpl.comm.tcp_store import LOOPBACK
from refimpl.comm.watchdog import in_background
from refimpl.comm.world import name_ranks
from refimpl.errors import InvalidArgumentError, RefimplError
from refimpl.launch import mpich
from refimpl.launch.children import Children, describe_ending
from refimpl.launch.launchers import Address
from refimpl.launch.rank import GRACE_SECONDS
from refimpl.launch.rendezvous import SECRET, serve

_POLL_SECONDS = 0.05
_MAX_LINE_BYTES = 1 << 16
_writing = Lock()


class Plan(NamedTuple):
    """What to run, and this machine's part in it."""

    command: Sequence[str]
    #: Ranks on each machine.
    ranks: int
    nodes: int
    node_rank: int
    master: Address | None
    backend: str
    timeout: float


class Signalled(BaseException):
    """The launcher was told to stop, by the signal whose number is its argument."""


def run_script(plan: Plan) -> int:
    """Run this machine's ranks, and return the exit status: 0, 1, or 128 plus a signal's number."""
    try:
        with _signals_raise():
            failure = _run(plan)
    except Signalled as stop:
        _say(f"stopped by {signal.Signals(stop.args[0]).name}")
        return 128 + int(stop.args[0])
    if failure:
        _say(failure)
    return 1 if failure else 0


def _run(plan: Plan) -> str | None:
    secret = _secret(plan)
    with ExitStack() as stack:
        store = stack.enter_context(closing(_open_store(plan, secret)))
        if plan.node_rank:
            gone = News(None, f"of node {plan.node_rank} was killed or cut off", {})
            stack.enter_context(gone.post_when_gone(store))
        stack.enter_context(mpich.named_job(store))  # The script may yet choose mpi.
        relays: list[futures.Future[None]] = []
        stack.callback(futures.wait, relays, GRACE_SECONDS)
        children = stack.enter_context(Children())
        try:
            for local_rank in range(plan.ranks):
                relays += _start(plan, children, local_rank, store, secret)
            failure = _watch(plan, children, store)
        except Signalled as stop:
            children.send(stop.args[0])
            children.wait(GRACE_SECONDS)  # A second Ctrl-C cuts this short.
            raise
        children.wait(GRACE_SECONDS)
        return failure


def _secret(plan: Plan) -> str:
    if secret := os.environ.get(SECRET):
        return secret
    if plan.node_rank:
        raise InvalidArgumentError(f"set {SECRET} to the value that node 0 has, or printed")
    secret = secrets.token_hex(16)
    if plan.nodes > 1:
        _say(f"start the other nodes with {SECRET}={secret}")
    return secret


def _open_store(plan: Plan, secret: str) -> TCPStore:
    host, port = master = plan.master or Address(LOOPBACK, 0)
    if plan.node_rank == 0:
        return serve(plan.nodes == 1 or master.is_loopback, port, secret, plan.timeout)
    host = LOOPBACK if master.is_loopback else host
    return TCPStore(host, port, secret=secret, timeout=plan.timeout, served_by="node 0")


def _start(
    plan: Plan, children: Children, local_rank: int, store: TCPStore, secret: str
) -> list[futures.Future[None]]:
    rank = plan.node_rank * plan.ranks + local_rank
    settings = {
        "REFIMPL_RANK": rank,
        "REFIMPL_SIZE": plan.nodes * plan.ranks,
        "REFIMPL_LOCAL_RANK": local_rank,
        "REFIMPL_STORE": Address(store.host, store.port),
        "REFIMPL_BACKEND": plan.backend,
        "REFIMPL_TIMEOUT": plan.timeout,
        SECRET: secret,
        "PYTHONUNBUFFERED": 1,
    }
    env = os.environ | {name: str(value) for name, value in settings.items()}
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    child = children.start(plan.command, env=env, stdin=nothing, stdout=pipe, stderr=pipe)
    return [
        in_background(partial(_relay, source, f"[rank {rank}] ".encode(), target), "output")
        for source, target in ((child.stdout, sys.stdout), (child.stderr, sys.stderr))
        if source
    ]


def _relay(source: IO[bytes], label: bytes, target: TextIO) -> None:
    with source:
        while line := source.readline(_MAX_LINE_BYTES):
            # If nobody reads our output any more, the rank must still not block on its own.
            with _writing, suppress(OSError, ValueError):
                target.buffer.write(label + line.removesuffix(b"\n") + b"\n")
                target.buffer.flush()


def _watch(plan: Plan, children: Children, store: TCPStore) -> str | None:
    """Wait until the job has ended on all machines. Return its first failure, if it had one."""
    ours = dict(enumerate(children.processes, plan.node_rank * plan.ranks))
    running, in_job = set(ours), set(range(plan.nodes * plan.ranks))
    number, deadline = 1, math.inf
    while in_job:
        for rank in sorted(running):
            if (status := ours[rank].poll()) is not None:
                running.remove(rank)
                News(rank, describe_ending(status) if status else None, {}).try_to_post(store)
                deadline = math.inf if running else time.monotonic() + plan.timeout
        try:
            news = News.read(store, number, _POLL_SECONDS)
        except RefimplError as error:
            return str(error)
        if news is None:
            if time.monotonic() > deadline:
                return f"waited {plan.timeout:g} s for {name_ranks(sorted(in_job))} to finish"
        elif news.failure or news.rank is None:
            # The store sees only that a rank has gone. Its parent can tell how.
            if news.failure == VANISHED and news.rank in ours:
                with suppress(subprocess.TimeoutExpired):
                    return f"rank {news.rank} {describe_ending(ours[news.rank].wait(1))}"
            return str(news)
        else:
            in_job.discard(news.rank)
            number += 1
    # All have left the job, and node 0 may take its store away. A script can still fail.
    while True:
        statuses = {rank: process.poll() for rank, process in ours.items()}
        for rank, status in statuses.items():
            if status:
                return f"rank {rank} {describe_ending(status)}"
        if None not in statuses.values():
            return None
        time.sleep(_POLL_SECONDS)


@contextmanager
def _signals_raise() -> Iterator[None]:
    def stop(number: int, _: object) -> NoReturn:
        raise Signalled(number)

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _say(message: str) -> None:
    # A rank's exception may hold anything, and its own output has shown it in full.
    line = "".join(letter if letter.isprintable() else " " for letter in message)
    with _writing:
        print(f"refimpl launch: {line}", file=sys.stderr, flush=True)
