"""A comm context: one communicator, with its comm stream, two events and device context.

A backend is a subclass that fills in the methods of ``primitives.py``. Checks, ordering and
deadlines are written once, here and in the process group.
"""

from __future__ import annotations

import bisect
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from refimpl.comm.calls import Call, Signature
from refimpl.comm.primitives import Members, Primitives
from refimpl.comm.store import Store
from refimpl.device import Event, Stream
from refimpl.errors import (
    CommMismatchError,
    CommTimeoutError,
    InvalidArgumentError,
    PeerFailedError,
    RefimplError,
)

#: How many calls on a GPU are remembered before the finished ones are dropped.
_MAX_PENDING = 256
#: How long a vendor's error waits for the status log to say which rank caused it.
_BLAME_SECONDS, _VERDICT_SECONDS = 1.0, 3.0
# NCCL then takes the peer's sending end for a receiving one, and reports an internal error.
_BOTH_FIRST = ". If both ranks send first, or both receive first, put the calls in a coalesce block"


class CommObserver:
    """Add an instance to ``world.observers`` to be told of each call before it is enqueued."""

    def submitting(self, context: CommContext, calls: Sequence[Call], stream: Stream) -> None:
        """``calls`` are about to be enqueued together, with number ``context.sequence + 1``."""

    def submitted(self, context: CommContext, done: Event) -> None:
        """The calls were enqueued, and ``done`` follows them."""

    def connecting(self, members: Members) -> None:
        """This rank is about to wait for ``members``, to make a comm context."""

    def connected(self, members: Members) -> None:
        """That wait has ended, in success or failure."""

    def waited_in_batch(self, name: str) -> None:
        """A task was waited for inside its own batch, before its call was enqueued."""


class WorldView(Protocol):
    """The part of a :class:`~refimpl.comm.world.World` that its comm contexts use."""

    rank: int
    size: int
    store: Store
    timeout: float
    observers: list[CommObserver]

    def fail(self, error: BaseException) -> None: ...
    def call_with_deadline(self, call: Callable[[], None], what: str) -> None: ...


class CommContext(Primitives):
    """One rank's end of a communicator. ``CommContextManager.create`` makes them.

    On a GPU a primitive enqueues its work on ``stream`` and returns. On the CPU it runs on that
    stream's thread and blocks until it is done, or raises :class:`~refimpl.CommTimeoutError` after
    ``world.timeout`` seconds. Between :meth:`group_start` and :meth:`group_end` the primitives only
    post their work, and all of it proceeds together.

    Primitives get contiguous tensors that have been checked. Roots and peers are ranks of this
    communicator. A send or recv of no elements is left out, but see :attr:`compares_sizes`.
    """

    def __init__(self, world: WorldView, members: Members, unique_id: bytes) -> None:
        # All of these are set before anything connects, so no context is ever half made.
        self.world = world
        self.members = members
        self.rank, self.size, self.device = members.rank, members.size, members.device
        self.stream = self.device.new_stream(f"comm {members.key}")
        self._calc_event = self.device.new_event()
        self._comm_event = self.device.new_event()
        #: How many calls or batches have been enqueued. Matching calls have equal numbers.
        self.sequence = 0
        #: The collectives under ``""``, and the sends and recvs under names like ``"send 1"``.
        self.calls_made: defaultdict[str, int] = defaultdict(int)
        self.closed = False
        self._observers = world.observers  # The same list, one lookup nearer to every call.
        self._on_gpu = self.device.kind == "cuda"
        self._last_done: Event | None = None
        # The calls handed to a GPU that may not have finished: name, number, event and purpose.
        self._pending: list[tuple[str, int, Event, str]] = []
        self._pending_lock = threading.Lock()
        self._in_vendor = threading.Lock()
        # The call that is in the vendor's library now, and the names of those that have returned.
        self._entering: Call | None = None
        self._warm: set[str] = set()
        self._with_deadline("connect", lambda: self.connect(unique_id))

    # Ordering

    def wait_for_calc(self) -> None:
        """Make the comm stream wait for all that the calc stream has been given."""
        self.stream.wait(self.device.calc_stream.record(self._calc_event))

    def make_calc_wait(self) -> None:
        """Make the calc stream wait for all that the comm stream has been given."""
        self.device.calc_stream.wait(self.stream.record(self._comm_event))

    def submit(self, calls: Sequence[Call], stream: Stream) -> Event:
        """Enqueue a call, or several as one batch, adding no ordering. Return when it is done."""
        if self.closed:
            self.device.check_usable()  # If it was aborted, say why.
            raise InvalidArgumentError(
                f"the comm context of ring {self.members.key} is closed, or this process is a fork"
            )
        if self._observers:
            for observer in self._observers:
                observer.submitting(self, calls, stream)
        call = calls[0] if len(calls) == 1 else _coalesce(calls)
        name, sequence = call.signature.name, self.sequence + 1
        # Counted first, since a call may wait on the host for a peer that has left.
        if call is calls[0] and name not in ("send", "recv"):
            self.calls_made[""] += 1  # The usual case, which need not pay for a loop.
        else:
            self._count(calls, 1)
        if self._on_gpu:
            work = partial(self._run_on_gpu if name in self._warm else self._run_cold, call, stream)
        else:
            work = partial(self._run_on_cpu, call, stream, sequence, self._last_done)
        try:
            done = self._last_done = stream.enqueue_marked(name, work, call.reads, call.writes)
        except BaseException as error:
            if isinstance(error, Exception):  # It was refused, as by the race checker.
                self._count(calls, -1)
            elif not self._on_gpu:  # After Ctrl-C it may be enqueued, and must not be overtaken.
                self._last_done = stream.record()
            raise
        self.sequence = sequence
        if self._on_gpu and not stream.is_capturing():
            self._pending.append((name, sequence, done, call.purpose))
            if sequence % _MAX_PENDING == 0:
                self.oldest_pending()
        if self._observers:
            for observer in self._observers:
                observer.submitted(self, done)
        return done

    def _count(self, calls: Sequence[Call], step: int) -> None:
        for each in calls:
            name = each.signature.name
            if name not in ("send", "recv"):
                self.calls_made[""] += step
            elif each.signature.numel:
                self.calls_made[f"{name} {each.signature.rank}"] += step

    def _run_on_cpu(self, call: Call, stream: Stream, sequence: int, after: Event | None) -> None:
        # Ranks match calls by the order in which their hosts made them, on whatever stream.
        if after is not None:
            after.block()
        if self.device.failure is None:
            self._entering = call
            try:
                call.run(self, stream)
            except (CommTimeoutError, CommMismatchError) as error:
                if error is self.device.failure:
                    raise
                if isinstance(error, CommMismatchError):
                    raise CommMismatchError(f"{error}{self._purpose()}") from None
                raise self.timeout_error(call.signature.name, sequence, str(error)) from None
            finally:
                self._entering = None

    def _run_on_gpu(self, call: Call, stream: Stream) -> None:
        with self._in_vendor:
            if self.device.failure is not None:  # An aborted communicator must not be touched.
                raise self.device.failure
            self._entering = call
            try:
                call.run(self, stream)
            finally:
                self._entering = None

    def _run_cold(self, call: Call, stream: Stream) -> None:
        """Make the first call of its kind, on a thread that the rank can abandon.

        NCCL opens connections at first use, and waits on the host for the peers to do the same.
        """

        def run() -> None:
            self.device.make_current()
            self._run_on_gpu(call, stream)

        self._with_deadline(f"start {call.signature.name} on", run)
        self._warm.add(call.signature.name)

    # Deadlines and shutdown

    def holds_caller(self) -> bool:
        """Tell whether the rank's own thread is inside the vendor's library.

        :meta private:
        """
        call = self._entering
        return call is not None and call.signature.name in self._warm

    def oldest_pending(self) -> tuple[str, int] | None:
        """Name and number the first call that is unfinished on the GPU, or on the host."""
        if self.closed:
            return None
        with self._pending_lock:
            # A communicator's calls finish in order, so a binary search finds the first unfinished.
            pending = self._pending
            del pending[: bisect.bisect_left(pending, True, key=lambda call: not call[2].poll())]
            if pending:
                return pending[0][:2]
        call = self._entering
        return None if call is None else (call.signature.name, self.sequence + 1)

    def awaits(self, peer: int, made: Mapping[str, int]) -> bool:
        """Tell whether a call here needs more of ``peer`` than the :attr:`calls_made` it had."""
        partners = {
            "": "",
            f"send {peer}": f"recv {self.rank}",
            f"recv {peer}": f"send {self.rank}",
        }
        count = self.calls_made.get
        return any(count(ours, 0) > made.get(its, 0) for ours, its in partners.items())

    def timeout_error(self, name: str, sequence: int, detail: str = "") -> CommTimeoutError:
        """Describe a call that passed its deadline."""
        if not detail and self.size == 2:
            detail = f"rank {self.members.ranks[1 - self.rank]} did not answer"
        return CommTimeoutError(
            f"rank {self.world.rank} waited {self.world.timeout:g} s for {name} "
            f"(sequence number {sequence} on ring {self.members.key}){detail and ': '}{detail}"
            f"{self._purpose()}"
        )

    def _purpose(self) -> str:
        """Return a line on what the oldest unfinished call is for, if its operator has said."""
        oldest, call = self._pending[:1], self._entering
        purpose = oldest[0][3] if oldest else call.purpose if call else ""
        return purpose and f"\nOn rank {self.world.rank} this is {purpose}"

    def vendor_error(self, problem: str, remote: bool) -> BaseException:
        """Fail the device after an error in the vendor's library, and return what to raise.

        A library that has lost a peer cannot say which rank it was, but the status log soon will.
        Nor can it say that the ranks' calls do not fit, but ``debug=True`` soon will.
        """
        patience = _VERDICT_SECONDS if self._observers else _BLAME_SECONDS * remote
        deadline = time.monotonic() + patience
        while self.device.failure is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if not remote and self._entering and self._entering.signature.name in ("send", "recv"):
            problem += _BOTH_FIRST
        where = f"{self.backend} failed on rank {self.world.rank}, ring {self.members.key}"
        error = (PeerFailedError if remote else RefimplError)(f"{where}: {problem}")
        self.device.fail(error)
        return self.device.failure or error

    def poll_error(self) -> str | None:
        """Ask for :meth:`async_error`, unless the communicator is in use or has gone."""
        if not self._in_vendor.acquire(blocking=False):
            return None
        try:
            return None if self.closed else self.async_error()
        finally:
            self._in_vendor.release()

    def close(self) -> None:
        """Let enqueued calls finish, or abort them if the device has failed, and disconnect."""
        if not self.closed and self._last_done is not None and self.device.failure is None:
            self._last_done.settle()
        if self.device.failure is not None:
            self.world.fail(self.device.failure)
        elif self._claim_closing():
            self._with_deadline("disconnect", lambda: self.disconnect(abort=False))
        self.stream.close()

    def abort(self) -> None:
        """Abort the calls in flight, so that the streams drain.

        Any thread may call it. It first waits for a call into the vendor's library to return.
        """
        if self._claim_closing():
            self.disconnect(abort=True)

    def _claim_closing(self) -> bool:
        with self._pending_lock:
            if self.closed:
                return False
            self.closed = True
        # Both ways of leaving free the communicator, so no thread may still be in a call on it.
        with self._in_vendor:
            return True

    def _with_deadline(self, verb: str, call: Callable[[], None]) -> None:
        if self.connect_blocks:
            self.world.call_with_deadline(call, f"{self.backend} to {verb} ring {self.members.key}")
        else:
            call()


def _coalesce(calls: Sequence[Call]) -> Call:
    """Merge a batch into one call, between ``group_start`` and ``group_end``."""

    def run(comm: Primitives, stream: Stream) -> None:
        comm.group_start()
        for call in calls:
            call.run(comm, stream)
        comm.group_end()

    return Call(
        Signature(" + ".join(dict.fromkeys(call.signature.name for call in calls))),
        [tensor for call in calls for tensor in call.reads],
        [tensor for call in calls for tensor in call.writes],
        run,
    )
