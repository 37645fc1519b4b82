"""A comm context: one communicator, with its comm stream, two events and device context.

A back end is a subclass that fills in the primitives, with one vendor call each. Checks, ordering
and deadlines are written once, here and in the process group.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from refimpl.comm.calls import Call
from refimpl.device import DeviceContext, Event, Stream, Tensor
from refimpl.errors import CommTimeoutError, InvalidArgumentError

if TYPE_CHECKING:
    from refimpl.comm.world import World


@dataclass(frozen=True, slots=True)
class Members:
    """Who shares a communicator. It is known, and calls can be checked, before they connect."""

    #: The ring id as text, or the name of a pair.
    key: str
    #: Each member's rank in the world.
    ranks: tuple[int, ...]
    #: This rank's place among them, and their number.
    rank: int
    size: int
    device: DeviceContext


class Pending(NamedTuple):
    """A call that was handed to a GPU, and may not have finished."""

    name: str
    sequence: int
    done: Event


class CommObserver:
    """Add an instance to ``world.observers`` to hear of each call before it is enqueued."""

    def submitting(self, context: CommContext, calls: Sequence[Call], stream: Stream) -> None:
        """``calls`` are about to be enqueued together, with number ``context.sequence + 1``."""

    def waited_in_batch(self, name: str) -> None:
        """A task was waited for inside its own batch, before its call was enqueued."""


class CommContext(ABC):
    """One rank's end of a communicator. ``CommContextManager.create`` makes them.

    On a GPU a primitive enqueues its work on ``stream`` and returns. On the CPU it runs on that
    stream's thread and blocks until it is done, or raises :class:`~refimpl.CommTimeoutError` after
    ``world.timeout`` seconds. Between :meth:`group_start` and :meth:`group_end` the primitives only
    post their work, and all of it proceeds together.

    Primitives get contiguous tensors that have been checked. Roots and peers are ranks of this
    context. Both ends leave out a send or recv of no elements.
    """

    #: The back end's name.
    backend: ClassVar[str]

    def __init__(self, world: World, members: Members, unique_id: bytes) -> None:
        # All of these are set before anything connects, so no context is ever half made.
        self.world = world
        self.members = members
        self.rank, self.size, self.device = members.rank, members.size, members.device
        self.stream = self.device.new_stream(f"comm {members.key}")
        self._calc_event = self.device.new_event()
        self._comm_event = self.device.new_event()
        #: How many calls or batches have been enqueued. Matching calls have equal numbers.
        self.sequence = 0
        self.closed = False
        self._last_done: Event | None = None
        self._pending: deque[Pending] = deque()
        self._pending_lock = threading.Lock()
        self._in_vendor = threading.Lock()
        self.connect(unique_id)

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
            raise InvalidArgumentError(f"the comm context of ring {self.members.key} is closed")
        for observer in self.world.observers:
            observer.submitting(self, calls, stream)
        if len(calls) == 1:
            name, reads, writes = calls[0].signature.name, calls[0].reads, calls[0].writes
        else:
            name = " + ".join(dict.fromkeys(call.signature.name for call in calls))
            reads = [tensor for call in calls for tensor in call.reads]
            writes = [tensor for call in calls for tensor in call.writes]
        on_gpu = self.device.kind == "cuda"
        work = self._gpu_work(calls, stream) if on_gpu else self._cpu_work(name, calls, stream)
        stream.enqueue(name, work, reads, writes)
        self.sequence += 1
        done = self._last_done = stream.record()
        if on_gpu and not stream.is_capturing():
            self._pending.append(Pending(name, self.sequence, done))
            if len(self._pending) > 64:
                self.oldest_pending()
        return done

    def _cpu_work(self, name: str, calls: Sequence[Call], stream: Stream) -> Callable[[], None]:
        previous, sequence = self._last_done, self.sequence + 1

        def work() -> None:
            # Ranks match calls by the order in which their hosts made them, on whatever stream.
            if previous is not None:
                previous.block()
            if self.device.failure is None:
                try:
                    self._run(calls, stream)
                except CommTimeoutError as error:
                    raise self.timeout_error(name, sequence, f": {error}") from None

        return work

    def _gpu_work(self, calls: Sequence[Call], stream: Stream) -> Callable[[], None]:
        def work() -> None:
            with self._in_vendor:
                self.device.check_usable()  # An aborted communicator must not be touched.
                self._run(calls, stream)

        return work

    def _run(self, calls: Sequence[Call], stream: Stream) -> None:
        if len(calls) == 1:
            calls[0].run(self, stream)
            return
        self.group_start()
        for call in calls:
            call.run(self, stream)
        self.group_end()

    # Deadlines and the end

    def oldest_pending(self) -> Pending | None:
        """Return the first call that the GPU has not finished."""
        with self._pending_lock:
            while self._pending and self._pending[0].done.poll():
                self._pending.popleft()
            return self._pending[0] if self._pending else None

    def timeout_error(self, name: str, sequence: int, detail: str = "") -> CommTimeoutError:
        """Describe a call that passed its deadline."""
        return CommTimeoutError(
            f"rank {self.world.rank} waited {self.world.timeout:g} s for {name} "
            f"(sequence number {sequence} on ring {self.members.key}){detail}"
        )

    def close(self) -> None:
        """Let enqueued calls finish, or abort them if the device has failed, and disconnect."""
        if self.closed:
            return
        if self._last_done is not None and self.device.failure is None:
            self._last_done.block()
        if self.device.failure is not None:
            self.abort()
        elif not self.closed:
            self.closed = True
            self.disconnect(abort=False)
        self.stream.close()

    def abort(self) -> None:
        """Break off the calls in flight, so that the streams drain. Safe on any thread."""
        # Wait for a vendor call to return, but not for one that is stuck on a dead peer.
        locked = self._in_vendor.acquire(timeout=0.5)
        try:
            if not self.closed:
                self.closed = True
                self.disconnect(abort=True)
        finally:
            if locked:
                self._in_vendor.release()

    def async_error(self) -> str | None:
        """Return any error that the vendor's library has found since its calls returned."""
        return None

    # What each back end supplies

    @classmethod
    @abstractmethod
    def new_unique_id(cls) -> bytes:
        """Name a new communicator. Its rank 0 calls this, and the store carries it to the rest."""

    @abstractmethod
    def connect(self, unique_id: bytes) -> None:
        """Join the communicator."""

    @abstractmethod
    def disconnect(self, abort: bool) -> None:
        """Leave the communicator. With ``abort``, do not wait for any peer."""

    @abstractmethod
    def all_reduce(self, out: Tensor, x: Tensor, op: str, stream: Stream) -> None:
        """Reduce ``x`` over the ranks, into ``out`` on each."""

    @abstractmethod
    def reduce(self, out: Tensor | None, x: Tensor, op: str, root: int, stream: Stream) -> None:
        """Reduce ``x`` over the ranks, into the root's ``out``. Elsewhere ``out`` is ``None``."""

    @abstractmethod
    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, stream: Stream) -> None:
        """Reduce ``x`` over the ranks, and put block r in rank r's ``out``."""

    @abstractmethod
    def all_gather(self, out: Tensor, x: Tensor, stream: Stream) -> None:
        """Put rank r's ``x`` in block r of every ``out``."""

    @abstractmethod
    def broadcast(self, out: Tensor, x: Tensor | None, root: int, stream: Stream) -> None:
        """Put the root's ``x`` in every ``out``. Elsewhere ``x`` is ``None``."""

    @abstractmethod
    def send(self, x: Tensor, peer: int, stream: Stream) -> None:
        """Send ``x``. Inside a group the peer may be this rank."""

    @abstractmethod
    def recv(self, out: Tensor, peer: int, stream: Stream) -> None:
        """Receive into ``out``."""

    @abstractmethod
    def group_start(self) -> None:
        """Begin a group. Groups nest."""

    @abstractmethod
    def group_end(self) -> None:
        """End a group. The outermost one lets its work proceed."""
