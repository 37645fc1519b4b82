"""The process group: every call that a set of ranks can make.

Each call is checked in ``calls.py`` or ``transfers.py``, and then ordered against the calc stream:

=========== =================== ======= =================== =======================
``sync_op`` ``use_calc_stream`` Runs on Before              After
=========== =================== ======= =================== =======================
true        true                calc
true        false               comm    comm waits for calc calc waits for the task
false       false               comm    comm waits for calc nothing until ``wait``
=========== =================== ======= =================== =======================

None of these blocks the host.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Self, cast

from refimpl.comm import calls, checks, transfers
from refimpl.comm.batch import Batch
from refimpl.comm.calls import Call
from refimpl.comm.context import CommContext
from refimpl.comm.primitives import Members
from refimpl.comm.task import Task
from refimpl.comm.transfers import Blocks, Splits
from refimpl.comm.world import World
from refimpl.device import Tensor
from refimpl.errors import InvalidArgumentError

#: A subgroup's ring id lists up to this many ranks, and abbreviates more.
_RANKS_IN_A_NAME = 8
_NO_CHANGE = nullcontext()
_UNBALANCED = "inside coalesce(), each group_start() needs one group_end()"


def enqueue_ordered(
    context: CommContext,
    calls: Sequence[Call],
    tasks: Sequence[Task],
    sync_op: bool,
    use_calc_stream: bool,
) -> None:
    """Enqueue calls as one, with the waits that the table above gives them."""
    # 1. The comm stream must not read an input that the calc stream has yet to write.
    stream = calc = context.device.calc_stream
    if not use_calc_stream:
        context.wait_for_calc()
        stream = context.stream

    # 2. Enqueue. The stream holds the tensors until the work is done.
    for call in calls:
        for copy, original in call.snapshots:
            context.device.copy(copy, original, stream)
    done = context.submit(calls, stream)
    for call in calls:
        if call.deliveries:
            for output, copy in call.deliveries:
                context.device.copy(output, copy, stream)
            done = stream.record()
    for task in tasks:
        task.enqueued(context.members.key, context.sequence, done)

    # 3. The calc stream must not read an output that the comm stream has yet to write.
    if sync_op and not use_calc_stream:
        calc.wait(done)


class ProcessGroup:
    """Ranks that communicate. :func:`refimpl.spawn` gives each rank the group of all of them.

    Every call takes contiguous tensors on :attr:`device`, and returns a :class:`Task` without
    blocking the host. It runs on the group's comm stream, after what the calc stream has been
    given. With ``sync_op`` the calc stream then waits for it; with ``use_calc_stream`` it runs on
    the calc stream itself. Roots and peers are ranks of this group. A reduction is ``"sum"``,
    ``"max"``, ``"min"``, ``"prod"`` or ``"avg"``.
    """

    def __init__(
        self,
        world: World,
        ring_id: int | str = 0,
        ranks: Sequence[int] | None = None,
        *,
        eager_connect: bool = False,
        ring_exchange: bool = False,
    ) -> None:
        self.world = world
        #: The name by which operators and programs can refer to this group.
        self.ring_id = ring_id
        self.members = world.members(str(ring_id), ranks)
        #: This rank's place in the group.
        self.rank = self.members.rank
        #: The number of ranks.
        self.size = self.members.size
        #: Each member's rank in the world.
        self.ranks = self.members.ranks
        #: This rank's device context.
        self.device = world.device
        #: The name of the backend in use.
        self.backend = world.context_type.backend
        self._closed = False
        self._pairs: dict[int, Members] = {}
        self._batch: Batch | None = None
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        world.manager.declare(self)
        if eager_connect or ring_exchange:
            self.connect(ring_exchange)

    # Collectives, send and recv

    def all_reduce(
        self,
        out: Tensor,
        x: Tensor,
        op: str = "sum",
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Reduce ``x`` over the ranks, into ``out`` on each. ``out`` may be ``x``."""
        return self._submit(calls.all_reduce(self.members, out, x, op), sync_op, use_calc_stream)

    def reduce(
        self,
        out: Tensor | None,
        x: Tensor,
        op: str = "sum",
        root: int = 0,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Reduce ``x`` into the root's ``out``. Other ranks' ``out`` is untouched, or ``None``."""
        return self._submit(calls.reduce(self.members, out, x, op, root), sync_op, use_calc_stream)

    def reduce_scatter(
        self,
        out: Tensor,
        x: Tensor,
        op: str = "sum",
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Reduce ``x``, and put block r of axis 0 in rank r's ``out``, which may be that block."""
        call = calls.reduce_scatter(self.members, out, x, op)
        return self._submit(call, sync_op, use_calc_stream)

    def all_gather(
        self,
        out: Blocks,
        x: Tensor,
        *,
        offset: int = 0,
        numel: int | None = None,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Join every rank's ``x`` along axis 0, in rank order. ``x`` may be its block of ``out``.

        ``out`` may also be a list with a tensor like ``x`` for each rank, or an empty list, which
        gets new ones. ``offset`` and ``numel`` choose a slice of the flattened ``x``.
        """
        if isinstance(out, list | tuple):
            call = transfers.all_gather_list(self.members, out, x, offset, numel)
        else:
            call = calls.all_gather(self.members, cast(Tensor, out), x, offset, numel)
        return self._submit(call, sync_op, use_calc_stream)

    def broadcast(
        self,
        out: Tensor,
        x: Tensor | None,
        root: int = 0,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Put the root's ``x`` in every ``out``. Other ranks' ``x`` may be ``None``."""
        return self._submit(calls.broadcast(self.members, out, x, root), sync_op, use_calc_stream)

    def scatter(
        self,
        out: Tensor,
        x: Blocks | None,
        root: int = 0,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Put block r of the root's ``x``, a tensor or a list, in rank r's ``out``."""
        return self._submit(transfers.scatter(self.members, out, x, root), sync_op, use_calc_stream)

    def gather(
        self,
        out: Blocks | None,
        x: Tensor,
        root: int = 0,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Put rank r's ``x`` in block r of the root's ``out``, a tensor or a list."""
        return self._submit(transfers.gather(self.members, out, x, root), sync_op, use_calc_stream)

    def all_to_all(
        self,
        out: Blocks,
        x: Blocks,
        out_splits: Splits = None,
        in_splits: Splits = None,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Put block r of rank i's ``x`` in block i of rank r's ``out``.

        Each is a list of blocks, or a tensor whose splits count each block's rows (default: equal).
        """
        call = transfers.all_to_all(self.members, out, x, out_splits, in_splits)
        return self._submit(call, sync_op, use_calc_stream)

    def send(
        self,
        x: Tensor,
        peer: int,
        *,
        offset: int = 0,
        numel: int | None = None,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Send ``x``, or ``numel`` elements of it from ``offset``.

        A pair's sends and recvs run in order on a stream of their own, and a send may wait for its
        recv. So two ranks that send to each other must do it in a :meth:`coalesce` block.
        """
        call, pair = self._transfer(transfers.send, x, peer, offset, numel)
        return self._submit(call, sync_op, use_calc_stream, pair)

    def recv(
        self,
        out: Tensor,
        peer: int,
        *,
        offset: int = 0,
        numel: int | None = None,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Receive into ``out``, or into ``numel`` elements of it from ``offset``.

        A recv in a batch matches only a send in a batch, and a plain one only a plain one.
        """
        call, pair = self._transfer(transfers.recv, out, peer, offset, numel)
        return self._submit(call, sync_op, use_calc_stream, pair)

    def barrier(self, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task:
        """Block the host until every rank's earlier work is done. Or let the task's wait do so."""
        self.check_open()
        if self.in_batch:
            raise InvalidArgumentError("a barrier cannot be part of a batch; call it afterwards")
        task = self._submit(calls.barrier(self.members), sync_op, use_calc_stream)
        if sync_op:
            task.synchronize()
        return task

    # Batches

    @property
    def in_batch(self) -> bool:
        """Whether calls are being collected instead of enqueued."""
        return self._batch is not None and self._open_batch() is not None

    def group_start(self) -> None:
        """Collect this group's calls until :meth:`group_end`. These pairs nest."""
        self.check_open()
        batch = self._open_batch() or Batch()
        batch.depth += 1
        self._batch = batch

    def group_end(self) -> None:
        """Match a :meth:`group_start`. The outermost enqueues the calls, to proceed together."""
        batch = self._open_batch()
        if batch is None:
            raise InvalidArgumentError("group_end() has no group_start() to match")
        if batch.depth == batch.coalescing:
            raise InvalidArgumentError(_UNBALANCED)
        batch.depth -= 1
        if batch.depth:
            return
        self._batch = None
        try:
            batch.check(self.rank)
            if batch.calls:
                flags = batch.sync_op, batch.use_calc_stream
                enqueue_ordered(self.context(), batch.calls, batch.tasks, *flags)
        except BaseException:
            batch.drop()
            raise

    @contextmanager
    def coalesce(self) -> Iterator[list[Task]]:
        """Make one batch of the calls in a ``with`` block, and give the list of their tasks.

        It does not nest. If the block raises, none of the batch is enqueued.
        """
        self.check_open()
        batch = self._open_batch() or Batch()
        if batch.coalescing:
            raise InvalidArgumentError("coalesce() does not nest; use the outer block alone")
        try:
            self._batch = batch
            batch.coalescing = batch.depth = batch.depth + 1
            yield batch.tasks
            if batch.depth != batch.coalescing:
                raise InvalidArgumentError(_UNBALANCED)
            batch.coalescing = 0
            self.group_end()
        except BaseException:
            if self._batch is batch:
                self._batch = None
                batch.drop()
            raise

    # For operators, which check their own calls and leave the ordering to their caller

    def operator_context(self) -> CommContext:
        """Return the comm context that operators use, connecting on first use."""
        return self.world.manager.for_operators(self.members.key, self.ranks)

    def operator_stream(self, use_calc_stream: bool) -> AbstractContextManager[None]:
        """Choose where a ``with`` block's allocations, kernels and calls go: all to one stream.

        The comm stream comes with a connection, which waits for peers. So check arguments first.
        """
        if use_calc_stream:
            return _NO_CHANGE
        return self.device.use_stream(self.operator_context().stream)

    def enqueue(self, call: Call) -> None:
        """Enqueue a checked call on the calc stream, with no ordering and no task."""
        self.operator_context().submit((call,), self.device.calc_stream)

    # Subgroups and communicators: one for all ranks, and one for each pair that sends and receives

    def new_group(
        self, ranks: Iterable[int], *, eager_connect: bool = False, ring_exchange: bool = False
    ) -> ProcessGroup | None:
        """Return the group of these ``ranks``, in ascending order; or ``None`` to a non-member.

        It communicates nothing until its first call, unless ``eager_connect`` or ``ring_exchange``
        asks it to :meth:`connect`.
        """
        self.check_open()
        given = list(ranks) if isinstance(ranks, Iterable) else []
        chosen = tuple(sorted(checks.rank("each of ranks", rank, self.size) for rank in given))
        if not chosen or len(set(chosen)) < len(chosen):
            raise InvalidArgumentError(f"ranks must list one or more distinct ranks, not {ranks!r}")
        if self.rank not in chosen:
            return None
        self._subgroups[chosen] += 1
        return ProcessGroup(
            self.world,
            _subgroup_id(self.ring_id, chosen, self._subgroups[chosen]),
            [self.ranks[rank] for rank in chosen],
            eager_connect=eager_connect,
            ring_exchange=ring_exchange,
        )

    def context(self) -> CommContext:
        """Return the group's comm context, connecting on first use."""
        self.check_open()
        return self.world.manager.create(self.members.key, self.ranks)

    def connect(self, ring_exchange: bool = False) -> None:
        """Connect now. With ``ring_exchange``, connect the pairs with both neighbours too.

        A pair's first send waits on the host for its peer. So ranks that all begin by sending to
        the next one need ``ring_exchange``, or else a batch.
        """
        self.context()
        if ring_exchange:
            neighbours = {(self.rank + step) % self.size for step in (-1, 1)} - {self.rank}
            # Connecting waits for the peer. In order of rank, no cycle of waits can form.
            for peer in sorted(neighbours):
                pair = self._pair(peer)
                context = self.world.manager.create(pair.key, pair.ranks)
                if not context.sequence:
                    _warm_up(context)

    def sequence_number(self, peer: int | None = None) -> int:
        """Count the calls and batches so far, or the plain sends and recvs with ``peer``."""
        key = (self.members if peer is None else self._pair(peer)).key
        manager = self.world.manager
        return manager.get(key).sequence if manager.has(key) else 0

    @property
    def closed(self) -> bool:
        """Whether the group, or the job that it is part of, has ended."""
        return self._closed or self.device.closed

    def check_open(self) -> None:
        """Refuse a call on a closed group."""
        if self._closed or self.device.closed:
            raise InvalidArgumentError(
                f"the group of ring {self.ring_id} is closed; make its calls before it ends"
            )

    def close(self) -> None:
        """Let the group's calls finish, and release its communicators. Every member must call it.

        Its subgroups stay open. Closing it again does nothing.
        """
        if self.closed:
            return
        self._closed = True
        for members in (self.members, *(self._pairs[peer] for peer in sorted(self._pairs))):
            self.world.manager.forget(members.key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Closing waits for the peers, which may never come after an error. The job's end does it.
        if error_type is None:
            self.close()

    def __repr__(self) -> str:
        return f"ProcessGroup(ring {self.ring_id}, rank {self.rank} of {self.size}, {self.backend})"

    def _submit(
        self, call: Call, sync_op: bool, use_calc_stream: bool, pair: Members | None = None
    ) -> Task:
        self.check_open()
        if use_calc_stream and not sync_op:
            raise InvalidArgumentError(
                "use_calc_stream=True needs sync_op=True: later work on the calc stream follows "
                "the call in any case"
            )
        task = Task(self.world, call.signature.name)
        if self._batch is None or self._open_batch() is None:
            members = pair or self.members
            context = self.world.manager.create(members.key, members.ranks)
            enqueue_ordered(context, (call,), (task,), sync_op, use_calc_stream)
        else:
            self._batch.add(call, task, sync_op, use_calc_stream)
        return task

    def _open_batch(self) -> Batch | None:
        if self._batch is not None and self._batch.was_interrupted():
            self._batch.drop()
            self._batch = None
        return self._batch

    def _transfer(
        self, make: Callable[..., Call], tensor: Tensor, peer: int, offset: int, numel: int | None
    ) -> tuple[Call, Members | None]:
        """Check a send or recv. A batch has the group's communicator; a plain one, the pair's."""
        if self.in_batch:
            return make(self.members, tensor, peer, offset, numel), None
        pair = self._pair(peer)
        return make(pair, tensor, 1 - pair.rank, offset, numel), pair

    def _pair(self, peer: int) -> Members:
        peer = transfers.other_rank(self.members, peer)
        if peer not in self._pairs:
            low, high = sorted((self.rank, peer))
            key = f"{self.ring_id} pair {low}-{high}"
            self._pairs[peer] = self.world.members(key, (self.ranks[low], self.ranks[high]))
        return self._pairs[peer]


def find_group(world: World, key: str) -> ProcessGroup | None:
    """Return the group of a ring id, if a group or ``manager.create`` has made that ring."""
    if isinstance(group := world.manager.groups.get(key), ProcessGroup):
        return group
    if world.manager.has(key):
        return ProcessGroup(world, key, world.manager.get(key).members.ranks)
    return None


def _warm_up(pair: CommContext) -> None:
    """Pass a byte each way: NCCL opens each direction of a pair only at its first use."""
    peer, token = 1 - pair.rank, pair.device.array([0, 0], "uint8")
    mine, theirs = token[:1], token[1:]
    both = transfers.send(pair.members, mine, peer), transfers.recv(pair.members, theirs, peer)
    pair.wait_for_calc()
    pair.submit(both, pair.stream).synchronize()


def _subgroup_id(parent: int | str, ranks: tuple[int, ...], count: int) -> str:
    """Name a subgroup from what all its members know, so that they agree without a message."""
    listed = ",".join(map(str, ranks))
    if len(ranks) > _RANKS_IN_A_NAME:
        listed = f"{ranks[0]}..{ranks[-1]} {hashlib.sha256(listed.encode()).hexdigest()[:12]}"
    return f"{parent}[{listed}]" + (f"#{count}" if count > 1 else "")
