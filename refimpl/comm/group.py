"""The process group: every call that a set of ranks can make.

Each call is checked in ``calls.py`` or ``transfers.py``, and ordered against the calc stream in
``ordering.py``.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from refimpl.comm import calls, checks, transfers
from refimpl.comm.calls import Call
from refimpl.comm.context import Members
from refimpl.comm.ordering import Ordering
from refimpl.comm.task import Task
from refimpl.comm.transfers import Blocks, Splits
from refimpl.comm.world import World
from refimpl.device import Tensor
from refimpl.errors import InvalidArgumentError

#: A subgroup's ring id lists up to this many ranks, and abbreviates more.
_RANKS_IN_A_NAME = 8


class ProcessGroup(Ordering):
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
        super().__init__(world, ring_id, ranks)
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        world.manager.declare(self)
        if eager_connect or ring_exchange:
            self.connect(ring_exchange)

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
        out: Tensor,
        x: Tensor,
        *,
        offset: int = 0,
        numel: int | None = None,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Join every rank's ``x`` along axis 0, in rank order. ``x`` may be its block of ``out``.

        ``offset`` and ``numel`` choose a slice of the flattened ``x``.
        """
        call = calls.all_gather(self.members, out, x, offset, numel)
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Closing waits for the peers, which may never come after an error. The job's end does it.
        if error_type is None:
            self.close()

    def __repr__(self) -> str:
        return f"ProcessGroup(ring {self.ring_id}, rank {self.rank} of {self.size}, {self.backend})"

    def _transfer(
        self, make: Callable[..., Call], tensor: Tensor, peer: int, offset: int, numel: int | None
    ) -> tuple[Call, Members | None]:
        """Check a send or recv. A batch has the group's communicator; a plain one, the pair's."""
        if self.in_batch:
            return make(self.members, tensor, peer, offset, numel), None
        pair = self._pair(peer)
        return make(pair, tensor, 1 - pair.rank, offset, numel), pair


def _subgroup_id(parent: int | str, ranks: tuple[int, ...], count: int) -> str:
    """Name a subgroup from what all its members know, so that they agree without a message."""
    listed = ",".join(map(str, ranks))
    if len(ranks) > _RANKS_IN_A_NAME:
        listed = f"{ranks[0]}..{ranks[-1]} {hashlib.sha256(listed.encode()).hexdigest()[:12]}"
    return f"{parent}[{listed}]" + (f"#{count}" if count > 1 else "")
